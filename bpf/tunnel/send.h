// Sending a packet to a peer through the tunnel. The outer datagram skips netfilter on both nodes.
#pragma once

#include "../flow/forward.h"
#include "../send/next_hop.h"
#include "../send/redirect.h"
#include "../send/route.h"
#include "header.h"
#include "pieces.h"

// Used while the MTU is unknown, and as its floor. Every IPv6 link carries this much.
#define SAFE_MTU 1280
#define TCP_MSS_OPTION 0x0204

// Sets packet->hop for a packet with the tuple packet->to, on its way to packet->tunnel.peer. The hop's
// length is that of the longest packet that fits inside. The hop is lo if only the kernel can complete the
// frame. Returns false if there is no route.
__noinline int route_to_peer(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    address_to_peer(packet);
    int answer = find_route(skb, packet, &packet->tunnel.tuple, ANY_LENGTH);
    if (!has_route(answer))
        return false;
    const struct device_link *out = cached_link(packet, packet->route.ifindex);
    bool is_resolved = answer == BPF_FIB_LKUP_RET_SUCCESS;
    __u32 mtu = packet->tunnel.peer.mtu;
    if (is_resolved && (!mtu || packet->route.mtu_result < mtu))
        mtu = packet->route.mtu_result;
    packet->hop = is_resolved && out && out->header_length ? routed_hop(packet)
                                                           : (struct next_hop){.ifindex = LOOPBACK_IFINDEX};
    packet->hop.length = (mtu > SAFE_MTU / 2 ? mtu : SAFE_MTU) - overhead_of(packet);
    return true;
}

// Lowers the MSS that a SYN offers to what fits packet->hop. That only spares the pieces, so it looks at the
// first option alone, which is where the usual stacks put the MSS.
__noinline int clamp_mss(struct __sk_buff *skb, struct packet *packet) {
    __be16 option[2];
    if (!packet || packet->l4_header_length < sizeof(struct tcp_header) + sizeof(option))
        return 0;
    const struct datagram *ip = &packet->ip;
    __u32 at = ip->l4 + sizeof(struct tcp_header);
    __u32 checksum_at = ip->l4 + TCP_CHECKSUM_OFFSET;
    __be16 limit = bpf_htons(packet->hop.length - (at - ip->l3));
    if (bpf_skb_load_bytes(skb, at, option, sizeof(option)) || option[0] != bpf_htons(TCP_MSS_OPTION) ||
        bpf_ntohs(option[1]) <= bpf_ntohs(limit))
        return 0;
    return bpf_l4_csum_replace(skb, checksum_at, option[1], limit, sizeof(limit)) ||
           bpf_skb_store_bytes(skb, at + sizeof(*option), &limit, sizeof(limit), 0) ||
           bpf_skb_load_bytes(skb, checksum_at, &packet->l4_checksum, sizeof(packet->l4_checksum));
}

// No helper sets a GSO packet's segment size, but the kernel takes from it whatever a program adds to the
// headers.
__noinline int shorten_segments(struct __sk_buff *skb, __u32 bytes) {
#pragma nounroll
    for (int step = 0; step < RESIZE_STEPS && bytes; step++) {
        __s32 room = (__s32)at_most(bytes, RESIZE_STEP_BYTES);
        if (bpf_skb_adjust_room(skb, room, BPF_ADJ_ROOM_MAC, 0) || resize_front(skb, -room))
            return -EFAULT;
        bytes -= room;
    }
    return 0;
}

// Makes room for the outer headers, and tells the kernel's segmentation and checksum offload about them.
static __always_inline long push_outer(struct __sk_buff *skb, const struct packet *packet) {
    __s32 overhead = (__s32)overhead_of(packet);
    __u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_ENCAP_L4_UDP |
                  (packet->ip.is_v6 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 : BPF_F_ADJ_ROOM_ENCAP_L3_IPV4);
    long error = bpf_skb_adjust_room(skb, overhead, BPF_ADJ_ROOM_MAC, flags);
    // A packet that came through the tunnel over a veth still counts as encapsulated.
    return error == -EALREADY ? resize_front(skb, overhead) : error;
}

// Sends a packet whose headers have the tuple packet->to. Call route_to_peer and start_header first.
__noinline int send_to_peer(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    if (ensure_ethernet(skb, packet))
        return drop(packet, DROP_REWRITE_FAILED);
    packet->ip.l4 += ETH_HLEN - packet->ip.l3;
    packet->ip.l3 = packet->device.header_length = ETH_HLEN;
    if (exceeds_tunnel(skb, packet))
        return drop(packet, DROP_TOO_BIG);
    if (needs_pieces_for_peer(skb, packet))
        return send_in_pieces(skb, packet);
    __u32 length = wire_length(skb, packet);
    if ((length > packet->hop.length && shorten_segments(skb, length - packet->hop.length)) ||
        push_outer(skb, packet) || store_outer(skb, packet, packet->ip.length))
        return drop(packet, DROP_REWRITE_FAILED);
    // A datagram's last fragment must not overtake the others, whose pieces go by lo.
    if (packet->hop.ifindex == LOOPBACK_IFINDEX || packet->ip.is_fragment)
        return relay(skb, packet);
    set_tag(skb, TAG_SENT);
    return (int)bpf_redirect(packet->hop.ifindex, 0);
}

// Sends a packet to the peer that it has just come from.
static __always_inline int send_back(struct __sk_buff *skb, struct packet *packet, enum tunnel_kind kind) {
    packet->to = packet->ip.key;
    packet->tunnel.header.kind = kind;
    packet->tunnel.header.flags = 0;
    return route_to_peer(skb, packet) ? send_to_peer(skb, packet) : drop(packet, DROP_NO_ROUTE);
}

// Sends the reset or ICMP error that `refuse` has made of a peer's packet.
__noinline int answer_through_tunnel(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    bool is_for_client = packet->tunnel_kind == TUNNEL_KIND_REQUEST;
    return parse(skb, packet, SIDE_INGRESS)
               ? send_back(skb, packet, is_for_client ? TUNNEL_KIND_REPLY : TUNNEL_KIND_REQUEST)
               : DROP;
}

// Sends a flow's first request back to its entry node, which then masquerades the flow.
__noinline int decline(struct __sk_buff *skb, struct packet *packet) {
    count_event(EVENT_TUNNEL_DECLINED);
    return packet ? send_back(skb, packet, TUNNEL_KIND_DECLINED) : DROP;
}
