// The whole decision for a new flow: the frontend's policy, then a backend, by session affinity or by a fresh
// draw.
#pragma once

#include "../lib/checked_read.h"
#include "../lib/service_maps.h"
#include "balance.h"
#include "frontend.h"
#include "member.h"

static __always_inline struct affinity_key affinity_key(const struct decision *decision) {
    const struct frontend *frontend = &decision->frontend;
    struct affinity_key key = {.service_id =
                                   frontend->affinity_id ? frontend->affinity_id : frontend->service_id};
    if (decision->query.arrival != ARRIVAL_NODE)
        key.client = decision->query.client;
    return key;
}

// Whether the address and port in decision->backend are still in the backend set that applies. Also sets the
// backend's flags.
__noinline int confirm_backend(struct decision *decision) {
    if (!decision)
        return false;
    struct backend *backend = &decision->backend;
    struct member_key key = member_key(decision->frontend.service_id, &backend->address, backend->port);
    if (!may_have_backend_port(decision))
        return false;
    if (is_port_range(&decision->frontend))
        key.port = 0;
    struct member member = {};
    if (!READ_CHECKED_PREFIX(inner_map(&member_table), &key, &member, offsetof(struct member, stats)))
        return false;
    backend->flags = member.flags & BACKEND_ON_NODE;
    return (member.flags & (decision->uses_local_set ? BACKEND_IN_LOCAL_SET : BACKEND_IN_CLUSTER_SET)) != 0;
}

enum affinity_state { AFFINITY_NONE, AFFINITY_EXPIRED, AFFINITY_VALID };

__noinline int read_affinity(struct decision *decision) {
    if (!decision)
        return AFFINITY_NONE;
    struct affinity_key key = affinity_key(decision);
    struct affinity affinity = {};
    if (!READ_CHECKED(inner_map(&affinity_table), &key, &affinity))
        return AFFINITY_NONE;
    decision->backend.address = affinity.address;
    decision->backend.port =
        decision->frontend.affinity_id ? decision->frontend.affinity_port : affinity.port;
    use_called_port(decision);
    return now_seconds() - affinity.last_used <= decision->frontend.affinity_seconds ? AFFINITY_VALID
                                                                                     : AFFINITY_EXPIRED;
}

// Returns false if another CPU has just stored a backend for the same new client. The caller then decides
// again, and finds that backend.
__noinline int write_affinity(const struct decision *decision, enum affinity_state state) {
    void *affinities = inner_map(&affinity_table);
    if (!decision || !affinities)
        return true;
    struct affinity affinity = {
        .key = affinity_key(decision),
        .address = decision->backend.address,
        .port = decision->backend.port,
        .last_used = now_seconds(),
    };
    __u64 mode = state == AFFINITY_NONE ? BPF_NOEXIST : BPF_ANY;
    return bpf_map_update_elem(affinities, &affinity.key, &affinity, mode) != -EEXIST;
}

// Whether, without masquerading, the backend's replies would miss this node or the client.
static __always_inline bool reply_needs_masquerade(const struct decision *decision) {
    const struct flow_query *query = &decision->query;
    return query->arrival == ARRIVAL_NODE || same_address(&query->client, &decision->backend.address) ||
           (query->arrival == ARRIVAL_UPLINK && !(decision->backend.flags & BACKEND_ON_NODE));
}

static __always_inline bool choose_backend(struct decision *decision, enum purpose purpose) {
    decision->sticky = false;
    if (!decision->frontend.affinity_seconds)
        return pick_backend(decision, purpose);
    enum affinity_state state = read_affinity(decision);
    decision->sticky = state == AFFINITY_VALID && confirm_backend(decision);
    if (decision->sticky && uses_backend_stats(&decision->frontend))
        decision->sticky = is_eligible(decision, purpose);
    if (!decision->sticky && !pick_backend(decision, purpose))
        return false;
    return purpose == FOR_AN_EXPLANATION || write_affinity(decision, state);
}

// Fills in the decision for decision->query, and returns the outcome. It retries if the agent replaces the
// frontend's entries meanwhile.
__noinline int decide(struct decision *decision, enum purpose purpose) {
    if (!decision)
        return OUTCOME_PASS;
#pragma nounroll
    for (int attempt = 1; attempt <= READ_ATTEMPTS; attempt++) {
        enum outcome outcome = apply_policy(decision);
        // The agent deletes old source ranges as it does old backend sets. A miss may only mean that the
        // frontend has new ranges, so read the frontend again before dropping.
        if (decision->reason == DROP_SOURCE_RANGE && attempt == 1)
            continue;
        if (outcome != OUTCOME_TRANSLATE)
            return outcome;
        if (choose_backend(decision, purpose)) {
            decision->masquerades |= reply_needs_masquerade(decision);
            return outcome;
        }
    }
    return set_outcome(decision, OUTCOME_DROP, DROP_UPDATE_RACE);
}

// Like `decide`, for the backend that is in the decision already, and without touching session affinity.
// Returns false unless a real flow could get that backend, as when the Service has changed since it was
// chosen.
__noinline int decide_for_backend(struct decision *decision) {
    if (!decision || apply_policy(decision) != OUTCOME_TRANSLATE || !confirm_backend(decision))
        return false;
    decision->sticky = false;
    decision->masquerades |= reply_needs_masquerade(decision);
    return true;
}
