// What both kinds of shortcut share. A shortcut repeats what the stack did with an earlier packet: it sends a
// packet from the ingress hook straight to the same next hop. See also docs/architecture.md.
//
//   verdict.h    the cache of netfilter's verdicts, which new flows consult
//   sample.h     the flow that goes through netfilter to yield a verdict
//   untracked.h  the flows that use a verdict, and have no conntrack entry
//   tracking.h   giving such a flow its entry later
//   replay.h     the synthetic handshake that conntrack is shown for that
//   busy.h       the shortcut for a flow that has an entry and many packets
//   gaps.h       compensating for the packets of a busy flow that conntrack misses
#pragma once

#include "../flow/forward.h"
#include "../lib/node.h"
#include "../packet/cpu_cache.h"
#include "../send/redirect.h"
#include "../send/route.h"
#include "../table/find.h"

#define MILLISECONDS 1000000ULL

static __always_inline __u8 dscp_of(const struct packet *packet) {
    return packet->ip.traffic_class >> 2;
}

// Whether a router would only pass the packet on, and no qdisc or other tool's program needs to see it.
static __always_inline bool is_plain(const struct packet *packet) {
    const struct datagram *ip = &packet->ip;
    return packet->shape == SHAPE_WHOLE && !ip->is_fragment && ip->ttl > 2 &&
           ip->l4 == ETH_HLEN + (ip->is_v6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr)) &&
           packet->device.header_length && !(packet->device.flags & DEVICE_FLAG_SHAPED);
}

static __always_inline bool suits_hop(const struct __sk_buff *skb, const struct packet *packet) {
    return packet->hop.dscp == dscp_of(packet) && wire_length(skb, packet) <= packet->hop.length;
}

static __always_inline bool leads_into_pod(const struct device_link *device) {
    return device->kind == DEVICE_POD && device->peer_netns >= 0 && !(device->flags & DEVICE_FLAG_SHAPED);
}

// At the egress hook, whether anything may still read the packet's mark. A tunnel's outer packet inherits the
// mark, and takes it through more rules and routes.
static __always_inline bool mark_matters(const struct __sk_buff *skb, const struct packet *packet) {
    return skb->mark && (packet->device.flags & (DEVICE_FLAG_IGNORES_MARKS | DEVICE_FLAG_SHAPED)) !=
                            DEVICE_FLAG_IGNORES_MARKS;
}

// At the egress hook, sets packet->hop to where the packet is going. Returns false if other packets cannot be
// sent there directly. Leaves the route in packet->route, with ifindex 0 if the route is unknown.
__noinline int observe_hop(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    const struct device_link *device = &packet->device;
    int answer = find_route(skb, packet, &packet->ip.key, ANY_LENGTH);
    if (answer != BPF_FIB_LKUP_RET_SUCCESS)
        packet->route.ifindex = 0;
    const struct device_link *routed = cached_link(packet, device->routed_ifindex);
    // A shortcut would skip a route's encapsulation (a lightweight tunnel). On a bridge port, it would skip
    // the bridge's own qdisc.
    if (!device->header_length || answer == BPF_FIB_LKUP_RET_UNSUPP_LWT || !routed ||
        (is_bridge_port(device) && (routed->flags & DEVICE_FLAG_SHAPED)))
        return false;
    packet->hop = (struct next_hop){
        .ifindex = device->ifindex,
        .length = wire_length(skb, packet),
        .dscp = dscp_of(packet),
        .into_pod = leads_into_pod(device),
    };
    return !bpf_skb_load_bytes(skb, 0, packet->hop.macs, sizeof(struct macs));
}

// Sends the packet to packet->hop. This does the rewriting of both hooks, and decrements the TTL as the
// kernel would.
static __always_inline int send_by_shortcut(struct __sk_buff *skb, struct packet *packet) {
    if (packet->role == ROLE_SNAT_REVERSE)
        set_role(packet, ROLE_REVERSE);
    else if (packet->role == ROLE_FORWARD && (packet->flow.flags & FLOW_MASQUERADES))
        set_role(packet, ROLE_SNAT);
    packet->flow.path = PATH_BYPASS;
    count_event(EVENT_SHORTCUT_TAKEN);
    return send_by_hop(skb, packet);
}

// Limits how often the agent is woken. CPUs that race may each pass, which is harmless.
static __always_inline bool passes_rate_limit(__u64 *next, const struct packet *packet, __u64 interval) {
    if (packet->nanoseconds < ONCE(*next))
        return false;
    ONCE(*next) = packet->nanoseconds + interval;
    return true;
}
