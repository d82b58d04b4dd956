// The two limits on a frontend's clients. loadBalancerSourceRanges binds every client, and the annotation
// veer.io/source-ranges binds those from outside. A client must pass both.
#pragma once

#include "../lib/service_maps.h"

static __always_inline bool in_ranges_of_scope(__u64 ranges_id, enum range_scope scope,
                                               const struct address *address) {
    struct range_key key = {
        .prefix_length = (sizeof(key) - sizeof(key.prefix_length)) * 8,
        .scope = scope,
        .ranges_id = ranges_id,
        .address = *address,
    };
    return bpf_map_lookup_elem(&ranges, &key) != NULL;
}

static __always_inline bool in_ranges(__u64 ranges_id, const struct address *address) {
    return in_ranges_of_scope(ranges_id, RANGE_SCOPE_ALL, address);
}

static __always_inline bool has_balancer_ranges(const struct frontend *frontend) {
    return frontend->ranges_id && !(frontend->flags & FRONTEND_FLAG_ONLY_OUTSIDE_RANGES);
}

// A client is from outside if its packet came by an uplink. Its address does not decide, because anyone can
// send from a pod's address, and because pod detection may be off.
__noinline int is_outside_client_barred(const struct decision *decision) {
    if (!decision || !decision->frontend.outside || decision->query.arrival != ARRIVAL_UPLINK)
        return false;
    return decision->frontend.outside != OUTSIDE_IN_RANGES ||
           !in_ranges_of_scope(decision->frontend.ranges_id, RANGE_SCOPE_OUTSIDE, &decision->query.client);
}

// Whether either limit bars the query's client. If so, decision->barred_by says which.
__noinline int check_source_ranges(struct decision *decision) {
    if (!decision)
        return true;
    const struct frontend *frontend = &decision->frontend;
    if (has_balancer_ranges(frontend) && !in_ranges(frontend->ranges_id, &decision->query.client)) {
        decision->barred_by = RANGE_SCOPE_ALL;
        return true;
    }
    decision->barred_by = RANGE_SCOPE_OUTSIDE;
    return is_outside_client_barred(decision);
}

static __always_inline bool is_client_barred(struct decision *decision) {
    return UNLIKELY(decision->frontend.ranges_id || decision->frontend.outside) &&
           check_source_ranges(decision);
}
