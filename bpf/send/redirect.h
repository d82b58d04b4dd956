// Redirecting a packet to another device, or back out of the same one, instead of passing it on.
#pragma once

#include "../lib/node.h"
#include "../packet/checksum.h"
#include "../packet/rewrite.h"
#include "../report/counters.h"
#include "tag.h"

#include <linux/if_packet.h>

// A VLAN priority tag applies to one link only. The kernel removes it from a frame that it receives, but not
// from a frame that is redirected.
static __always_inline long remove_priority_tag(struct __sk_buff *skb) {
    return skb->vlan_present ? bpf_skb_vlan_pop(skb) : 0;
}

// The kernel redirects only frames with a link header, and strips it again for an L3 device.
static __always_inline long ensure_ethernet(struct __sk_buff *skb, const struct packet *packet) {
    if (packet->device.header_length)
        return remove_priority_tag(skb);
    __be16 type = bpf_htons(packet->ip.is_v6 ? ETH_P_IPV6 : ETH_P_IP);
    return bpf_skb_change_head(skb, ETH_HLEN, 0) ||
           bpf_skb_store_bytes(skb, offsetof(struct ethhdr, h_proto), &type, sizeof(type), 0);
}

static __always_inline long address_frame_to(struct __sk_buff *skb, const struct device_link *link) {
    return bpf_skb_store_bytes(skb, 0, link->mac, ETH_ALEN, 0);
}

// Makes the packet arrive at a device of this node. The packet loses its attached route and conntrack state
// on the way.
__noinline int inject(struct __sk_buff *skb, struct packet *packet, __u32 ifindex, enum tag tag) {
    struct device_link target = {};
    if (!packet)
        return DROP;
    if (!read_link(ifindex, &target))
        return drop(packet, DROP_NO_ROUTE);
    if (ensure_ethernet(skb, packet) || address_frame_to(skb, &target))
        return drop(packet, DROP_REWRITE_FAILED);
    set_tag(skb, tag);
    return (int)bpf_redirect(ifindex, BPF_F_INGRESS);
}

// Hands the packet to lo's ingress hook. There it has no route attached, so it can be given any.
static __always_inline int relay(struct __sk_buff *skb, struct packet *packet) {
    return inject(skb, packet, LOOPBACK_IFINDEX, TAG_RELAY);
}

// Delivers the packet as if it had come in by `ifindex`, so that strict rp_filter and conntrack see what they
// expect.
static __always_inline int receive_on(struct __sk_buff *skb, struct packet *packet, __u32 ifindex) {
    return ifindex == LOOPBACK_IFINDEX ? relay(skb, packet) : inject(skb, packet, ifindex, TAG_RECEIVED);
}

// The verdict for a reply to the node whose source is the frontend again. Another tool's program on this
// device saw no request to that address, and would drop the reply if it is stateful. TC_ACT_OK skips such
// programs.
static __always_inline int pass_answer_to_node(const struct device_link *device) {
    return device->kind != DEVICE_LOOPBACK && (device->flags & DEVICE_FLAG_FOREIGN_PROGRAMS) ? TC_ACT_OK
                                                                                             : NEXT;
}

// Sends the packet back out of the device that it came in by. No bridge is involved, so a bridge's hairpin
// mode does not matter.
__noinline int reflect(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    if (packet->device.header_length) {
        struct macs macs;
        long error = bpf_skb_load_bytes(skb, ETH_ALEN, macs.destination, ETH_ALEN);
        __builtin_memcpy(macs.source, packet->device.mac, ETH_ALEN);
        if (error || bpf_skb_store_bytes(skb, 0, &macs, sizeof(macs), 0) || remove_priority_tag(skb))
            return drop(packet, DROP_REWRITE_FAILED);
    }
    set_tag(skb, TAG_SENT);
    return (int)bpf_redirect(packet->device.ifindex, 0);
}

// Sends the packet to the next hop in packet->route. The kernel resolves the neighbour and keeps its entry
// fresh.
static __always_inline int send_to_next_hop(const struct packet *packet) {
    struct bpf_redir_neigh hop = {.nh_family = packet->route.family};
    __builtin_memcpy(hop.ipv6_nh, packet->route.ipv6_dst, sizeof(hop.ipv6_nh));
    return (int)bpf_redirect_neigh(packet->route.ifindex, &hop, sizeof(hop), 0);
}

// Sends the packet out of the device in packet->route.
__noinline int send_by_route(struct __sk_buff *skb, struct packet *packet) {
    struct device_link target = {};
    if (!packet)
        return DROP;
    // An IPIP device finds its remote end in the route that is attached to the packet. The kernel attaches a
    // route only when it looks up the next hop itself, and then leaks any route that was attached before. On
    // egress there is such a route, so the packet is relayed through lo first.
    bool needs_route = !read_link(packet->route.ifindex, &target) || !target.header_length;
    if (needs_route && packet->ip.key.side == SIDE_EGRESS)
        return relay(skb, packet);
    if (ensure_ethernet(skb, packet))
        return drop(packet, DROP_REWRITE_FAILED);
    set_tag(skb, TAG_SENT);
    return needs_route ? (int)bpf_redirect_neigh(packet->route.ifindex, NULL, 0, 0)
                       : send_to_next_hop(packet);
}

// Rewrites the packet and sends it to packet->hop. A packet for a pod goes straight into the pod's namespace,
// past the queues of both ends of the veth. Any other goes through the device's qdisc, so that shaping still
// applies.
static __always_inline int send_by_hop(struct __sk_buff *skb, struct packet *packet) {
    __u16 addresses = address_change(&packet->ip.key, &packet->to);
    long error = 0;
    if (UNLIKELY(!packet->ip.l3 || skb->vlan_present || !is_plain_ipv4(skb, packet, addresses))) {
        enum drop_reason reason = rewrite(skb, packet);
        if (reason)
            return drop(packet, reason);
        error = ensure_ethernet(skb, packet) ||
                bpf_skb_store_bytes(skb, 0, packet->hop.macs, sizeof(struct macs), 0);
    } else {
        error = packet->ip.protocol == IPPROTO_UDP ? rewrite_plain_ipv4(skb, packet, addresses, true, true)
                                                   : rewrite_plain_ipv4(skb, packet, addresses, false, true);
    }
    if (UNLIKELY(error))
        return drop(packet, DROP_REWRITE_FAILED);
    if (!packet->hop.into_pod) {
        set_tag(skb, TAG_SENT);
        return (int)bpf_redirect(packet->hop.ifindex, 0);
    }
    if (skb->pkt_type != PACKET_HOST) // The frame was addressed to the bridge, not to the port.
        bpf_skb_change_type(skb, PACKET_HOST);
    return (int)bpf_redirect_peer(packet->hop.ifindex, 0);
}
