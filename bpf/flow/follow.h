// Finding a packet's flow, and seeing that the flow still holds.
#pragma once

#include "../send/route.h"
#include "../service/backend.h"
#include "expiry.h"
#include "sideline.h"

static __always_inline void ask_about(struct packet *packet, enum arrival arrival) {
    const struct flow_key *key = &packet->ip.key;
    packet->decision.question = (struct question){
        .client = key->source,
        .destination = key->destination,
        .client_port = key->source_port,
        .port = key->destination_port,
        .protocol = key->protocol,
        .arrival = arrival,
        .device_flags = packet->device.flags,
    };
    if (packet->is_retry) {
        packet->decision.question.avoid = packet->silent_backend.address;
        packet->decision.question.avoid_port = packet->silent_backend.port;
    }
}

static __always_inline enum arrival arrival_of(const struct packet *packet) {
    if (packet->ip.key.side == SIDE_EGRESS)
        return ARRIVAL_NODE;
    return packet->device.kind == DEVICE_POD ? ARRIVAL_POD : ARRIVAL_UPLINK;
}

// Whether the flow's frontend still leads to its Service, and its backend is still a member.
__noinline int backend_remains(struct packet *packet) {
    if (!packet)
        return false;
    const struct flow_entry *flow = &packet->flow;
    if (!flow->service_id)
        return true;
    ask_about(packet, arrival_of(packet));
    return find_frontend(&packet->decision) && packet->decision.frontend.service_id == flow->service_id &&
           is_member(flow->service_id, &flow->to.destination, flow->to.destination_port);
}

// A SYN on a known tuple is a repeat, which keeps its backend, or a new connection, which gets a fresh
// choice.
static __always_inline bool syn_needs_new_flow(struct packet *packet) {
    const struct flow_entry *flow = &packet->flow;
    bool is_repeat = packet->seq == flow->first_seq;
    if (is_closed(flow->status))
        return true;
    if (is_repeat && went_unanswered(packet)) {
        packet->is_retry = true;
        packet->silent_backend =
            member_key(flow->service_id, &flow->to.destination, flow->to.destination_port);
        return true;
    }
    if (!(flow->status & STATE_ESTABLISHED))
        return !is_repeat || !backend_remains(packet);
    // If the old connection is in fact alive, the backend says so and the client resets it.
    return !is_repeat && ((flow->status & (STATE_BOTH_FINS | STATE_MAYBE_RESET)) || !backend_remains(packet));
}

static __always_inline bool is_outdated(struct packet *packet, struct flow_entry *live) {
    if (packet->flow.role != ROLE_HEAD || !may_open_flow(packet))
        return false;
    if (packet->ip.key.protocol != IPPROTO_UDP)
        return syn_needs_new_flow(packet);
    __u32 epoch = current_epoch();
    if (packet->flow.epoch == epoch)
        return false;
    if (!backend_remains(packet)) {
        count_event(EVENT_FLOW_MOVED);
        return true;
    }
    live->epoch = epoch;
    return false;
}

// Uplinks may stand in for each other; a pod's veth stands only for itself.
static __always_inline bool came_the_expected_way(const struct packet *packet) {
    const struct flow_entry *flow = &packet->flow;
    const struct device_link *device = &packet->device;
    return flow->from_ifindex == device->ifindex || packet->ip.key.side == SIDE_EGRESS ||
           (flow->flags & ENTRY_UNCHANGING) ||
           (!(flow->flags & ENTRY_FROM_POD) && device->kind != DEVICE_POD);
}

// For a packet that came another way than its flow does: has its address really moved to this device?
__noinline int address_has_moved(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || !source_is_behind_device(skb, packet))
        return false;
    // A pod on a bridge can forge a MAC address too, so a flow stays with its port while that exists.
    return !is_bridge_port(&packet->device) || !(packet->flow.flags & ENTRY_FROM_POD) ||
           !device_exists(packet->flow.from_ifindex);
}

// The client of a flow that was cut may have missed its reset.
static __always_inline bool needs_another_reset(const struct packet *packet) {
    return (packet->flow.status & STATE_CUT) && !(packet->tcp_flags & TCP_RST) && has_l4_header(packet);
}

// A backend on a bridge is found by its first answer, since the route names only the bridge.
__noinline int learn_backend_pod(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return 0;
    partner_key(&packet->spare_key, &packet->flow);
    struct flow_entry *head = flow_get_own(&packet->spare_key, packet->flow.id);
    if (head && !(head->flags & ENTRY_TO_POD))
        aim_at_sender(skb, packet, head);
    return 0;
}

__noinline int note_milestone(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return 0;
    const struct flow_entry *flow = &packet->flow;
    if (flow->role == ROLE_HEAD) {
        ask_about(packet, arrival_of(packet));
        return flow->flags & ENTRY_SECOND_CHOICE ? strike_suspect(packet) : 0;
    }
    if (flow->flags & ENTRY_SIDELINES)
        acquit_backend(packet);
    if (flow->path == PATH_BYPASS && packet->device.kind == DEVICE_POD)
        learn_backend_pod(skb, packet);
    return 0;
}

// Returns CONTINUE with the flow in packet->flow, NEXT when there is none, or DROP.
__noinline int follow_flow(struct __sk_buff *skb, struct packet *packet) {
    struct flow_entry *live = packet ? flow_read(&packet->ip.key, &packet->flow) : NULL;
    if (!live)
        return NEXT;
    const struct flow_entry *flow = &packet->flow;

    bool replace = false;
    if (!came_the_expected_way(packet)) {
        if (!address_has_moved(skb, packet))
            return drop(packet, DROP_FORGED_SOURCE);
        replace = flow->role == ROLE_HEAD && may_open_flow(packet);
        expect_from(live, &packet->device);
    }
    if (replace || is_outdated(packet, live)) {
        if (!remove_flow(&packet->ip.key, flow->id) && has_moved(live))
            remove_flow(&packet->ip.key, flow->id);
        return NEXT;
    }

    // A pod that came back under the same address has another veth.
    if (flow->last_seen != packet->now && (flow->flags & ENTRY_TO_POD) && !device_exists(flow->to_ifindex))
        live->flags = packet->flow.flags &= ~ENTRY_TO_POD;
    if (track(packet, live))
        note_milestone(skb, packet);
    return CONTINUE;
}
