// Flows that the kernel translates, so that netfilter and other tools' programs see them as under kube-proxy.
//
// Such a flow has FLOW_VIA_CONNTRACK, and all the tuples that it would have otherwise. Each request is held
// against conntrack's entry at the ingress hook, because conntrack may lose that at any time.
//
// A program can make an entry only for the first packet of a TCP connection: it cannot give one the state and
// the windows of an open connection. For that it asks the agent, and drops the requests meanwhile.
#pragma once

#include "../packet/rewrite.h"
#include "follow.h"
#include "masquerade.h"

// Those of the wanted demands that hold for packet->flow, which came in by that device.
__noinline int demands_on_flow(struct packet *packet, __u32 device, __u32 wanted) {
    if (!packet)
        return 0;
    struct decision *decision = &packet->decision;
    const struct flow *flow = &packet->flow;
    decision->question.client = flow->client;
    decision->question.destination = flow->frontend;
    decision->question.port = flow->frontend_port;
    decision->question.protocol = flow->protocol;
    decision->question.device = device;
    decision->backend.address = flow->backend;
    decision->backend.port = flow->backend_port;
    decision->masquerades = !!(flow->flags & FLOW_MASQUERADES);
    decision->demands = 0;
    return (int)find_demands(decision, wanted);
}

// Whether the reading has changed since the flow began, and has a region with such a demand.
static __always_inline bool may_have_new_demand(const struct flow *flow, __u32 wanted) {
    const struct reading *reading = current_reading();
    return reading && (wanted & (reading->forwarded_demands | reading->node_demands)) &&
           (__s32)(flow->created - reading->second) <= 0;
}

// Replaces those flags of packet->flow. False if another CPU got in between.
__noinline int change_flags(struct packet *packet, __u32 clear, __u32 set) {
    struct flow_page *page = packet ? page_of(&packet->handle) : NULL;
    if (!page || !lock_flow(page, &packet->handle))
        return false;
    packet->flow.flags = (packet->flow.flags & ~clear) | set;
    mark_ports(&packet->flow, true);
    page->records[row_of(&packet->handle)].flow.flags = packet->flow.flags;
    packet->handle.status &= ~(__u64)(STATE_OFFERED | STATE_SHORTCUT);
    unlock_flow(page, &packet->handle);
    return true;
}

// Sets packet->entry_from and packet->entry_to.
__noinline int describe_entry(struct packet *packet) {
    if (!packet)
        return 0;
    tuple_of(&packet->entry_from, &packet->flow, FLOW_HAS_ORIGINAL);
    COMPILER_BARRIER();
    tuple_of(&packet->entry_to, &packet->flow, outermost_tuple(&packet->flow));
    return 0;
}

// Whether conntrack will take this request to the flow's backend. Its entry is left in packet->entry.
__noinline int has_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    describe_entry(packet);
    const struct conntrack_entry *entry = &packet->entry;
    const struct flow_key *to = &packet->entry_to;
    packet->entry.status = 0;
    enum conntrack_answer answer = use_conntrack(skb, packet, &packet->entry_from, ENTRY_READ);
    if (!entry->status || !entry->has_hooks || answer == CONNTRACK_REPLY ||
        entry->backend_port != to->destination_port || !same_address(&entry->backend, &to->destination))
        return false;
    // An open connection that the agent handed over may keep the source that the CNI gave it. At a SYN,
    // conntrack would replace the entry of a connection that is over with one that has no NAT.
    return !may_open_flow(packet) || (answer != CONNTRACK_NOTHING && entry->source_port == to->source_port &&
                                      same_address(&entry->source, &to->source));
}

// Replaces whatever has the flow's tuples. A UDP flow that is answered keeps that status, and its mark.
__noinline int make_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    packet->entry.status = packet->entry.mark = 0;
    reverse_key(&packet->claimed_reply, &packet->entry_to, SIDE_INGRESS);
    use_conntrack(skb, packet, &packet->claimed_reply, ENTRY_REMOVE);
    use_conntrack(skb, packet, &packet->entry_from, ENTRY_REMOVE);
    if ((packet->flow.flags & (FLOW_VIA_CONNTRACK | FLOW_HAS_INNER)) == FLOW_HAS_INNER) {
        tuple_of(&packet->claimed, &packet->flow, FLOW_HAS_INNER);
        use_conntrack(skb, packet, &packet->claimed, ENTRY_REMOVE);
    }
    if (packet->flow.protocol != IPPROTO_UDP || !(packet->handle.status & STATE_ANSWERED))
        packet->entry.status = packet->entry.mark = 0;
    return insert_entry(skb, packet);
}

// For a locked flow.
static __always_inline void set_way(struct packet *packet, struct flow_page *page, bool via_conntrack) {
    struct flow *flow = &packet->flow;
    flow->flags = (flow->flags & ~FLOW_VIA_CONNTRACK) | (via_conntrack ? FLOW_VIA_CONNTRACK : 0);
    mark_ports(flow, true);
    page->records[row_of(&packet->handle)].flow.flags = flow->flags;
    packet->handle.status &= ~(__u64)(STATE_OFFERED | STATE_SHORTCUT);
}

// Sees to the entry under the flow's lock, so that no CPU removes one that another's packet is about to use.
// Returns whether it is there, or RACED.
__noinline int enter_conntrack(struct __sk_buff *skb, struct packet *packet) {
    struct flow_page *page = packet ? page_of(&packet->handle) : NULL;
    if (!page || !lock_flow(page, &packet->handle))
        return RACED;
    bool is_there = has_entry(skb, packet) || make_entry(skb, packet);
    if (is_there)
        set_way(packet, page, true);
    unlock_flow(page, &packet->handle);
    return is_there;
}

// An entry holds the masquerade address from the start, so it is chosen by the route and not at the egress
// hook. Returns the device whose address that is, 0 if the flow needs none now, or RACED.
__noinline int device_for_source(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || (packet->flow.flags & FLOW_HAS_MASQUERADE) || is_local_address(&packet->flow.backend))
        return 0;
    tuple_of(&packet->claimed, &packet->flow, FLOW_HAS_INNER);
    // A flow that tc has translated so far goes on being masqueraded if the CNI did so.
    packet->entry.status = 0;
    if (!(packet->flow.flags & FLOW_VIA_CONNTRACK))
        use_conntrack(skb, packet, &packet->claimed, ENTRY_READ);
    if (packet->entry.status & CONNTRACK_STATUS_SRC_NAT) {
        if (!change_flags(packet, 0, FLOW_MASQUERADES))
            return RACED;
        // That entry is about to go, so its tuple is free for this flow.
        packet->released = packet->claimed;
        packet->released.source = packet->entry.source;
        packet->released.source_port = packet->flow.masquerade_port = packet->entry.source_port;
        packet->has_released = true;
    }
    if (!(packet->flow.flags & FLOW_MASQUERADES))
        return 0;
    bool is_routed = has_route(find_route(skb, packet, &packet->claimed, ANY_LENGTH)) &&
                     recent_link(packet, packet->route.ifindex);
    return is_routed ? (int)packet->route.ifindex : LOOPBACK_IFINDEX;
}

// For the entry that packet->entry_from and packet->entry_to describe. Conntrack has `tracked` so far.
__noinline int ask_for_entry(struct packet *packet, const struct flow_key *tracked) {
    struct handover *handover =
        packet && tracked ? bpf_ringbuf_reserve(&handovers, sizeof(*handover), 0) : NULL;
    if (!handover)
        return 0;
    *handover = (struct handover){.flow.created = packet->flow.created};
    tuple_of(&handover->flow.original, &packet->flow, FLOW_HAS_ORIGINAL);
    handover->tracked = *tracked;
    handover->original = packet->entry_from;
    handover->translated = packet->entry_to;
    bpf_ringbuf_submit(handover, 0);
    return 0;
}

// A flow that began before its client had a hook has missed its handshake, which conntrack saw.
static __always_inline void catch_up_with_entry(struct packet *packet) {
    __u64 status = packet->handle.status;
    struct flow_page *page = page_of(&packet->handle);
    if (page && phase_of(status) == PHASE_SYN_SENT && (packet->entry.status & CONNTRACK_STATUS_ASSURED))
        change_status(page, &packet->handle,
                      with_phase(status | STATE_ANSWERED | STATE_ESTABLISHED, PHASE_ESTABLISHED));
}

#define NEEDS_ENTRY (-5)

// For a request that has no entry and can get none here. Returns CONTINUE if tc may translate it, or a drop.
__noinline int do_without_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    describe_entry(packet);
    if (!demands_on_flow(packet, region_device(&packet->device), DEMANDS(CONNTRACK))) {
        use_conntrack(skb, packet, &packet->entry_from, ENTRY_REMOVE);
        return change_flags(packet, FLOW_VIA_CONNTRACK, 0) ? CONTINUE : RACED;
    }
    // Only the answer shows that the firewall has let the connection in.
    if (may_open_flow(packet) || !(packet->handle.status & STATE_ANSWERED) ||
        !conntrack_translates(&packet->flow.client, packet->flow.protocol))
        return drop(packet, DROP_FIREWALL);
    tuple_of(&packet->claimed, &packet->flow, FLOW_HAS_INNER);
    ask_for_entry(packet, &packet->claimed);
    return drop(packet, DROP_HANDOVER);
}

// Returns CONTINUE if the request may go on as its flow says, NEEDS_ENTRY, a drop or RACED.
__noinline int check_way(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    const struct flow *flow = &packet->flow;
    bool translates = conntrack_translates(&flow->client, flow->protocol);
    if (flow->flags & FLOW_VIA_CONNTRACK) {
        // A new flow gets its entry without a look.
        if (translates && packet->bytes_before && has_entry(skb, packet)) {
            catch_up_with_entry(packet);
            return CONTINUE;
        }
    } else if (!demands_on_flow(packet, region_device(&packet->device), DEMANDS(CONNTRACK))) {
        return CONTINUE;
    }
    if (is_closed(packet->handle.status))
        return CONTINUE;
    return translates && may_open_flow(packet) ? NEEDS_ENTRY : do_without_entry(skb, packet);
}

__noinline int try_to_keep_way(struct __sk_buff *skb, struct packet *packet, __u32 attempt) {
    if (!packet || (attempt > 0 && find_flow(packet) != FOUND_FLOW))
        return RACED;
    int verdict = check_way(skb, packet);
    if (verdict != NEEDS_ENTRY)
        return verdict;
    int ifindex = device_for_source(skb, packet);
    enum drop_reason reason = ifindex > 0 ? change_source(skb, packet, ifindex) : DROP_NONE;
    if (ifindex == RACED || reason == DROP_UPDATE_RACE)
        return RACED;
    if (reason)
        return drop(packet, reason);
    int is_there = enter_conntrack(skb, packet);
    if (is_there == RACED)
        return RACED;
    return is_there ? CONTINUE : do_without_entry(skb, packet);
}

// The entry is confirmed before the firewall has judged the first request. If that was dropped, a packet from
// the backend must not make the connection count as established.
static __always_inline int check_reply(struct packet *packet) {
    const struct flow_record *record = record_of(&packet->handle);
    bool is_due = (packet->handle.status & STATE_ANSWERED) ||
                  (record && ONCE(record->directions[DIRECTION_REPLIES].seq));
    return is_due ? CONTINUE : drop(packet, DROP_FIREWALL);
}

// At the ingress hook, for a packet that has a flow. Returns CONTINUE or a drop. If the flow is to go through
// conntrack, packet->to is the packet's own tuple.
static __always_inline int keep_way(struct __sk_buff *skb, struct packet *packet) {
    const struct flow *flow = &packet->flow;
    if (!(flow->flags & FLOW_VIA_CONNTRACK) &&
        !(may_have_new_demand(flow, DEMANDS(CONNTRACK)) && flow->path == PATH_STACK && flow->service_id))
        return CONTINUE;
    int verdict = CONTINUE;
    if (packet->role == ROLE_FORWARD && has_l4_header(packet)) {
        verdict = RACED;
#pragma nounroll
        for (__u32 attempt = 0; attempt < 2 * FIND_ATTEMPTS && verdict == RACED; attempt++)
            verdict = try_to_keep_way(skb, packet, attempt);
        if (verdict == RACED)
            return drop(packet, DROP_UPDATE_RACE);
    } else if (packet->role == ROLE_SNAT_REVERSE && (flow->flags & FLOW_VIA_CONNTRACK)) {
        verdict = check_reply(packet);
    }
    if (flow->flags & FLOW_VIA_CONNTRACK)
        packet->to = packet->ip.key;
    return verdict;
}

// At the egress hook, for a request that conntrack has translated. A UDP flow whose route or address has
// changed gets another source there, and an entry for that. Returns why it cannot leave, or DROP_NONE.
static __always_inline enum drop_reason leave_via_conntrack(struct __sk_buff *skb, struct packet *packet) {
    struct flow_record *record = record_of(&packet->handle);
    if (record && !(packet->handle.status & STATE_ANSWERED))
        ONCE(record->directions[DIRECTION_REPLIES].seq) = 1;
    if (packet->flow.protocol != IPPROTO_UDP || packet->shape != SHAPE_WHOLE ||
        !needs_another_source(packet, packet->device.ifindex) || keeps_source(packet, packet->device.ifindex))
        return DROP_NONE;
    enum drop_reason reason = change_source(skb, packet, packet->device.ifindex);
    if (reason)
        return reason;
    enter_conntrack(skb, packet); // If that fails, the next request sees to it.
    return rewrite(skb, packet);
}
