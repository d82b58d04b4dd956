// Counting the handshakes of connections that a socket hook translated, and that therefore have no flow.
//
// The egress hook notes such a connection's first SYN in a slot of `socket_syns`. Whoever frees that slot, by
// compare-and-swap, settles the handshake: the ingress hook for a reply, or the sweep for silence. The slot
// goes by the tuple on the wire, which is not the socket's if the CNI masquerades the connection. A hash map
// would cost such a connection twice as much.
#pragma once

#include "../conntrack/entries.h"
#include "../table/handshake.h"
#include "../table/index.h"

// A SYN may carry data, of which a reply may acknowledge any part.
#define MOST_SYN_BYTES 65535
#define SOURCE_NODE LOOPBACK_IFINDEX
#define BEING_WRITTEN 2 // No tuple's tag is even.

// Both directions of a connection have the same tag.
static __always_inline __u64 tag_of(const struct packet *packet) {
    return hash_tuple(&packet->ip.key) | 1;
}

static __always_inline struct socket_syn *slot_of(__u64 tag) {
    __u32 index = (tag >> 32) % EVIDENCE_SOCKET_SYNS;
    return bpf_map_lookup_elem(&socket_syns, &index);
}

static __always_inline bool change_tag(struct socket_syn *slot, __u64 from, __u64 to) {
    return __sync_val_compare_and_swap(&slot->tag, from, to) == from;
}

static __always_inline void describe_origin(struct flow *flow, const struct socket_origin *origin) {
    flow->service_id = origin->service_id;
    flow->backend = origin->backend;
    flow->backend_port = origin->backend_port;
    flow->protocol = IPPROTO_TCP;
}

// True only once for each connection, so that a repeated SYN does not count again.
static __always_inline bool claim(struct socket_origin *origin) {
    return !__sync_val_compare_and_swap(&origin->is_claimed, 0, 1);
}

// For a SYN that leaves the node unchanged. If another SYN waits in its slot, the connection is not counted.
__noinline int note_socket_syn(struct __sk_buff *skb, const struct packet *packet) {
    struct bpf_sock *socket = skb->sk;
    if (socket)
        socket = bpf_sk_fullsock(socket);
    struct socket_origin *origin = socket ? bpf_sk_storage_get(&socket_origins, socket, NULL, 0) : NULL;
    if (!packet || !origin || !origin->service_id || !claim(origin))
        return 0;
    __u64 tag = tag_of(packet);
    struct socket_syn *slot = slot_of(tag);
    if (!slot || !change_tag(slot, ONCE(slot->tag) == tag ? tag : 0, BEING_WRITTEN))
        return 0;
    describe_origin(&slot->flow, origin);
    slot->flow.client = packet->ip.key.source;
    slot->flow.created = packet->now;
    slot->start = handshake_clock();
    slot->seq = packet->seq;
    memory_barrier();
    ONCE(slot->tag) = tag;
    return 0;
}

// For an ICMP error that matches no waiting SYN. Either the handshake is over, or the SYN never reached a
// hook, as when the next hop does not answer ARP.
__noinline int count_error_by_socket(struct __sk_buff *skb, const struct packet *packet) {
    if (!packet)
        return 0;
    struct bpf_sock_tuple tuple = {};
    __u32 size = fill_socket_tuple(&tuple, &packet->ip.key, packet->ip.is_v6);
    struct bpf_sock *socket = bpf_sk_lookup_tcp(skb, &tuple, size, BPF_F_CURRENT_NETNS, 0);
    if (!socket)
        return 0;
    struct flow flow = {.client = packet->ip.key.destination, .created = packet->now};
    struct socket_origin *origin = bpf_sk_storage_get(&socket_origins, socket, NULL, 0);
    if (origin && origin->service_id) {
        describe_origin(&flow, origin);
        count_error_about(&flow);
        if (packet->icmp_result != HANDSHAKE_NONE && socket->state == BPF_TCP_SYN_SENT && claim(origin))
            count_failed_handshake(&flow, SOURCE_NODE, packet->now, packet->icmp_result);
    }
    bpf_sk_release(socket);
    return 0;
}

// Returns whether a SYN was waiting for a packet with this tuple.
__noinline int settle_socket_syn(const struct packet *packet) {
    if (!packet)
        return false;
    __u64 tag = tag_of(packet);
    struct socket_syn *slot = slot_of(tag);
    if (!slot || ONCE(slot->tag) != tag)
        return false;
    memory_barrier();
    struct socket_syn syn = *slot; // Another CPU may reuse the slot once it is free.
    enum handshake result = packet->tcp_flags & TCP_RST ? HANDSHAKE_REFUSED : HANDSHAKE_ANSWERED;
    if (packet->shape == SHAPE_ICMP_ERROR) {
        count_error_about(&syn.flow);
        result = packet->icmp_result;
    } else if (packet->ack - syn.seq - 1 > MOST_SYN_BYTES) {
        return true;
    }
    if (result == HANDSHAKE_NONE || !change_tag(slot, tag, 0))
        return true;
    if (result == HANDSHAKE_ANSWERED)
        record_answer(&syn.flow, SOURCE_NODE, packet->now, (handshake_clock() - syn.start) | 1);
    else
        count_failed_handshake(&syn.flow, SOURCE_NODE, packet->now, result);
    return true;
}

// For an inbound packet that has no flow.
static __always_inline void count_socket_reply(struct __sk_buff *skb, const struct packet *packet) {
    bool is_error = packet->shape == SHAPE_ICMP_ERROR;
    bool answers_syn = (packet->tcp_flags & (TCP_SYN | TCP_RST)) && (packet->tcp_flags & TCP_ACK);
    if (UNLIKELY(answers_syn || is_error) && packet->ip.key.protocol == IPPROTO_TCP &&
        !settle_socket_syn(packet) && is_error)
        count_error_by_socket(skb, packet);
}

static long settle_if_silent(void *map, const __u32 *index, struct socket_syn *slot, const __u32 *now) {
    (void)map, (void)index;
    __u64 tag = ONCE(slot->tag);
    if (!(tag & 1))
        return 0;
    memory_barrier();
    struct flow flow = slot->flow;
    if ((__s32)(*now - flow.created) >= UNANSWERED_SECONDS && change_tag(slot, tag, 0))
        count_failed_handshake(&flow, SOURCE_NODE, *now, HANDSHAKE_UNANSWERED);
    return 0;
}

__noinline int sweep_socket_syns(__u32 now) {
    bpf_for_each_map_elem(&socket_syns, settle_if_silent, &now, 0);
    return 0;
}
