// Compensating for the packets of a TCP connection that took a shortcut past conntrack.
//
// When conntrack accepts gaps, it does not advance over them: its sequence numbers stay where the first gap
// began. This has two effects. Conntrack may consider data unacknowledged for ever, and so use a short
// timeout. And because sequence numbers wrap, it treats every other 2 GB of the stream as old data.
#pragma once

#include "../conntrack/entries.h"
#include "../flow/state.h"
#include "../report/counters.h"
#include "../table/find.h"
#include "../table/pages.h"

#define HALF_SEQUENCE_SPACE (1U << 31)

#ifdef WITH_CONNTRACK
static __always_inline struct nf_conn *lookup_connection(struct __sk_buff *skb, struct packet *packet) {
    struct bpf_sock_tuple tuple = {};
    struct bpf_ct_opts options = {.netns_id = BPF_F_CURRENT_NETNS, .l4proto = IPPROTO_TCP};
    tuple_of(&packet->other_side, &packet->flow, FLOW_HAS_INNER);
    __u32 size = fill_socket_tuple(&tuple, &packet->other_side, packet->ip.is_v6);
    return bpf_skb_ct_lookup(skb, &tuple, size, &options, sizeof(options));
}

// Overrides the entry's timeout. This runs at the egress hook, and so after each time that conntrack sets a
// timeout, on any CPU. An open connection gets its flow's idle timeout, plus a second for the packets that
// follow by the shortcut.
__noinline int keep_tracked(struct __sk_buff *skb, struct packet *packet) {
    const struct flow_config *settings = only_entry(&flow_config);
    if (!packet || !settings)
        return 0;
    __u64 status = packet->handle.status;
    if (is_closed(status) || (status & STATE_BOTH_FINS) == STATE_BOTH_FINS)
        return 0;
    __u32 seconds = phase_of_connection(status, false) == PHASE_ESTABLISHED
                        ? settings->timeouts[PHASE_ESTABLISHED]
                        : settings->timeouts[PHASE_HALF_CLOSED];
    tuple_of(&packet->other_side, &packet->flow, FLOW_HAS_INNER);
    return prolong_entry(skb, &packet->other_side, at_most(seconds, LONGEST_CONNTRACK_SECONDS) + 1, false);
}

// Conntrack marks a reset as invalid if its sequence number is before the last acknowledgement that conntrack
// followed.
__noinline int looks_outdated(struct __sk_buff *skb, struct packet *packet) {
    struct nf_conn *connection = packet ? lookup_connection(skb, packet) : NULL;
    if (!connection)
        return false;
    __u32 client_ack = connection->proto.tcp.seen[0].td_maxack;
    __u32 backend_ack = connection->proto.tcp.seen[1].td_maxack;
    OPAQUE(client_ack); // The verifier follows only constant offsets into the kernel's structs.
    OPAQUE(backend_ack);
    bpf_ct_release(connection);
    return (__s32)(packet->seq - (is_request(packet) ? backend_ack : client_ack)) < 0;
}
#else
// Without conntrack, TCP flows get no shortcut.
static __always_inline void keep_tracked(struct __sk_buff *skb, struct packet *packet) {
    (void)skb;
    (void)packet;
}

static __always_inline bool looks_outdated(struct __sk_buff *skb, struct packet *packet) {
    (void)skb;
    (void)packet;
    return false;
}
#endif

// Flips the top bit of the packet's sequence number. A second call restores it.
static __always_inline long flip_sequence(struct __sk_buff *skb, struct packet *packet) {
    __u32 checksum_at = packet->ip.l4 + offsetof(struct tcp_header, checksum);
    __be32 before = bpf_htonl(packet->seq);
    packet->seq ^= HALF_SEQUENCE_SPACE;
    __be32 after = bpf_htonl(packet->seq);
    return bpf_l4_csum_replace(skb, checksum_at, before, after, sizeof(after)) ||
           bpf_skb_store_bytes(skb, packet->ip.l4 + offsetof(struct tcp_header, seq), &after, sizeof(after),
                               0) ||
           bpf_skb_load_bytes(skb, checksum_at, &packet->l4_checksum, sizeof(packet->l4_checksum));
}

static __always_inline bool is_flipped(const struct packet *packet, struct flow_record *record) {
    __u32 expected = direction_in(record, !is_request(packet))->ack;
    return within(packet->seq ^ HALF_SEQUENCE_SPACE, expected, PLAUSIBLE_WINDOW);
}

// At the ingress hook. A valid reset that conntrack would consider outdated crosses netfilter with its
// sequence number flipped, so that the rules treat it as part of its connection. The egress hook flips it
// back. This is done only in a direction that has a cached hop, because only that is known to reach an egress
// hook.
static __always_inline int prepare_reset(struct __sk_buff *skb, struct packet *packet,
                                         struct flow_record *record) {
    if (is_flipped(packet, record)) // The reset came flipped, and the egress hook would make it valid.
        return drop(packet, DROP_FORGED_SOURCE);
    bool needs_flip = direction_in(record, is_request(packet))->hop.ifindex &&
                      within(packet->seq, direction_in(record, !is_request(packet))->ack, PLAUSIBLE_WINDOW) &&
                      looks_outdated(skb, packet);
    return needs_flip && flip_sequence(skb, packet) ? drop(packet, DROP_REWRITE_FAILED) : CONTINUE;
}

// At the egress hook, for each TCP packet of a flow that has a shortcut.
static __always_inline void compensate_for_gaps(struct __sk_buff *skb, struct packet *packet,
                                                struct flow_record *record) {
    // A reply updates its flow at this hook, and that update ignored the flipped number. Repeat it with the
    // real one.
    if ((packet->tcp_flags & TCP_RST) && is_flipped(packet, record) && !flip_sequence(skb, packet))
        update_flow(packet, record);
    keep_tracked(skb, packet);
}
