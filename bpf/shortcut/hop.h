// A shortcut repeats what the stack did with a packet: it goes from the ingress hook straight to where that
// one went. docs/shortcuts.md has the whole story.
//
//   verdict.h    a new flow finds that netfilter has just let one like it through
//   witness.h    the flow that netfilter does see
//   untracked.h  the others, which have no conntrack entry
//   tracking.h   when such a flow gets one
//   replay.h     what conntrack is shown for that
//   busy.h       a flow that has an entry, and many packets
//   gaps.h       what conntrack gets wrong about that flow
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

// Whether a router has nothing to do for the packet but to pass it on, and no other tool wants to see it.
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

// At the egress hook. A tunnel's outer packet inherits the mark, and so meets more rules and routes with it.
static __always_inline bool mark_matters(const struct __sk_buff *skb, const struct packet *packet) {
    return skb->mark && (packet->device.flags & (DEVICE_FLAG_IGNORES_MARKS | DEVICE_FLAG_SHAPED)) !=
                            DEVICE_FLAG_IGNORES_MARKS;
}

// At the egress hook. Sets packet->hop to where the packet is going, unless no other packet can be sent
// there. It leaves the packet's route in packet->route, with no ifindex if that is not known.
__noinline int observe_hop(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    const struct device_link *device = &packet->device;
    int answer = find_route(skb, packet, &packet->ip.key, ANY_LENGTH);
    if (answer != BPF_FIB_LKUP_RET_SUCCESS)
        packet->route.ifindex = 0;
    const struct device_link *routed = cached_link(packet, device->routed_ifindex);
    // A shortcut would miss what the route tells a tunnel, and from port to port the bridge's own queue.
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

// To packet->hop, with both hooks' rewriting and the kernel's step of the TTL.
static __always_inline int send_by_shortcut(struct __sk_buff *skb, struct packet *packet) {
    if (packet->role == ROLE_SNAT_REVERSE)
        set_role(packet, ROLE_REVERSE);
    else if (packet->role == ROLE_FORWARD && (packet->flow.flags & FLOW_MASQUERADES))
        set_role(packet, ROLE_SNAT);
    packet->flow.path = PATH_BYPASS;
    count_event(EVENT_SHORTCUT_TAKEN);
    return send_by_hop(skb, packet);
}

// Bounds how often the agent is woken. CPUs that race get a turn each.
static __always_inline bool passes_rate_limit(__u64 *next, const struct packet *packet, __u64 interval) {
    if (packet->nanoseconds < ONCE(*next))
        return false;
    ONCE(*next) = packet->nanoseconds + interval;
    return true;
}
