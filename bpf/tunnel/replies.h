// A tunnelled flow's replies at the backend's node. Up to here they are treated as any flow's.
//
// With direct return, the entry node would never learn how a connection fares. So it is sent a notice of each
// reply that changes the flow's state, or is the flow's first packet in a second.
#pragma once

#include "../flow/state.h"
#include "../packet/rebuild.h"
#include "../send/refuse.h"
#include "../table/find.h"
#include "header.h"
#include "send.h"

#define NOTICED_STATE (STATE_ANSWERED | STATE_BOTH_FINS | STATE_BOTH_FINS_ACKED | STATE_MAYBE_RESET)

static __always_inline bool is_reply_to_tunnel(const struct packet *packet) {
    return UNLIKELY(packet->flow.flags & FLOW_TUNNELLED) && !is_request(packet);
}

// An ICMP error always returns through the tunnel, so that the entry node counts it.
static __always_inline bool returns_directly(const struct packet *packet) {
    return (packet->flow.flags & FLOW_DIRECT_RETURN) && packet->shape != SHAPE_ICMP_ERROR;
}

static __always_inline __u8 reply_flags(const struct packet *packet) {
    __u64 status = packet->handle.status;
    return (status & STATE_ESTABLISHED ? TUNNEL_FLAG_ESTABLISHED : 0) |
           (status & STATE_CLIENT_FIN_ACKED ? TUNNEL_FLAG_CLIENT_CLOSED : 0);
}

static __always_inline int tunnel_reply(struct __sk_buff *skb, struct packet *packet) {
    if (exceeds_tunnel(skb, packet)) {
        packet->route.mtu_result = packet->hop.length;
        return refuse(skb, packet, DROP_TOO_BIG);
    }
    enum drop_reason reason = rewrite(skb, packet);
    if (reason)
        return drop(packet, reason);
    start_header(packet, TUNNEL_KIND_REPLY, reply_flags(packet));
    return send_to_peer(skb, packet);
}

// Cuts a reply down to its headers, which then describe an empty segment at the reply's end.
static __always_inline int send_notice(struct __sk_buff *skb, struct packet *packet) {
    struct datagram *ip = &packet->ip;
    __u32 payload = packet->tcp_flags & TCP_SYN ? 0 : l4_length(packet) - packet->l4_header_length;
    *(struct tcp_header *)packet->buffer = (struct tcp_header){
        .source_port = packet->to.source_port,
        .destination_port = packet->to.destination_port,
        .seq = bpf_htonl(packet->seq + payload),
        .ack = bpf_htonl(packet->ack),
        .words = sizeof(struct tcp_header) / 4 << 4,
        .flags = packet->tcp_flags,
    };
    ip->key = packet->to;
    ip->is_fragment = ip->more_fragments = false;
    if (rebuild(skb, packet, sizeof(struct tcp_header)) || !parse(skb, packet, SIDE_INGRESS))
        return drop(packet, DROP_REWRITE_FAILED);
    start_header(packet, TUNNEL_KIND_NOTICE, reply_flags(packet));
    return send_to_peer(skb, packet);
}

// At the ingress hook, for the clone of a reply that went straight to the client.
__noinline int tunnel_copy(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || !has_l4_header(packet))
        return DROP;
    packet->ip.key.side = SIDE_EGRESS;
    bool is_found = find_flow(packet) == FOUND_FLOW && packet->flow.path == PATH_STACK &&
                    is_reply_to_tunnel(packet) && find_peer(packet, &packet->flow.masquerade);
    packet->ip.key.side = SIDE_INGRESS;
    if (!is_found || !route_to_peer(skb, packet))
        return DROP;
    return returns_directly(packet) ? send_notice(skb, packet) : tunnel_reply(skb, packet);
}

// Only a frame with a link header can be cloned to lo, and any other goes to its own device's ingress hook.
static __always_inline void copy_to_entry_node(struct __sk_buff *skb, const struct packet *packet) {
    set_tag(skb, TAG_COPY);
    bpf_clone_redirect(skb, packet->device.header_length ? LOOPBACK_IFINDEX : packet->device.ifindex,
                       BPF_F_INGRESS);
    set_tag(skb, TAG_NONE);
}

static __always_inline bool needs_notice(const struct packet *packet) {
    __u64 before = packet->tunnel.status_before;
    __u64 status = packet->handle.status;
    return has_l4_header(packet) &&
           (idle_seconds(before, packet->now) > 0 || (packet->tcp_flags & TCP_SYN) ||
            ((before ^ status) & NOTICED_STATE) || is_closed(before) != is_closed(status));
}

// Whether the backend is repeating a segment that the client has left unacknowledged since an earlier second.
// If the entry node has died, a client that only receives would never send the packet that reveals its new
// one. So this segment goes both ways.
static __always_inline bool is_stalled(const struct packet *packet) {
    __u64 before = packet->tunnel.status_before;
    return (packet->flow.flags & FLOW_MOVABLE) && packet->shape == SHAPE_WHOLE &&
           phase_of(before) >= PHASE_UNACKNOWLEDGED && idle_seconds(before, packet->now) > 0;
}

// For a reply that is about to leave, and has not been rewritten. Returns CONTINUE if it is to go straight to
// the client, and otherwise the hook's verdict.
__noinline int return_reply(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    set_role(packet, ROLE_REVERSE);
    bool is_direct = returns_directly(packet) || is_stalled(packet);
    if (is_direct && returns_directly(packet) && !needs_notice(packet))
        return CONTINUE;
    struct next_hop to_client = packet->hop;
    if (!find_peer(packet, &packet->flow.masquerade) || !route_to_peer(skb, packet)) {
        packet->hop = to_client;
        return is_direct || (packet->flow.flags & FLOW_MOVABLE) ? CONTINUE : drop(packet, DROP_NO_ROUTE);
    }
    if ((packet->tcp_flags & TCP_SYN) && clamp_mss(skb, packet))
        return drop(packet, DROP_REWRITE_FAILED);
    if (!is_direct)
        return tunnel_reply(skb, packet);
    packet->hop = to_client;
    copy_to_entry_node(skb, packet);
    return CONTINUE;
}
