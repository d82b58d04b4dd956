// From a decision to a drafted flow: which path it takes, and which source its backend sees.
#pragma once

#include "../send/route.h"
#include "open.h"

static __always_inline void draft_service_flow(struct packet *packet, enum flow_path path, __u32 epoch) {
    const struct decision *decision = &packet->decision;
    draft_flow(packet, path, decision->frontend.service_id);
    packet->flow.epoch = epoch;
    packet->flow.to.destination = decision->backend.address;
    packet->flow.to.destination_port = decision->backend.port;
    if (decision->masquerades)
        packet->flow.flags |= ENTRY_SOURCE_CHANGED;
    if (decision->frontend.algorithm == ALGORITHM_LEAST_CONNECTIONS)
        packet->flow.flags |= ENTRY_COUNTED;
    if (!(decision->frontend.flags & FRONTEND_FLAG_SIDELINE))
        return;
    packet->flow.flags |= ENTRY_SIDELINES;
    packet->reply.flags |= ENTRY_SIDELINES;
    if (packet->is_retry && !is_avoided(decision))
        packet->flow.flags |= ENTRY_SECOND_CHOICE;
}

static __always_inline bool runs_xdp(const struct device_link *link) {
    return link->flags & (DEVICE_FLAG_XDP_NATIVE | DEVICE_FLAG_XDP_GENERIC);
}

// Whether the CNI might masquerade the flow, which it can do only if the kernel forwards it.
static __always_inline bool may_leave_cluster(const struct decision *decision) {
    const struct pod_range *pods = pod_range_of(&decision->backend.address);
    return !decision->masquerades && !(decision->backend.flags & BACKEND_ON_NODE) &&
           !(pods && in_pod_range(pods, &decision->backend.address));
}

// Drafts the flow as one that goes round the stack, if the operator asked for that and it is safe.
__noinline int plan_bypass(struct __sk_buff *skb, struct packet *packet, __u32 epoch) {
    if (!packet)
        return false;
    const struct decision *decision = &packet->decision;
    bool everywhere = configured(CONFIG_FAST_FORWARD);
    if (!everywhere && !(runs_xdp(&packet->device) && decision->masquerades))
        return false;
    if (may_leave_cluster(decision) || !source_is_behind_device(skb, packet))
        return false;

    struct flow_entry *flow = &packet->flow;
    struct device_link out = {};
    draft_service_flow(packet, PATH_BYPASS, epoch);
    int answer = find_route(skb, packet, &flow->to, ANY_LENGTH);
    if (!has_route(answer) || !read_link(packet->route.ifindex, &out) || !(everywhere || runs_xdp(&out)))
        return false;
    if (decision->masquerades && !take_source_address(out.ifindex, &flow->to.source))
        return false;

    expect_from(&packet->reply, &out);
    if (packet->device.kind == DEVICE_POD)
        aim_at_sender(skb, packet, &packet->reply);
    if (out.kind == DEVICE_POD && out.peer_netns >= 0 && answer == BPF_FIB_LKUP_RET_SUCCESS) {
        __builtin_memcpy(flow->macs, packet->route.dmac, ETH_ALEN);
        __builtin_memcpy(flow->macs + ETH_ALEN, packet->route.smac, ETH_ALEN);
        flow->to_ifindex = out.ifindex;
        flow->flags |= ENTRY_TO_POD;
    }
    return true;
}

// For a pod's or an outside client's flow. Returns why there can be none, or DROP_NONE.
__noinline int plan_inbound_flow(struct __sk_buff *skb, struct packet *packet, __u32 epoch) {
    if (!packet)
        return DROP_NO_MEMORY;
    const struct decision *decision = &packet->decision;
    if (packet->device.kind == DEVICE_POD &&
        same_address(&packet->ip.key.source, &decision->backend.address)) {
        // A pod would discard a packet from its own address, so it sees the frontend's.
        draft_service_flow(packet, PATH_HAIRPIN, epoch);
        packet->flow.to.source = packet->ip.key.destination;
        expect_from(&packet->reply, &packet->device);
        return source_is_behind_device(skb, packet) ? DROP_NONE : DROP_FORGED_SOURCE;
    }
    if (plan_bypass(skb, packet, epoch))
        return DROP_NONE;
    draft_service_flow(packet, PATH_STACK, epoch);
    if (decision->masquerades)
        packet->flow.flags |= ENTRY_HAS_SNAT_PAIR;
    if (is_bridged_pod(&packet->device) && !source_is_behind_device(skb, packet))
        packet->flow.flags &= ~ENTRY_FROM_POD; // So that the address's owner can take the tuple back.
    if (packet->device.kind == DEVICE_POD)
        packet->reply.to_ifindex = 0; // There is only one way to a pod, so its replies need no steering.
    return DROP_NONE;
}

// For the node's own flow, whose source was chosen for the route to the frontend and may not suit the
// backend. Returns why there can be none, or DROP_NONE.
__noinline int plan_node_flow(struct __sk_buff *skb, struct packet *packet, __u32 epoch) {
    if (!packet)
        return DROP_NO_MEMORY;
    struct flow_entry *flow = &packet->flow;
    draft_service_flow(packet, PATH_NODE, epoch);
    if (is_local_address(&flow->to.destination)) {
        flow->to.source = flow->to.destination;
        flow->flags |= ENTRY_TO_NODE;
        packet->reply.from_ifindex = LOOPBACK_IFINDEX;
        return DROP_NONE;
    }

    struct device_link out = {};
    flow->to.source = (struct address){};
    if (!packet->ip.is_v6)
        set_v4(&flow->to.source, 0);
    if (!has_route(find_route(skb, packet, &flow->to, ANY_LENGTH)) || !read_link(packet->route.ifindex, &out))
        return DROP_NO_ROUTE;
    expect_from(&packet->reply, &out);
    return take_source_address(out.ifindex, &flow->to.source) ? DROP_NONE : DROP_NO_SOURCE_ADDRESS;
}
