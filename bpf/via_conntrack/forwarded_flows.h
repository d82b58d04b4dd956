// Flows that the kernel translates, so that netfilter and other tools' programs see them as under kube-proxy.
//
// Such a flow has FLOW_VIA_CONNTRACK, and all the tuples that it would have otherwise. Each request is held
// against conntrack's entry at the ingress hook, because conntrack may lose that at any time.
#pragma once

#include "../conntrack/entries.h"
#include "../flow/masquerade.h"
#include "../packet/rewrite.h"
#include "../report/counters.h"
#include "../service/firewall.h"
#include "../table/find.h"
#include "../table/pages.h"
#include "entry.h"
#include "handover.h"

// Those of the wanted demands that hold for packet->flow, which came in by that device.
__noinline int requirements_on_flow(struct packet *packet, __u32 device, __u32 wanted) {
    if (!packet)
        return 0;
    struct decision *decision = &packet->decision;
    const struct flow *flow = &packet->flow;
    decision->query.client = flow->client;
    decision->query.destination = flow->frontend;
    decision->query.port = flow->frontend_port;
    decision->query.protocol = flow->protocol;
    decision->query.device = device;
    decision->query.by_root = !!(flow->flags & FLOW_BY_ROOT);
    decision->backend.address = flow->backend;
    decision->backend.port = flow->backend_port;
    decision->masquerades = !!(flow->flags & FLOW_MASQUERADES);
    decision->requirements = 0;
    return (int)find_requirements(decision, wanted);
}

// Whether the reading has changed since the flow began, and has a region with such a demand.
static __always_inline bool may_have_new_requirement(const struct flow *flow, __u32 wanted) {
    const struct analysis *analysis = current_analysis();
    return analysis && (wanted & (analysis->forwarded_requirements | analysis->node_requirements)) &&
           (__s32)(flow->created - analysis->second) <= 0;
}

// A flow that began before its client had a hook has missed its handshake, which conntrack saw.
static __always_inline void sync_with_entry(struct packet *packet) {
    __u64 status = packet->handle.status;
    struct flow_page *page = page_of(&packet->handle);
    if (page && phase_of(status) == PHASE_SYN_SENT && (packet->entry.status & CONNTRACK_STATUS_ASSURED))
        change_status(page, &packet->handle,
                      with_phase(status | STATE_ANSWERED | STATE_ESTABLISHED, PHASE_ESTABLISHED));
}

#define NEEDS_ENTRY (-5)

// For a request that has no entry and can get none. Returns CONTINUE if tc may translate it, a drop or RACED.
__noinline int fall_back_to_tc(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    if (requirements_on_flow(packet, region_device(&packet->device), REQUIRES(CONNTRACK)))
        return drop(packet, DROP_FIREWALL);
    describe_entry(packet);
    use_conntrack(skb, packet, &packet->entry_from, ENTRY_REMOVE);
    return change_flags(packet, FLOW_VIA_CONNTRACK | FLOW_MOVING | FLOW_UNJUDGED, 0) ? CONTINUE : RACED;
}

// Returns CONTINUE if the request may go on as its flow says, NEEDS_ENTRY, a drop or RACED.
__noinline int check_way(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    const struct flow *flow = &packet->flow;
    bool translates = conntrack_translates(&flow->client, flow->protocol);
    // A new flow gets its entry without a look.
    if ((flow->flags & FLOW_VIA_CONNTRACK) && translates && packet->bytes_before && has_entry(skb, packet)) {
        sync_with_entry(packet);
        return !(flow->flags & FLOW_MOVING) || change_flags(packet, FLOW_MOVING, 0) ? CONTINUE : RACED;
    }
    if (is_closed(packet->handle.status))
        return CONTINUE;
    if (translates && (flow->flags & FLOW_VIA_CONNTRACK) && may_open_flow(packet))
        return NEEDS_ENTRY;
    bool is_needed = (flow->flags & FLOW_MOVING) ||
                     requirements_on_flow(packet, region_device(&packet->device), REQUIRES(CONNTRACK));
    if (!is_needed && !(flow->flags & FLOW_VIA_CONNTRACK))
        return CONTINUE;
    // Only the answer shows that the firewall has let the connection in.
    return is_needed && translates && (may_open_flow(packet) || (packet->handle.status & STATE_ANSWERED))
               ? NEEDS_ENTRY
               : fall_back_to_tc(skb, packet);
}

__noinline int try_enforce_way(struct __sk_buff *skb, struct packet *packet, __u32 attempt) {
    if (!packet || (attempt > 0 && find_flow(packet) != FOUND_FLOW))
        return RACED;
    int verdict = check_way(skb, packet);
    if (verdict != NEEDS_ENTRY)
        return verdict;
    if (!adopt_source(skb, packet))
        return RACED;
    // A rule has come before a hairpin has shown its source, so that can still be the node's.
    if (!(packet->flow.flags & (FLOW_VIA_CONNTRACK | FLOW_HAS_MASQUERADE)))
        packet->flow.masquerade = (struct address){};
    enum drop_reason reason =
        lacks_source(&packet->flow) ? change_source(skb, packet, device_to_backend(skb, packet)) : DROP_NONE;
    if (reason)
        return reason == DROP_UPDATE_RACE ? RACED : drop(packet, reason);
    if (!may_open_flow(packet)) {
        verdict = start_handover(skb, packet);
        return verdict == CONTINUE ? request_handover(packet) : verdict;
    }
    int is_entered = enter_conntrack(skb, packet);
    if (is_entered == RACED)
        return RACED;
    return is_entered ? CONTINUE : fall_back_to_tc(skb, packet);
}

// The entry is confirmed before the firewall has judged the first request. If that was dropped, a packet from
// the backend must not make the connection count as established.
static __always_inline int check_reply(struct packet *packet) {
    const struct flow_record *record = record_of(&packet->handle);
    bool is_due = (packet->handle.status & STATE_ANSWERED) ||
                  (record && ONCE(record->directions[DIRECTION_REPLIES].seq));
    return is_due && !(packet->flow.flags & FLOW_UNJUDGED) ? CONTINUE : drop(packet, DROP_FIREWALL);
}

// At the ingress hook, for a packet that has a flow. Returns CONTINUE or a drop. If the flow is to go through
// conntrack, packet->to is the packet's own tuple.
static __always_inline int enforce_way(struct __sk_buff *skb, struct packet *packet) {
    const struct flow *flow = &packet->flow;
    if (!(flow->flags & (FLOW_VIA_CONNTRACK | FLOW_MOVING)) &&
        !(may_have_new_requirement(flow, REQUIRES(CONNTRACK)) && flow->path == PATH_STACK &&
          flow->service_id))
        return CONTINUE;
    int verdict = CONTINUE;
    if (packet->role == ROLE_FORWARD && has_l4_header(packet)) {
        verdict = RACED;
#pragma nounroll
        for (__u32 attempt = 0; attempt < 2 * FIND_ATTEMPTS && verdict == RACED; attempt++)
            verdict = try_enforce_way(skb, packet, attempt);
        if (verdict == RACED)
            return drop(packet, DROP_UPDATE_RACE);
    } else if (packet->role == ROLE_SNAT_REVERSE && (flow->flags & FLOW_MOVING)) {
        // Between the old entry and the new one, the node would take it for its own and reset the connection.
        // It asks again, since a client that only acknowledges has nothing more to send.
        verdict = request_handover(packet);
    } else if (packet->role == ROLE_SNAT_REVERSE && (flow->flags & FLOW_VIA_CONNTRACK)) {
        verdict = check_reply(packet);
    }
    if (flow->flags & FLOW_VIA_CONNTRACK)
        packet->to = packet->ip.key;
    return verdict;
}

// At the egress hook, for a request that conntrack has translated. A UDP flow whose route or address has
// changed gets another source there, and an entry for that. Returns why it cannot leave, or DROP_NONE.
static __always_inline enum drop_reason finish_translated_request(struct __sk_buff *skb,
                                                                  struct packet *packet) {
    struct flow_record *record = record_of(&packet->handle);
    if (record && !(packet->handle.status & STATE_ANSWERED))
        ONCE(record->directions[DIRECTION_REPLIES].seq) = 1;
    if (packet->flow.flags & FLOW_UNJUDGED)
        change_flags(packet, FLOW_UNJUDGED, 0); // If that fails, the next request sees to it.
    if (packet->flow.protocol != IPPROTO_UDP || packet->shape != SHAPE_WHOLE ||
        !needs_another_source(packet, packet->device.ifindex) || keeps_source(packet, packet->device.ifindex))
        return DROP_NONE;
    enum drop_reason reason = change_source(skb, packet, packet->device.ifindex);
    if (reason)
        return reason;
    enter_conntrack(skb, packet); // If that fails, the next request sees to it.
    return rewrite(skb, packet);
}

// At the egress hook, for a reply that still has its backend's address. Conntrack has found it invalid, or
// was told not to track it, and the client would answer it with a reset. But if NAT has been turned off, tc
// takes over. Returns why it cannot leave, or DROP_NONE.
__noinline int handle_untranslated_reply(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP_FIREWALL;
    describe_entry(packet);
    packet->entry.has_hooks = false;
    use_conntrack(skb, packet, &packet->entry_from, ENTRY_READ);
    return packet->entry.has_hooks ? DROP_FIREWALL : rewrite(skb, packet);
}
