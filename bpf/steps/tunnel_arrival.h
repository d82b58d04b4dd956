// A request that has come through the tunnel: opening its flow, and following the flow to another entry node.
#pragma once

#include "../flow/path.h"
#include "../flow/state.h"
#include "../service/forwarding.h"
#include "../shortcut/verdict.h"
#include "../tunnel/header.h"
#include "../tunnel/state.h"
#include "probe.h"
#include "query.h"

#define ARRIVAL_FLAGS (FLOW_TUNNELLED | FLOW_DIRECT_RETURN | FLOW_MOVABLE)

// Returns the flags for a flow of the packet's client to that backend, or 0 if this node does not take it.
__noinline int accept_from_tunnel(struct packet *packet, const struct address *backend, __be16 port) {
    if (!packet || !backend)
        return 0;
    struct decision *decision = &packet->decision;
    __u8 flags = packet->tunnel.header.flags;
    build_query(packet, ARRIVAL_UPLINK);
    decision->backend = (struct backend){.address = *backend, .port = port};
    if (decide_for_tunnel(decision) != OUTCOME_TRANSLATE || !packet->tunnel.reaches_client)
        return 0;
    // The entry node keeps a probe's replies from the client whose address it borrowed.
    bool is_direct = decision->frontend.forwarding == FORWARDING_DIRECT &&
                     (flags & (TUNNEL_FLAG_DIRECT_RETURN | TUNNEL_FLAG_PROBE)) == TUNNEL_FLAG_DIRECT_RETURN;
    bool is_movable = (flags & (TUNNEL_FLAG_MOVABLE | TUNNEL_FLAG_PROBE)) == TUNNEL_FLAG_MOVABLE;
    return FLOW_TUNNELLED | (is_direct ? FLOW_DIRECT_RETURN : 0) | (is_movable ? FLOW_MOVABLE : 0);
}

// Returns CONTINUE with a prepared flow, DECLINE, REFUSE or a drop. The firewall decides as it would for a
// client that called the frontend on this node under the Local policy. What it stops is never declined, since
// the entry node would then send it masqueraded.
__noinline int prepare_for_tunnel(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    struct decision *decision = &packet->decision;
    if (packet->tunnel_kind != TUNNEL_KIND_REQUEST || !may_open_flow(packet)) {
        decision->reason = DROP_UNKNOWN_FLOW;
        return packet->tunnel_kind == TUNNEL_KIND_REQUEST ? REFUSE : drop(packet, DROP_UNKNOWN_FLOW);
    }
    __u32 epoch = current_epoch();
    __u32 generation = current_generation();
    __u32 flags = accept_from_tunnel(packet, &packet->tunnel.backend, packet->tunnel.header.backend_port);
    if (!flags && decision->reason != DROP_SOURCE_RANGE)
        return DECLINE;
    packet->service_id = decision->frontend.service_id;
    if (!flags)
        return drop(packet, DROP_SOURCE_RANGE);
    if (choose_way(decision, packet->device.flags & DEVICE_FLAG_FOREIGN_PROGRAMS) == WAY_NETFILTER)
        return decision->requirements & REQUIRES(UNTRANSLATED) ? drop(packet, DROP_FIREWALL) : DECLINE;
    prepare_service_flow(packet, epoch);
    // The entry node counts the connection and judges its handshake.
    packet->flow.flags = (packet->flow.flags & FLOW_COUNTED) | FLOW_SETTLED | flags;
    packet->flow.masquerade = packet->tunnel.peer.key.address;
    enum drop_reason reason = choose_inbound_path(skb, packet);
    if (reason)
        return drop(packet, reason);
    packet->flow.flags &= ~FLOW_MASQUERADES; // The CNI might, but the flow has no room for another source.
    count_event(EVENT_TUNNEL_ACCEPTED);
    if (packet->tunnel.header.flags & TUNNEL_FLAG_PROBE)
        packet->flow.flags = (packet->flow.flags & ~FLOW_COUNTED) | FLOW_PROBE;
    else
        consult_verdicts(skb, packet, generation);
    return CONTINUE;
}

// Makes packet->tunnel.peer the flow's entry node, or with no flags, this node. Returns CONTINUE or RACED.
__noinline int change_entry_node(struct packet *packet, __u32 flags) {
    struct flow_page *page = packet ? page_of(&packet->handle) : NULL;
    if (!page || !lock_flow(page, &packet->handle))
        return RACED;
    struct flow *flow = &page->records[index_in_page(&packet->handle)].flow;
    flow->flags = packet->flow.flags = (packet->flow.flags & ~ARRIVAL_FLAGS) | flags;
    flow->masquerade = packet->flow.masquerade = flags ? packet->tunnel.peer.key.address : (struct address){};
    unlock_flow(page, &packet->handle);
    return CONTINUE;
}

// Whether the request shows which way the client's packets take now. A reset may be veer's own, and a
// requeued packet has lost its outer headers.
static __always_inline bool shows_way(const struct packet *packet, const struct flow_record *record) {
    return has_l4_header(packet) && !(packet->tcp_flags & TCP_RST) && !packet->has_waited &&
           (may_open_flow(packet) ||
            within(packet->seq, record->directions[DIRECTION_REPLIES].ack, PLAUSIBLE_WINDOW));
}

static __always_inline bool has_chosen_backend(const struct packet *packet) {
    return same_address(&packet->flow.backend, &packet->tunnel.backend) &&
           packet->flow.backend_port == packet->tunnel.header.backend_port;
}

// For a packet that has found a flow that is not on PATH_TUNNEL, if either of them is tunnelled. Returns as
// follow_at_entry does, or a drop.
__noinline int follow_at_backend(struct packet *packet) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record)
        return CONTINUE;
    const struct flow *flow = &packet->flow;
    __u64 status = packet->handle.status;
    if (!packet->tunnel_kind) {
        bool comes_straight = packet->role == ROLE_FORWARD && packet->device.kind == DEVICE_UPLINK &&
                              !(flow->flags & FLOW_PROBE) && shows_way(packet, record);
        return comes_straight ? change_entry_node(packet, 0) : CONTINUE;
    }
    if (packet->tunnel_kind != TUNNEL_KIND_REQUEST || packet->role != ROLE_FORWARD)
        return NEXT;
    if ((packet->tunnel.header.flags & TUNNEL_FLAG_PROBE) && !(flow->flags & FLOW_PROBE) &&
        !is_closed(status))
        return drop_for_probe(DROP_PROBE_REQUEST);
    __u32 flags = flow->flags & ARRIVAL_FLAGS;
    if (!flags && flow->path == PATH_STACK && flow->service_id && !(flow->flags & FLOW_MASQUERADES))
        flags = accept_from_tunnel(packet, &flow->backend, flow->backend_port);
    if (!flags)
        return may_open_flow(packet) ? RESTART : NEXT;
    if (may_open_flow(packet) && !(status & STATE_ESTABLISHED) && !has_chosen_backend(packet))
        return RESTART;
    bool has_moved =
        !(flow->flags & FLOW_TUNNELLED) || !same_address(&flow->masquerade, &packet->tunnel.peer.key.address);
    return has_moved && shows_way(packet, record) ? change_entry_node(packet, flags) : CONTINUE;
}

// Whether the tunnel has anything to do with the packet or with the flow that it has found.
static __always_inline bool meets_tunnel(const struct packet *packet) {
    return UNLIKELY((packet->flow.flags & FLOW_TUNNELLED) | packet->tunnel_kind);
}

static __always_inline int follow_tunnelled_flow(struct packet *packet) {
    packet->tunnel.status_before = packet->handle.status;
    return packet->flow.path == PATH_TUNNEL ? follow_at_entry(packet) : follow_at_backend(packet);
}

// After update_flow, grants a request's wish for a notice. Making the flow a second older does that, because
// the next reply is then the first of its second.
static __always_inline void ask_for_notice(struct packet *packet) {
    __u64 status = packet->handle.status;
    struct flow_page *page = page_of(&packet->handle);
    if (page && (packet->tunnel.header.flags & TUNNEL_FLAG_WANTS_NOTICE) && (status & STATE_ESTABLISHED) &&
        (packet->flow.flags & FLOW_DIRECT_RETURN))
        change_status(page, &packet->handle, seen_at(status, packet->now - 1));
}
