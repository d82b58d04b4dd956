// A tunnelled flow at its entry node, on PATH_TUNNEL. Its packets cross this node unchanged.
#pragma once

#include "../flow/forward.h"
#include "../flow/state.h"
#include "../send/next_hop.h"
#include "../service/forwarding.h"
#include "firewall.h"
#include "header.h"
#include "send.h"

// Puts a prepared flow on PATH_TUNNEL, after choose_forwarding has left the backend's node in
// packet->tunnel.chosen.
static __always_inline void prepare_entry_flow(struct packet *packet) {
    const struct decision *decision = &packet->decision;
    struct flow *flow = &packet->flow;
    flow->path = PATH_TUNNEL;
    flow->masquerade = packet->tunnel.chosen.key.address;
    flow->flags |= FLOW_TUNNELLED | (decision->forwarding == FORWARDING_DIRECT ? FLOW_DIRECT_RETURN : 0) |
                   (decision->frontend.algorithm == ALGORITHM_MAGLEV ? FLOW_MOVABLE : 0) |
                   (decision->frontend.kind == FRONTEND_NODE_PORT ? FLOW_BY_NODE_PORT : 0);
    packet->tunnel.status_before = 0;
}

static __always_inline void start_request_header(struct packet *packet) {
    __u32 flags = packet->flow.flags;
    bool wants_notice = packet->flow.protocol == IPPROTO_TCP && !is_syn(packet) &&
                        !(packet->handle.status & STATE_ESTABLISHED);
    start_header(packet, TUNNEL_KIND_REQUEST,
                 (flags & FLOW_DIRECT_RETURN ? TUNNEL_FLAG_DIRECT_RETURN : 0) |
                     (flags & FLOW_MOVABLE ? TUNNEL_FLAG_MOVABLE : 0) |
                     (flags & FLOW_BY_NODE_PORT ? TUNNEL_FLAG_NODE_PORT : 0) |
                     (flags & FLOW_PROBE ? TUNNEL_FLAG_PROBE : 0) |
                     (wants_notice ? TUNNEL_FLAG_WANTS_NOTICE : 0));
}

// Sets packet->hop to the way to the flow's peer. Returns whether there is one.
static __always_inline bool route_request(struct __sk_buff *skb, struct packet *packet) {
    tuple_of(&packet->to, &packet->flow, FLOW_HAS_ORIGINAL);
    return find_peer(packet, &packet->flow.masquerade) && route_to_peer(skb, packet);
}

// Lets the flow's other requests of this tick follow one that the firewall has passed, or need not see. Until
// a connection is answered, only its SYN speaks for it, because rules may admit a stray ACK and stop the SYN.
__noinline int cache_way_to_peer(struct packet *packet) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (record &&
        (packet->flow.protocol == IPPROTO_UDP || is_syn(packet) || (packet->handle.status & STATE_ANSWERED)))
        write_hop(packet, &record->directions[DIRECTION_REQUESTS].hop, packet->hop);
    return 0;
}

// Whether the stack has to see the request. It also applies rp_filter, and fragments a packet from a link
// with a much larger MTU.
__noinline int needs_check(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || packet->shape == SHAPE_ICMP_ERROR) // An error is filtered on the backend's node.
        return false;
    return rules_watch_tunnel() || exceeds_tunnel(skb, packet) ||
           (packet->shape == SHAPE_LATER_FRAGMENT && packet->fate == FATE_PASSED) ||
           (packet->device.flags & DEVICE_FLAG_FOREIGN_PROGRAMS) || !source_is_behind_device(skb, packet);
}

// At the ingress hook, after update_flow, decides whether a request is checked. Leaves in packet->to the
// tuple by which its fragments are told apart. Returns CONTINUE, REFUSE or a drop.
__noinline int plan_at_entry(struct __sk_buff *skb, struct packet *packet) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record)
        return DROP;
    __u64 before = packet->tunnel.status_before;
    __u64 status = packet->handle.status;
    bool is_answered = status & ~before & STATE_ANSWERED;
    if (HAS_CONNTRACK && before &&
        (is_answered || (status & ~before & STATE_ESTABLISHED) || is_closed(status) != is_closed(before)))
        keep_entry(skb, packet, is_answered);
    packet->tunnel.is_checked = false;
    if (!is_request(packet))
        return CONTINUE;

    if (read_hop(packet, &record->directions[DIRECTION_REQUESTS].hop) == 0 && !packet->ip.is_fragment &&
        !is_syn(packet) && !exceeds_tunnel(skb, packet) && find_peer(packet, &packet->flow.masquerade)) {
        packet->to = packet->ip.key;
        address_to_peer(packet);
        return CONTINUE;
    }
    if (!route_request(skb, packet))
        return drop(packet, DROP_NO_ROUTE);
    if (exceeds_tunnel(skb, packet) && !packet->ip.routers_may_fragment) {
        packet->route.mtu_result = packet->hop.length;
        packet->decision.reason = DROP_TOO_BIG;
        return REFUSE;
    }
    set_role(packet, ROLE_FORWARD);
    packet->tunnel.is_checked = needs_check(skb, packet);
    if (packet->tunnel.is_checked)
        return prepare_check(skb, packet);
    if (packet->shape != SHAPE_ICMP_ERROR)
        cache_way_to_peer(packet);
    return CONTINUE;
}

// At the ingress hook, sends on a packet that plan_at_entry has seen. Returns the hook's verdict.
static __always_inline int cross_entry(struct __sk_buff *skb, struct packet *packet) {
    if (packet->tunnel_kind == TUNNEL_KIND_NOTICE)
        return DROP;
    if (packet->tunnel.is_checked)
        return start_check(skb, packet);
    if (is_request(packet)) {
        packet->to = packet->ip.key;
        start_request_header(packet);
        return send_to_peer(skb, packet);
    }
    packet->flow.path = PATH_BYPASS;
    return forward(skb, packet);
}

static __always_inline bool rules_see_every_request(struct packet *packet, const struct flow_record *record) {
    const struct device_link *client = cached_link(packet, record->directions[DIRECTION_REQUESTS].expected);
    return !client || (client->flags & DEVICE_FLAG_FOREIGN_PROGRAMS) || !configured(CONFIG_SHORTCUTS) ||
           !analysis_is_current() ||
           requirements_on_flow(packet, region_device(client), REQUIRES(EVERY_PACKET));
}

// At the egress hook, for any packet of a flow on PATH_TUNNEL. Returns the hook's verdict.
__noinline int tunnel_checked_request(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    const struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    int verdict = record ? finish_check(skb, packet, tag) : DROP;
    if (!record || verdict != CONTINUE)
        return verdict;
    if (!route_request(skb, packet))
        return drop(packet, DROP_NO_ROUTE);
    if (!rules_see_every_request(packet, record))
        cache_way_to_peer(packet);
    start_request_header(packet);
    return send_to_peer(skb, packet);
}
