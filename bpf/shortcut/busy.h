// Shortcuts for a busy TCP or UDP flow that has a conntrack entry.
//
// A packet that reaches the egress hook has been routed, accepted by netfilter and not masqueraded by it. For
// the rest of that tick, similar packets go from the ingress hook straight to the same next hop. Then one
// packet goes through the stack again, so a changed policy takes effect within a tick. SYN, FIN and RST
// always go through the stack.
//
// Conntrack would mark the packets after such a gap as invalid. So the flow is first offered to the agent,
// which tells conntrack to accept gaps in that one TCP connection, as nftables does for its flowtables, and
// then grants the shortcut. gaps.h handles the other effects of gaps on conntrack.
#pragma once

#include "../conntrack/entries.h"
#include "../flow/forward.h"
#include "../flow/masquerade.h"
#include "../flow/state.h"
#include "../packet/cpu_cache.h"
#include "../send/next_hop.h"
#include "../service/firewall.h"
#include "../table/find.h"
#include "../table/pages.h"
#include "../via_conntrack/forwarded_flows.h"
#include "gaps.h"
#include "hop.h"

#define BUSY_BYTES (16ULL * 1024)
// This rate limit bounds the agent's work. The busier a flow is, the sooner one of its packets passes it.
#define OFFER_INTERVAL (2 * MILLISECONDS)

static __always_inline bool may_have_shortcut(const struct flow *flow) {
    return (flow->protocol == IPPROTO_UDP || (HAS_CONNTRACK && flow->protocol == IPPROTO_TCP)) &&
           configured(CONFIG_SHORTCUTS);
}

// True for a busy flow, at a limited rate, until the agent has answered an offer.
static __always_inline bool should_offer_shortcut(const struct packet *packet) {
    const struct flow *flow = &packet->flow;
    if (packet->bytes_before < BUSY_BYTES || (packet->handle.status & (STATE_OFFERED | STATE_SHORTCUT)) ||
        flow->path != PATH_STACK || !flow->service_id || !may_have_shortcut(flow))
        return false;
    struct shortcut_turns *limits = only_entry(&shortcut_turns);
    return limits && passes_rate_limit(&limits->offer, packet, OFFER_INTERVAL);
}

__noinline int offer_shortcut(const struct packet *packet) {
    struct shortcut_offer *offer = packet ? bpf_ringbuf_reserve(&busy_flows, sizeof(*offer), 0) : NULL;
    if (!offer)
        return 0;
    *offer = (struct shortcut_offer){.flow.created = packet->flow.created};
    tuple_of(&offer->flow.original, &packet->flow, FLOW_HAS_ORIGINAL);
    tuple_of(&offer->tracked, &packet->flow, FLOW_HAS_INNER);
    bpf_ringbuf_submit(offer, 0);
    return 0;
}

// Whether the analysis is current, and shows that no rule has to see the flow's frontend or each of its
// packets.
__noinline int rules_allow_shortcut(struct packet *packet, __u32 came_by) {
    const struct device_link *client = packet && analysis_is_current() ? cached_link(packet, came_by) : NULL;
    return client &&
           !requirements_on_flow(packet, region_device(client), REQUIRES(EVERY_PACKET) | REQUIRES(CONNTRACK));
}

static __always_inline bool may_meet_ipsec(struct __sk_buff *skb, struct packet *packet) {
    tuple_of(&packet->other_side, &packet->flow, FLOW_HAS_INNER);
    packet->entry.has_ipsec = false;
    use_conntrack(skb, packet, &packet->other_side, ENTRY_READ);
    return packet->entry.has_ipsec;
}

// At the egress hook, caches where the stack has sent a packet of a flow that has a shortcut.
__noinline int cache_next_hop(struct __sk_buff *skb, struct packet *packet) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record)
        return 0;
    if (packet->flow.protocol == IPPROTO_TCP)
        compensate_for_gaps(skb, packet, record);
    // An answered UDP flow gets no hop yet: conntrack gives it a stream's timeout only if it sees a packet
    // late enough in the flow.
    if (packet->shape != SHAPE_WHOLE || mark_matters(skb, packet) ||
        phase_of(packet->handle.status) == PHASE_UDP_ANSWERED || !may_have_shortcut(&packet->flow) ||
        !rules_allow_shortcut(packet, record->directions[DIRECTION_REQUESTS].expected & ~EXPECTED_POD))
        return 0;
    const struct device_link *device = &packet->device;
    struct next_hop *live = &direction_in(record, is_request(packet))->hop;
    bool is_fresh = read_hop(packet, live) == 0;
    if (is_fresh && packet->hop.ifindex != device->ifindex) {
        // A bridge has flooded the packet to every port, so the right port is unknown. A length of 0 disables
        // the hop for this tick.
        packet->hop.length = 0;
        write_hop(packet, live, packet->hop);
        return 0;
    }
    if ((is_fresh && wire_length(skb, packet) <= packet->hop.length) || may_meet_ipsec(skb, packet) ||
        !observe_hop(skb, packet))
        return 0;
    write_hop(packet, live, packet->hop);
    // Replies may take the shortcut only from the device that the requests leave by.
    if (packet->role == ROLE_SNAT && !(packet->flow.flags & FLOW_MASQUERADES))
        ONCE(record->directions[DIRECTION_REPLIES].expected) = device->ifindex;
    return 0;
}

// At the ingress hook. Returns SHORTCUT, a drop, or CONTINUE if the packet has to go through the stack.
__noinline int prepare_busy(struct __sk_buff *skb, struct packet *packet) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record)
        return CONTINUE;
    struct flow_direction *own = direction_in(record, is_request(packet));
    if (packet->tcp_flags & TCP_RST)
        return prepare_reset(skb, packet, record);
    // Expire the other direction's hop, so that conntrack sees the ACK of this FIN.
    if (packet->tcp_flags & TCP_FIN)
        direction_in(record, !is_request(packet))->hop.stamp--;
    if (!is_plain(packet) || (packet->tcp_flags & (TCP_SYN | TCP_FIN)) ||
        (own->expected & ~EXPECTED_POD) != packet->device.ifindex)
        return CONTINUE;
    if (read_hop(packet, &own->hop) != 0 || !suits_hop(skb, packet) ||
        needs_another_source(packet, packet->hop.ifindex))
        return CONTINUE;

    // A reply normally updates its flow at the egress hook, which this one will skip.
    enum flow_role role = packet->role;
    packet->role = ROLE_REVERSE;
    bool raced = role == ROLE_SNAT_REVERSE && update_flow(packet, record) == PROGRESS_RACED;
    packet->role = role;
    return raced ? CONTINUE : SHORTCUT;
}
