// Preparing a flow from a decision: which path the flow takes, and which source its backend sees.
#pragma once

#include "../lib/node.h"
#include "../packet/cpu_cache.h"
#include "../send/next_hop.h"
#include "../send/route.h"
#include "../service/balance.h"
#include "../service/firewall.h"
#include "../table/find.h"
#include "masquerade.h"
#include "open.h"

static __always_inline void prepare_service_flow(struct packet *packet, __u32 epoch) {
    const struct decision *decision = &packet->decision;
    struct flow *flow = &packet->flow;
    prepare_flow(packet, PATH_STACK, decision->frontend.service_id);
    if (flow->protocol == IPPROTO_UDP)
        packet->new_directions[DIRECTION_REQUESTS].seq = epoch;
    flow->backend = decision->backend.address;
    flow->backend_port = decision->backend.port;
    if (decision->masquerades)
        flow->flags |= FLOW_MASQUERADES;
    if (decision->frontend.algorithm == ALGORITHM_LEAST_CONNECTIONS)
        flow->flags |= FLOW_COUNTED;
    if (!(decision->frontend.flags & FRONTEND_FLAG_SIDELINE))
        return;
    flow->flags |= FLOW_SIDELINES;
    if (packet->is_retry && !is_avoided(decision))
        flow->flags |= FLOW_SECOND_CHOICE;
}

static __always_inline bool runs_xdp(const struct device_link *link) {
    return link->flags & (DEVICE_FLAG_XDP_NATIVE | DEVICE_FLAG_XDP_GENERIC);
}

static __always_inline bool take_source(struct packet *packet, __u32 ifindex) {
    const struct device *device = cached_device(packet, ifindex);
    const struct address *source = device ? source_in(packet, device) : NULL;
    if (source)
        use_source(packet, source, borrows_source(packet, device));
    return source != NULL;
}

// Puts the prepared flow on PATH_BYPASS, if that is safe. Unless `everywhere`, the outgoing device must run
// XDP.
__noinline int try_bypass(struct __sk_buff *skb, struct packet *packet, bool everywhere) {
    if (!packet || may_leave_cluster(&packet->decision) || !source_is_behind_device(skb, packet))
        return false;
    tuple_of(&packet->to, &packet->flow, FLOW_HAS_INNER);
    int answer = find_route(skb, packet, &packet->to, ANY_LENGTH);
    const struct device_link *out = has_route(answer) ? cached_link(packet, packet->route.ifindex) : NULL;
    if (!out || !(everywhere || runs_xdp(out)) ||
        (packet->decision.masquerades && !take_source(packet, packet->route.ifindex)))
        return false;

    packet->flow.path = PATH_BYPASS;
    packet->new_directions[DIRECTION_REPLIES].expected = expected_device(out);
    if (packet->device.kind == DEVICE_POD)
        cache_hop_to_sender(skb, packet, &packet->new_directions[DIRECTION_REPLIES].hop);
    if (out->kind == DEVICE_POD && out->peer_netns >= 0 && answer == BPF_FIB_LKUP_RET_SUCCESS) {
        struct next_hop hop = routed_hop(packet);
        hop.into_pod = true;
        write_hop(packet, &packet->new_directions[DIRECTION_REQUESTS].hop, hop);
    }
    return true;
}

static __always_inline bool is_unhooked(const struct packet *packet) {
    return packet->device.flags & DEVICE_FLAG_UNHOOKED;
}

// The device that the decision's backend is routed to, or null if there is no route or no hook.
static __always_inline const struct device_link *link_to_backend(struct __sk_buff *skb,
                                                                 struct packet *packet) {
    packet->to = packet->ip.key;
    packet->to.destination = packet->decision.backend.address;
    packet->to.destination_port = packet->decision.backend.port;
    return has_route(find_route(skb, packet, &packet->to, ANY_LENGTH))
               ? cached_link(packet, packet->route.ifindex)
               : NULL;
}

// Whether the flow is masqueraded and leaves by a device with another tool's program. If tc translated the
// flow, that program would see different addresses in requests and in replies. On the backend's side, this
// affects only masqueraded flows.
__noinline int leaves_by_foreign_program(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || packet->decision.outcome != OUTCOME_TRANSLATE || !packet->decision.masquerades)
        return false;
    const struct device_link *out = link_to_backend(skb, packet);
    return out && (out->flags & DEVICE_FLAG_FOREIGN_PROGRAMS);
}

// Chooses the path of a prepared flow from a pod or an outside client. Returns a drop reason, or DROP_NONE.
__noinline int choose_inbound_path(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP_NO_ROUTE;
    struct flow *flow = &packet->flow;
    const struct decision *decision = &packet->decision;
    // Only a flow through the stack can send its replies to another entry node.
    bool may_be_tunnelled = decision->frontend.forwarding && !decision->masquerades;
    bool skips_firewall = configured(CONFIG_FAST_FORWARD) && !is_unhooked(packet) && !may_be_tunnelled;
    if (packet->device.kind == DEVICE_POD && same_address(&flow->client, &flow->backend)) {
        if (!source_is_behind_device(skb, packet))
            return DROP_FORGED_SOURCE;
        // A pod would discard a packet from its own address, so a hairpin flow has the frontend's address as
        // its source. If a rule or another tool's program may look at the source, the flow gets the node's
        // address instead, as under kube-proxy.
        bool is_watched = (decision->requirements & REQUIRES(CONNTRACK)) ||
                          (packet->device.flags & DEVICE_FLAG_FOREIGN_PROGRAMS);
        if (skips_firewall || !is_watched || decision->way != WAY_CONNTRACK)
            flow->masquerade = flow->frontend;
        packet->new_directions[DIRECTION_REPLIES].expected = expected_device(&packet->device);
        if (skips_firewall) {
            flow->path = PATH_HAIRPIN;
            return DROP_NONE;
        }
        flow->flags |= FLOW_HAIRPIN;
    }
    bool suits_xdp = runs_xdp(&packet->device) && decision->masquerades && decision->way == WAY_TC;
    if ((skips_firewall || suits_xdp) && try_bypass(skb, packet, skips_firewall))
        return DROP_NONE;
    if (decision->way == WAY_CLOSED)
        return DROP_FIREWALL;
    if (decision->way == WAY_CONNTRACK)
        flow->flags |= FLOW_VIA_CONNTRACK | (cni_masquerades(decision) ? FLOW_MASQUERADES : 0);
    // The source address may be forged, so do not tie the flow to this pod. The address's real owner can then
    // take the tuple back.
    if (is_unhooked(packet) || (is_bridged_pod(&packet->device) && !source_is_behind_device(skb, packet)))
        packet->new_directions[DIRECTION_REQUESTS].expected &= ~EXPECTED_POD;
    if (packet->device.kind == DEVICE_POD)
        flow->return_ifindex = 0; // Only one device leads to a pod, so replies need no steering.
    return DROP_NONE;
}

// Chooses the path of a prepared flow from the node. The kernel chose its source address for the route to the
// frontend, and that address may not suit the backend. Returns a drop reason, or DROP_NONE.
__noinline int choose_node_path(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP_NO_ROUTE;
    struct flow *flow = &packet->flow;
    const struct bpf_sock *socket = skb->sk;
    flow->path = PATH_NODE;
    if (skb->ingress_ifindex)
        flow->flags |= FLOW_UNHOOKED;
    else if (packet->decision.way == WAY_CONNTRACK)
        flow->flags |= FLOW_VIA_CONNTRACK;
    if (packet->decision.query.by_root)
        flow->flags |= FLOW_BY_ROOT;
    if (socket && socket->bound_dev_if)
        flow->flags |= FLOW_BOUND;
    if (is_local_address(&flow->backend)) {
        flow->masquerade = flow->backend;
        flow->flags |= FLOW_TO_NODE | FLOW_MASQUERADES;
        packet->new_directions[DIRECTION_REPLIES].expected = LOOPBACK_IFINDEX;
        return DROP_NONE;
    }

    tuple_of(&packet->to, flow, FLOW_HAS_MASQUERADE); // The tuple's source is still unspecified.
    if (!has_route(find_route(skb, packet, &packet->to, ANY_LENGTH)))
        return DROP_NO_ROUTE;
    __u32 ifindex = packet->route.ifindex;
    const struct device_link *out = cached_link(packet, ifindex);
    packet->new_directions[DIRECTION_REPLIES].expected = out ? expected_device(out) : ifindex;
    if (!out) {
        // No hook will see the replies, so conntrack has to translate them.
        if (skb->ingress_ifindex || !node_can_use_conntrack(&packet->decision))
            return DROP_NO_HOOK;
        flow->flags |= FLOW_VIA_CONNTRACK;
        packet->new_directions[DIRECTION_REQUESTS].ack = 0; // Its handshake cannot be counted either.
        ifindex = LOOPBACK_IFINDEX;
    }
    return !(flow->flags & FLOW_MASQUERADES) || take_source(packet, ifindex) ? DROP_NONE
                                                                             : DROP_NO_SOURCE_ADDRESS;
}
