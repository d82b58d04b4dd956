// Handling a packet that may have a flow: finding the flow, checking that it is still valid, and updating it.
#pragma once

#include "../conntrack/entries.h"
#include "../flow/import.h"
#include "../flow/open.h"
#include "../flow/sideline.h"
#include "../flow/state.h"
#include "../lib/node.h"
#include "../packet/parse.h"
#include "../packet/rewrite.h"
#include "../report/counters.h"
#include "../send/next_hop.h"
#include "../send/route.h"
#include "../service/firewall.h"
#include "../service/frontend.h"
#include "../service/member.h"
#include "../shortcut/tracking.h"
#include "../shortcut/untracked.h"
#include "../table/end.h"
#include "../table/find.h"
#include "../table/layout_1.h"
#include "../table/pages.h"
#include "probe.h"
#include "query.h"
#include "tunnel_arrival.h"

// Whether the flow's frontend still leads to its Service, and its backend is still a member. It no longer
// does for a client that veer.io/source-ranges bars. After a yield, the maps are too old to tell.
__noinline int backend_remains(struct packet *packet) {
    if (!packet)
        return false;
    const struct flow *flow = &packet->flow;
    if (!flow->service_id)
        return true;
    if (configured(CONFIG_YIELDED))
        return false;
    build_query(packet, arrival_of(packet));
    // Conntrack may have translated the packet already.
    packet->decision.query.destination = flow->frontend;
    packet->decision.query.port = flow->frontend_port;
    return find_frontend(&packet->decision) && packet->decision.frontend.service_id == flow->service_id &&
           !has_become_barred(&packet->decision) &&
           is_member(flow->service_id, &flow->backend, flow->backend_port);
}

// A SYN for an existing flow is either a retransmission, which keeps its backend, or a new connection, which
// gets a fresh choice.
static __always_inline bool syn_needs_new_flow(struct packet *packet, const struct flow_direction *requests) {
    const struct flow *flow = &packet->flow;
    __u64 status = packet->handle.status;
    bool is_repeat = packet->seq == requests->seq && !(status & STATE_CLIENT_FIN);
    if (is_closed(status))
        return true;
    if (is_repeat && went_unanswered(packet)) {
        packet->is_retry = true;
        packet->silent_backend = member_key(flow->service_id, &flow->backend, flow->backend_port);
        return true;
    }
    if (!(status & STATE_ESTABLISHED))
        return !is_repeat || !backend_remains(packet);
    // An established flow keeps its backend. If the old connection is in fact still alive, the backend
    // answers with an ACK, and the client resets it.
    return !is_repeat && ((status & (STATE_BOTH_FINS | STATE_MAYBE_RESET)) || !backend_remains(packet));
}

// A probe borrows a client's address, and cannot know which ports are in use there.
static __always_inline bool is_probe_on_real_flow(struct __sk_buff *skb, struct packet *packet) {
    if (!UNLIKELY(probe_is_running(packet)) || (packet->flow.flags & FLOW_PROBE) ||
        is_closed(packet->handle.status))
        return false;
    build_query(packet, arrival_of(packet));
    return is_probe_request(skb, packet);
}

static __always_inline bool is_outdated(struct packet *packet, struct flow_direction *requests) {
    if (packet->ip.key.protocol != IPPROTO_UDP)
        return syn_needs_new_flow(packet, requests);
    const struct flow *flow = &packet->flow;
    // A flow to the node itself has its backend's address as its source, which is useless once that has left.
    if (flow->path == PATH_NODE && (flow->flags & FLOW_TO_NODE) && (flow->flags & FLOW_VIA_CONNTRACK) &&
        !is_local_address(&flow->backend))
        return true;
    // A probe sends one datagram on each flow, so this one is a later probe's or a real client's.
    if (flow->flags & FLOW_PROBE)
        return true;
    __u32 epoch = current_epoch();
    if (requests->seq == epoch)
        return false;
    if (!backend_remains(packet)) {
        count_event(EVENT_FLOW_MOVED);
        return true;
    }
    requests->seq = epoch;
    return false;
}

// A flow's packets may move from one uplink to another, but a pod's must come by that pod's veth. Replies
// that are not masqueraded are left to the kernel's own source checks.
static __always_inline bool came_by_expected_device(const struct packet *packet, __u32 expected) {
    const struct device_link *device = &packet->device;
    return (expected & ~EXPECTED_POD) == device->ifindex || packet->ip.key.side == SIDE_EGRESS ||
           (packet->role == ROLE_SNAT_REVERSE && !(packet->flow.flags & FLOW_MASQUERADES)) ||
           (!(expected & EXPECTED_POD) && device->kind != DEVICE_POD);
}

// For a packet that came by an unexpected device: whether its source address has really moved to that device.
__noinline int address_has_moved(struct __sk_buff *skb, struct packet *packet, __u32 expected) {
    if (!packet || !source_is_behind_device(skb, packet))
        return false;
    // A pod on a bridge can forge a MAC address too, so a flow stays with its bridge port for as long as the
    // port exists.
    return !is_bridge_port(&packet->device) || !(expected & EXPECTED_POD) ||
           !device_exists(expected & ~EXPECTED_POD);
}

// Whether a forwarded packet only looks like a request of one of the node's own flows. The CNI masquerades
// the first packet of a pod that has no hook, possibly to exactly that flow's tuple.
__noinline int is_forwarded_lookalike(struct __sk_buff *skb, const struct packet *packet) {
    if (!packet || !skb->ingress_ifindex)
        return false;
    const struct flow *flow = &packet->flow;
    __u32 of_pods = FLOW_UNHOOKED | (may_open_flow(packet) ? 0 : FLOW_MAYBE_UNHOOKED);
    return flow->service_id && !(flow->flags & of_pods) &&
           has_tuple(flow, FLOW_HAS_ORIGINAL, &packet->ip.key, true);
}

static __always_inline bool collides_with_node_flow(struct __sk_buff *skb, const struct packet *packet) {
    return packet->flow.path == PATH_NODE && is_forwarded_lookalike(skb, packet);
}

static __always_inline void note_milestone(struct __sk_buff *skb, struct packet *packet,
                                           struct flow_record *record) {
    const struct flow *flow = &packet->flow;
    if (packet->role == ROLE_FORWARD && (flow->flags & FLOW_SECOND_CHOICE)) {
        build_query(packet, arrival_of(packet));
        count_failure(packet);
    }
    if (packet->role == ROLE_FORWARD)
        return;
    if (flow->flags & FLOW_SIDELINES)
        reset_failures(packet);
    // The route to a backend on a bridge names only the bridge, so the backend's port is learnt from its
    // first reply.
    struct next_hop *hop = &record->directions[DIRECTION_REQUESTS].hop;
    if (flow->path == PATH_BYPASS && packet->device.kind == DEVICE_POD && !hop->into_pod)
        cache_hop_to_sender(skb, packet, hop);
}

static __always_inline enum lookup_result find_packets_flow(struct packet *packet) {
    enum lookup_result result = find_flow_quickly(packet);
    if (result == FOUND_NOTHING && layout_1_table(0)) {
        bool is_imported = import_flow(packet, &packet->ip.key);
        // Search even if nothing was imported: another CPU may just have imported the flow.
        result = find_flow(packet);
        if (result == FOUND_NOTHING && !is_imported)
            return FOUND_LOCKED;
    }
    return result;
}

// Removes the conntrack entry of a flow that is being replaced. Otherwise conntrack would go on sending its
// packets to the old backend, even if the Service is gone. Returns NEXT, with the packet as its sender made
// it, or a drop.
__noinline int remove_stale_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    if (has_tuple(&packet->flow, FLOW_HAS_ORIGINAL, &packet->ip.key, true)) {
        use_conntrack(skb, packet, &packet->ip.key, ENTRY_REMOVE);
        return NEXT;
    }
    // The packet is from the node. Either conntrack has translated it already, which must be undone, or it
    // was addressed to the backend itself.
    reverse_key(&packet->other_side, &packet->ip.key, SIDE_INGRESS);
    packet->entry.status = 0;
    use_conntrack(skb, packet, &packet->other_side, ENTRY_READ);
    if (packet->entry.status && !(packet->entry.status & CONNTRACK_STATUS_DST_NAT))
        return NEXT;
    use_conntrack(skb, packet, &packet->other_side, ENTRY_REMOVE);
    tuple_of(&packet->to, &packet->flow, FLOW_HAS_ORIGINAL);
    packet->to.source = packet->entry.client;
    packet->to.source_port = packet->entry.client_port;
    bool is_restored = packet->entry.status && !packet->ip.is_fragment && !rewrite(skb, packet) &&
                       parse(skb, packet, SIDE_EGRESS);
    return is_restored ? NEXT : drop(packet, DROP_UPDATE_RACE);
}

static __always_inline int restart_flow(struct __sk_buff *skb, struct packet *packet) {
    if (!supersede_flow(packet))
        return RACED;
    bool has_entry = (packet->flow.flags & FLOW_VIA_CONNTRACK) || packet->flow.path == PATH_TUNNEL;
    return has_entry ? remove_stale_entry(skb, packet) : NEXT;
}

#define NEEDS_TRACKING (-8)

// Returns CONTINUE with the flow in packet->flow, NEXT if there is no flow, a drop, NEEDS_TRACKING or RACED.
__noinline int try_to_follow(struct __sk_buff *skb, struct packet *packet) {
    enum lookup_result result = packet ? find_packets_flow(packet) : FOUND_NOTHING;
    struct flow_record *record = result == FOUND_FLOW ? record_of(&packet->handle) : NULL;
    if (!record)
        return result == FOUND_LOCKED ? RACED : NEXT;
    if (collides_with_node_flow(skb, packet))
        return NEXT;
    struct flow_direction *own = direction_in(record, is_request(packet));
    __u32 expected = ONCE(own->expected);
    bool has_moved = !came_by_expected_device(packet, expected);
    if (has_moved && !address_has_moved(skb, packet, expected))
        return drop(packet, DROP_FORGED_SOURCE);
    bool may_restart = packet->role == ROLE_FORWARD && may_open_flow(packet);
    if (may_restart && is_probe_on_real_flow(skb, packet))
        return drop_for_probe(DROP_PROBE_REQUEST);
    int verdict = meets_tunnel(packet) ? follow_tunnelled_flow(packet) : CONTINUE;
    if (verdict != CONTINUE && verdict != RESTART)
        return verdict;
    if (may_restart && (verdict == RESTART || has_moved || is_outdated(packet, own)))
        return restart_flow(skb, packet);
    if (has_moved)
        ONCE(own->expected) = expected_device(&packet->device);
    if (is_untracked(packet->handle.status) && packet->ip.key.side == SIDE_INGRESS &&
        !may_stay_untracked(skb, packet, record))
        return NEEDS_TRACKING;

    enum progress progress = update_flow(packet, record);
    if (progress == PROGRESS_MILESTONE)
        note_milestone(skb, packet, record);
    return progress == PROGRESS_RACED ? RACED : CONTINUE;
}

// Retries try_to_follow after a race. Each lost race means that another CPU made progress, so a few attempts
// are enough. Only the ingress hook can requeue a packet while its flow gets a conntrack entry, so on egress
// this may return NEEDS_TRACKING.
static __always_inline int follow_flow(struct __sk_buff *skb, struct packet *packet, enum side side) {
#pragma nounroll
    for (int attempt = 0; attempt < 2 * FIND_ATTEMPTS; attempt++) {
        int verdict = try_to_follow(skb, packet);
        if (side == SIDE_INGRESS && UNLIKELY(verdict == NEEDS_TRACKING))
            verdict = track_for_packet(skb, packet);
        if (verdict == NEXT)
            packet->service_id = 0;
        if (verdict != RACED)
            return verdict;
    }
    return drop(packet, DROP_UPDATE_RACE);
}
