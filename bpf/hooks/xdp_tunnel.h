// The entry node's share of the tunnel, in XDP. The first request of each tick goes to tc, so the firewall
// holds.
#pragma once

#include "../flow/state.h"
#include "../table/find.h"
#include "../tunnel/entry.h"
#include "../tunnel/receive.h"
#include "../tunnel/state.h"
#include "xdp_frame.h"

// tc takes every packet that may change what the flow's conntrack entry has to know. It also takes those of
// generic XDP on a NIC, which may have been merged by GRO and would not be segmented again.
static __always_inline bool is_routine(const struct packet *packet, const struct flow_direction *own) {
    __u64 status = packet->handle.status;
    if (!(packet->device.flags & (DEVICE_FLAG_XDP_NATIVE | DEVICE_FLAG_VETH)) ||
        (packet->flow.flags & FLOW_PROBE) || packet->ip.ttl <= 1)
        return false;
    if (packet->ip.protocol == IPPROTO_UDP)
        return is_request(packet) ? own->seq == current_epoch() : (status & STATE_ANSWERED) != 0;
    return (status & (STATE_ESTABLISHED | STATE_BOTH_FINS)) == STATE_ESTABLISHED && !is_closed(status) &&
           !(packet->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST));
}

// Accounts for a packet of a flow on PATH_TUNNEL and sets packet->hop, unless tc has to handle the packet.
__noinline int takes_frame(struct packet *packet) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record)
        return false;
    packet->has_waited = false;
    const struct flow_direction *own = direction_in(record, is_request(packet));
    return is_routine(packet, own) && can_send_frame(packet, own) &&
           find_peer(packet, &packet->flow.masquerade) && follow_at_entry(packet) == CONTINUE &&
           update_flow(packet, record) != PROGRESS_RACED;
}

static __always_inline int drop_frame(struct packet *packet) {
    report_drop(packet, DROP_REWRITE_FAILED);
    return XDP_DROP;
}

__noinline int wrap_frame(struct xdp_md *frame, struct packet *packet) {
    if (!packet || !takes_frame(packet))
        return XDP_PASS;
    packet->to = packet->ip.key;
    __u16 checksum = checksum_for_frame(frame, packet);
    address_to_peer(packet);
    start_request_header(packet);
    build_outer(packet, packet->ip.length);
    void *outer = &packet->tunnel.outer.v4.macs;
    if (store_header(frame, packet->ip.l4 + checksum_offset(packet->ip.protocol), &checksum,
                     sizeof(checksum)) ||
        bpf_xdp_adjust_head(frame, -(int)overhead_of(packet)) ||
        (packet->ip.is_v6 ? bpf_xdp_store_bytes(frame, 0, outer, ETH_HLEN + OVERHEAD_V6)
                          : bpf_xdp_store_bytes(frame, 0, outer, ETH_HLEN + OVERHEAD_V4)))
        return drop_frame(packet);
    return send_frame(packet);
}

// The frame stays as it came until it is sure that tc need not see it.
__noinline int unwrap_frame(struct xdp_md *frame, struct packet *packet) {
    if (!packet || !read_tunnel_header(frame, true, packet))
        return XDP_PASS;
    const struct tunnel_header *header = &packet->tunnel.header;
    __u32 overhead = overhead_of(packet);
    if (header->kind != TUNNEL_KIND_REPLY || (header->flags & TUNNEL_FLAG_HAS_FRONT) || !is_from_peer(packet))
        return XDP_PASS;
    struct address sender = packet->ip.key.source;
    if (!parse_frame_at(frame, packet, ETH_HLEN + overhead, packet->ip.is_v6) ||
        find_flow(packet) != FOUND_FLOW || packet->flow.path != PATH_TUNNEL || is_request(packet) ||
        !same_address(&sender, &packet->flow.masquerade))
        return XDP_PASS;
    packet->tunnel_kind = TUNNEL_KIND_REPLY;
    if (!takes_frame(packet))
        return XDP_PASS;
    __be16 type = bpf_htons(packet->ip.is_v6 ? ETH_P_IPV6 : ETH_P_IP);
    packet->ip.l3 -= overhead;
    packet->ip.l4 -= overhead;
    if (bpf_xdp_adjust_head(frame, (int)overhead) ||
        store_header(frame, offsetof(struct ethhdr, h_proto), &type, sizeof(type)))
        return drop_frame(packet);
    return forward_frame(frame, packet);
}
