// Deciding whether a new flow goes through the tunnel: at the entry node, and at the backend's node.
#pragma once

#include "../lib/peers.h"
#include "firewall.h"
#include "frontend.h"
#include "member.h"

// Rules with these requirements look at a flow even if none of them can stop it.
#define WATCHING_REQUIRES                                                                                    \
    (REQUIRES(UNTRANSLATED) | REQUIRES(CONNTRACK) | REQUIRES(EVERY_PACKET) | REQUIRES(EVERY_CONNECTION))

// Whether this node's rules have to see the requests of the flows that enter the tunnel here. Even with no
// rule, a flow needs its conntrack entry, so that a later firewall takes it for established. Programs without
// conntrack cannot make one, and tunnel only while no rule looks.
static __always_inline bool rules_watch_tunnel(void) {
    const struct analysis *analysis = current_analysis();
    return !configured(CONFIG_FAST_FORWARD) &&
           (HAS_CONNTRACK || !analysis || (analysis->flags & ANALYSIS_FILTERS) ||
            (analysis->forwarded_requirements & WATCHING_REQUIRES));
}

// The flags of the member that decision->backend names, or 0. The address is compared afterwards, because the
// kernel may have reused the element.
__noinline int flags_of_member(const struct decision *decision) {
    if (!decision)
        return 0;
    const struct backend *backend = &decision->backend;
    const struct member *member =
        live_member(decision->frontend.service_id, &backend->address, backend->port);
    if (!member)
        return 0;
    __u32 flags = ONCE(member->flags);
    memory_barrier();
    return same_address(&member->key.address, &backend->address) ? (int)flags : 0;
}

// Sets decision->node and `peer` for a backend on another node, and returns an enum fallback.
__noinline int reach_backends_node(struct decision *decision, struct peer *peer) {
    if (!decision || !peer)
        return FALLBACK_UNKNOWN_NODE;
    const struct flow_query *query = &decision->query;
    decision->node = (__u32)flags_of_member(decision) >> MEMBER_NODE_SHIFT;
    if (!read_peer_of_node(decision->node, !is_v4(&query->client), peer))
        return FALLBACK_UNKNOWN_NODE;
    if (query->passage == PASSAGE_DECLINED)
        return FALLBACK_DECLINED;
    // A connection cannot be masqueraded in mid-stream, so even a silent node is worth a try.
    if (query->passage != PASSAGE_RESUMED && now_seconds() >= peer->usable_until)
        return FALLBACK_SILENT_NODE;
    decision->requirements = 0;
    bool lacks_entry = !HAS_CONNTRACK || find_requirements(decision, REQUIRES(NO_ENTRY));
    return lacks_entry && rules_watch_tunnel() ? FALLBACK_FIREWALL : FALLBACK_NONE;
}

// Applies the frontend's forwarding to a decision that has its backend. Call it before choose_way. If the
// flow is to be tunnelled, `peer` is the backend's node.
__noinline int apply_forwarding(struct decision *decision, struct peer *peer) {
    if (!decision)
        return 0;
    const struct flow_query *query = &decision->query;
    // The backend's node would take another node's address, or a pod's, for a forged source.
    if (decision->source_class != SOURCE_OUTSIDE || query->arrival != ARRIVAL_UPLINK ||
        (query->device_flags & DEVICE_FLAG_UNHOOKED) || is_peer(&query->client) ||
        same_address(&query->client, &decision->backend.address)) {
        decision->fallback = FALLBACK_INSIDE_CLIENT;
        return 0;
    }
    decision->masquerades = false;
    if (decision->backend.flags & BACKEND_ON_NODE)
        return 0;
    decision->fallback = reach_backends_node(decision, peer);
    if (decision->fallback)
        decision->masquerades = true;
    else
        decision->forwarding = decision->frontend.forwarding;
    return 0;
}

static __always_inline void choose_forwarding(struct decision *decision, struct peer *peer) {
    decision->forwarding = FORWARDING_MASQUERADE;
    decision->fallback = FALLBACK_NONE;
    if (UNLIKELY(decision->frontend.forwarding) && decision->outcome == OUTCOME_TRANSLATE)
        apply_forwarding(decision, peer);
}

// Like `decide`, for a flow whose entry node has chosen decision->backend. Returns OUTCOME_PASS unless that
// is a backend on this node, of a frontend that asks for the tunnel.
__noinline int decide_for_tunnel(struct decision *decision) {
    if (!decision)
        return OUTCOME_PASS;
    enum outcome outcome = apply_policy(decision);
    if (outcome != OUTCOME_TRANSLATE || !decision->frontend.forwarding || !may_have_backend_port(decision) ||
        !(flags_of_member(decision) & BACKEND_ON_NODE))
        return set_outcome(decision, OUTCOME_PASS, DROP_NONE);
    decision->backend.flags = BACKEND_ON_NODE;
    decision->masquerades = false;
    decision->sticky = false;
    return outcome;
}
