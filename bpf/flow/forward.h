// Forwarding for the paths that go round the kernel's routing: translating a flow's packet, and sending it to
// the right device.
#pragma once

#include "../conntrack/entries.h"
#include "../lib/node.h"
#include "../packet/cpu_cache.h"
#include "../packet/fragments.h"
#include "../packet/rewrite.h"
#include "../report/counters.h"
#include "../send/next_hop.h"
#include "../send/redirect.h"
#include "../send/refuse.h"
#include "../send/route.h"
#include "../send/split.h"
#include "../send/tag.h"
#include "../table/find.h"
#include "../table/pages.h"
#include "masquerade.h"

// The length of the largest IP packet that this one becomes on the wire, after segmentation.
static __always_inline __u32 wire_length(const struct __sk_buff *skb, const struct packet *packet) {
    __u32 segment = packet->ip.l4 - packet->ip.l3 + packet->l4_header_length + skb->gso_size;
    // An SCTP GSO packet has no single segment size, and its sender keeps each segment within the MTU.
    if (skb->gso_size && packet->ip.protocol == IPPROTO_SCTP)
        return ANY_LENGTH;
    return skb->gso_size && segment < packet->ip.length ? segment : packet->ip.length;
}

// Copies the cached hop to packet->hop, and returns whether the packet may use it. A hop into a pod stays
// valid for as long as the veth exists, because a new pod with the same address has another veth.
static __always_inline bool has_cached_hop(struct packet *packet, struct next_hop *live, __u32 length) {
    __s32 age = read_hop(packet, live);
    if (age < 0 || !packet->hop.into_pod)
        return age == 0 && length <= packet->hop.length;
    if (age > 0 && !cached_link(packet, packet->hop.ifindex))
        return false;
    if (age > 0)
        write_hop(packet, live, packet->hop);
    return true;
}

// Does a router's work for a packet that bypasses the kernel's forwarding: TTL, route, MTU and next hop.
__noinline int forward(struct __sk_buff *skb, struct packet *packet) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record)
        return DROP;
    const struct flow *flow = &packet->flow;
    struct next_hop *hop = &direction_in(record, is_request(packet))->hop;
    bool is_cached = false;
    if (flow->path == PATH_BYPASS) {
        if (packet->ip.ttl <= 1)
            return refuse(skb, packet, DROP_TTL_EXPIRED);
        if (!(flow->flags & FLOW_TUNNELLED))
            count_event(EVENT_BYPASSED);
        is_cached = has_cached_hop(packet, hop, wire_length(skb, packet));
    }
    int answer = BPF_FIB_LKUP_RET_SUCCESS;
    bool is_too_big = false;
    if (!is_cached && !(flow->flags & FLOW_TO_NODE)) {
        answer = find_route(skb, packet, &packet->to, wire_length(skb, packet));
        is_too_big = answer == BPF_FIB_LKUP_RET_FRAG_NEEDED;
        if (is_too_big && !may_split(skb, packet))
            return refuse(skb, packet, DROP_TOO_BIG);
        // That answer names no device, and the source depends on the device.
        if (is_too_big)
            answer = find_route(skb, packet, &packet->to, ANY_LENGTH);
        if (!has_route(answer))
            return drop(packet, DROP_NO_ROUTE);
        // Cache the hop for later packets. This packet still goes through the neighbour table, which keeps
        // the neighbour's entry fresh.
        const struct device_link *out = cached_link(packet, packet->route.ifindex);
        if (answer == BPF_FIB_LKUP_RET_SUCCESS && !is_too_big && flow->path == PATH_BYPASS && out &&
            out->header_length)
            write_hop(packet, hop, routed_hop(packet));
    }

    // A flow through conntrack changes its source only together with its entry.
    enum drop_reason reason =
        flow->flags & FLOW_VIA_CONNTRACK
            ? DROP_NONE
            : masquerade(skb, packet, is_cached ? packet->hop.ifindex : packet->route.ifindex);
    if (!reason && is_cached)
        return send_by_hop(skb, packet);
    if (!reason)
        reason = rewrite(skb, packet);
    if (reason)
        return drop(packet, reason);
    if (is_too_big)
        return split(skb, packet);
    // A packet that waits for neighbour resolution then leaves by its attached route, which on egress is the
    // route to the frontend. Relaying through lo removes that route.
    if ((flow->flags & FLOW_TO_NODE) ||
        (answer == BPF_FIB_LKUP_RET_NO_NEIGH && packet->ip.key.side == SIDE_EGRESS))
        return relay(skb, packet);
    return send_by_route(skb, packet);
}

// The device on which the node expects a reply from the source in packet->to. It is the device that the node
// now routes that address to, which may not be the one that the flow started on.
__noinline int return_device(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return LOOPBACK_IFINDEX;
    if (packet->flow.return_ifindex == LOOPBACK_IFINDEX || (packet->flow.flags & FLOW_BOUND))
        return (int)packet->flow.return_ifindex;
    if (packet->flow.flags & FLOW_TO_NODE) // Use lo as kube-proxy does, for the rules that accept lo.
        return LOOPBACK_IFINDEX;
    reverse_key(&packet->reverse_path, &packet->to, SIDE_EGRESS);
    bool is_routed = has_route(find_route(skb, packet, &packet->reverse_path, ANY_LENGTH)) &&
                     cached_link(packet, packet->route.ifindex);
    return is_routed ? (int)packet->route.ifindex : LOOPBACK_IFINDEX;
}

__noinline int has_tcp_socket(struct __sk_buff *skb, const struct flow_key *key) {
    if (!key)
        return false;
    struct bpf_sock_tuple tuple = {};
    __u32 size = fill_socket_tuple(&tuple, key, false);
    struct bpf_sock *socket = bpf_skc_lookup_tcp(skb, &tuple, size, BPF_F_CURRENT_NETNS, 0);
    if (!socket)
        return false;
    bpf_sk_release(socket);
    return true;
}

// At lo's ingress hook, routes a packet that `relay` or `split` sent there.
__noinline int finish_relay(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    if (!packet)
        return DROP;
    // The later fragments need the first fragment's ports for their route lookup.
    if (packet->shape == SHAPE_FIRST_FRAGMENT)
        record_first_fragment(packet, FATE_PASSED);
    if (tag == TAG_TRIM && bpf_skb_change_tail(skb, skb->cb[4], 0))
        return drop(packet, DROP_REWRITE_FAILED);
    enum drop_reason reason =
        tag >= TAG_FIRST_PIECE ? cut_piece(skb, packet, tag - TAG_FIRST_PIECE) : DROP_NONE;
    if (reason)
        return drop(packet, reason);
    struct flow_key *key = &packet->ip.key;
    if (is_local_address(&key->destination)) {
        // IPv4 resets a SYN to a closed port only if its route is of type local. The route attached below is
        // not, so the reset is sent from here.
        if (is_syn(packet) && !packet->ip.is_v6 && !has_tcp_socket(skb, key))
            return refuse(skb, packet, DROP_NO_LISTENER);
        // A packet sent through lo with a route attached skips the checks that reject a local or loopback
        // source, so neither accept_local nor route_localnet is needed.
        set_tag(skb, TAG_RECEIVED);
        return (int)bpf_redirect_neigh(LOOPBACK_IFINDEX, NULL, 0, 0);
    }
    if (!has_route(find_route(skb, packet, key, ANY_LENGTH)))
        return drop(packet, DROP_NO_ROUTE);
    return send_by_route(skb, packet);
}

// Moves a reply to the uplink that its request came by. The kernel routed the reply with the backend's
// address as its source. If the route with the frontend's address leads to that uplink, the reply is sent
// there, and that device's egress hook translates it. Otherwise this returns CONTINUE.
__noinline int steer_reply(struct __sk_buff *skb, struct packet *packet) {
    struct device_link origin = {};
    if (!packet || !read_link(packet->flow.return_ifindex, &origin) || !origin.header_length ||
        !has_route(find_route(skb, packet, &packet->to, wire_length(skb, packet))) ||
        packet->route.ifindex != origin.ifindex)
        return CONTINUE;
    return ensure_ethernet(skb, packet) ? drop(packet, DROP_REWRITE_FAILED) : send_to_next_hop(packet);
}
