// Flows of pods and outside clients that the kernel translates, so that netfilter and other tools' programs
// see them as under kube-proxy.
//
// Such a flow has FLOW_VIA_CONNTRACK, and the same tuples as if tc translated it. The ingress hook checks
// each request against conntrack's entry, because conntrack may lose the entry at any time.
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

// Returns those of the `wanted` requirements that apply to packet->flow, which came in by `device`.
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

// Whether the firewall analysis may be newer than the flow, and has a region with a wanted requirement.
static __always_inline bool may_have_new_requirement(const struct flow *flow, __u32 wanted) {
    const struct analysis *analysis = current_analysis();
    return analysis && (wanted & (analysis->forwarded_requirements | analysis->node_requirements)) &&
           (__s32)(flow->created - analysis->second) <= 0;
}

// If a flow began before its client had a hook, only conntrack saw the handshake. The flow then takes its
// state from the entry.
static __always_inline void sync_with_entry(struct packet *packet) {
    __u64 status = packet->handle.status;
    struct flow_page *page = page_of(&packet->handle);
    if (page && phase_of(status) == PHASE_SYN_SENT && (packet->entry.status & CONNTRACK_STATUS_ASSURED))
        change_status(page, &packet->handle,
                      with_phase(status | STATE_ANSWERED | STATE_ESTABLISHED, PHASE_ESTABLISHED));
}

#define NEEDS_ENTRY (-5)

// Handles a request that has no conntrack entry and cannot get one. Returns CONTINUE if tc may translate it,
// a drop, or RACED.
__noinline int fall_back_to_tc(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    if (requirements_on_flow(packet, region_device(&packet->device), REQUIRES(CONNTRACK)))
        return drop(packet, DROP_FIREWALL);
    describe_entry(packet);
    use_conntrack(skb, packet, &packet->entry_from, ENTRY_REMOVE);
    return change_flags(packet, FLOW_VIA_CONNTRACK | FLOW_MOVING | FLOW_AWAITS_FIREWALL, 0) ? CONTINUE
                                                                                            : RACED;
}

// Returns CONTINUE if the request may go on by its flow's present way, NEEDS_ENTRY, a drop, or RACED.
__noinline int check_way(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    const struct flow *flow = &packet->flow;
    bool translates = conntrack_translates(&flow->client, flow->protocol);
    // A new flow, which has carried no bytes yet, skips this lookup and gets its entry below.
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
    // An open connection gets an entry only once it is answered, because only a reply proves that the
    // firewall let it in.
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
    // A rule now needs conntrack. If this is a hairpin flow whose backend has not seen a source yet, it can
    // still get the node's address instead of the frontend's.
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

// An entry made by veer is confirmed before the firewall has filtered the first request. If the firewall
// dropped that request, a packet from the backend must not make the connection count as established. So
// replies are dropped until a request has reached the egress hook.
static __always_inline int check_reply(struct packet *packet) {
    const struct flow_record *record = record_of(&packet->handle);
    bool is_due = (packet->handle.status & STATE_ANSWERED) ||
                  (record && ONCE(record->directions[DIRECTION_REPLIES].seq));
    return is_due && !(packet->flow.flags & FLOW_AWAITS_FIREWALL) ? CONTINUE : drop(packet, DROP_FIREWALL);
}

// At the ingress hook, makes a packet's flow take the way that the firewall now requires. Returns CONTINUE or
// a drop. If conntrack is to translate the packet, packet->to is set to the packet's own tuple.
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
        // Drop replies during a handover: between the old entry and the new one, the node would treat a reply
        // as addressed to itself and reset the connection. The reply also repeats the request to the agent,
        // because a client that only acknowledges has nothing more to send.
        verdict = request_handover(packet);
    } else if (packet->role == ROLE_SNAT_REVERSE && (flow->flags & FLOW_VIA_CONNTRACK)) {
        verdict = check_reply(packet);
    }
    if (flow->flags & FLOW_VIA_CONNTRACK)
        packet->to = packet->ip.key;
    return verdict;
}

// At the egress hook, whether conntrack has given a UDP request a source that does not suit this device.
static __always_inline bool has_stale_source(struct packet *packet) {
    return packet->flow.protocol == IPPROTO_UDP && has_l4_header(packet) &&
           needs_another_source(packet, packet->device.ifindex) &&
           !keeps_source(packet, packet->device.ifindex);
}

// Gives such a request its flow's new source. A first fragment keeps the old one, as the later fragments do.
// Returns a drop reason, or DROP_NONE.
static __always_inline enum drop_reason apply_new_source(struct __sk_buff *skb, struct packet *packet) {
    return packet->ip.is_fragment ? DROP_NONE : rewrite(skb, packet);
}

// At the egress hook, handles a request that conntrack has translated, and notes that it passed the firewall.
// A UDP flow whose route or address has changed gets a new source and a matching entry. Returns a drop
// reason, or DROP_NONE.
static __always_inline enum drop_reason finish_translated_request(struct __sk_buff *skb,
                                                                  struct packet *packet) {
    struct flow_record *record = record_of(&packet->handle);
    if (record && !(packet->handle.status & STATE_ANSWERED))
        ONCE(record->directions[DIRECTION_REPLIES].seq) = 1;
    if (packet->flow.flags & FLOW_AWAITS_FIREWALL)
        change_flags(packet, FLOW_AWAITS_FIREWALL, 0); // If this fails, the next request tries again.
    if (!has_stale_source(packet))
        return DROP_NONE;
    enum drop_reason reason = change_source(skb, packet, packet->device.ifindex);
    if (reason)
        return reason;
    enter_conntrack(skb, packet); // If this fails, the next request tries again.
    return apply_new_source(skb, packet);
}

// At the egress hook, handles a reply that still has the backend's address. Conntrack found it invalid or was
// told not to track it. The client would answer it with a reset, so it is dropped. If NAT has been turned off
// altogether, tc translates it instead. Returns a drop reason, or DROP_NONE.
__noinline int handle_untranslated_reply(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP_FIREWALL;
    describe_entry(packet);
    packet->entry.has_hooks = false;
    use_conntrack(skb, packet, &packet->entry_from, ENTRY_READ);
    return packet->entry.has_hooks ? DROP_FIREWALL : rewrite(skb, packet);
}
