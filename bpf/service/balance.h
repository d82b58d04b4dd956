// Drawing a backend from a set, at random by weight or by Maglev. A draw is repeated if it hits a backend
// that is sidelined or is held back by slow start.
#pragma once

#include "../lib/checked_read.h"
#include "../lib/service_maps.h"
#include "frontend.h"
#include "member.h"

// If half of a set is ineligible, all of these draws fail for one flow in 65,536. The last backend drawn is
// then used anyway.
#define DRAWS 16
#define SLOW_START_FLOOR_PERCENT 10
#define LONGEST_SIDELINE_SECONDS 30

enum purpose {
    FOR_A_FLOW,
    FOR_AN_EXPLANATION, // Changes no affinity and no statistics.
};

// Reads a slot of the set into decision->backend. Returns false if the agent has deleted the set since the
// frontend was read.
__noinline int read_slot(struct decision *decision, __u32 slot) {
    if (!decision)
        return false;
    struct backend_key key = {.set_id = chosen_set(decision)->id, .slot = slot};
    return READ_CHECKED(inner_map(&backend_table), &key, &decision->backend);
}

// Hashes only the client's address and port. The destination is left out so that all nodes agree: a node port
// has a different address on each.
static __always_inline __u32 flow_hash(const struct flow_query *query, __u32 draw) {
    const __u64 parts[] = {query->client.halves[0], query->client.halves[1], query->client_port, draw};
    __u64 hash = 0;
#pragma unroll
    for (__u32 part = 0; part < sizeof(parts) / sizeof(*parts); part++)
        hash = mix(hash, parts[part]);
    return hash >> 32;
}

static __always_inline bool draw_by_maglev(struct decision *decision, __u32 draw) {
    __u32 position = flow_hash(&decision->query, draw) % MAGLEV_POSITIONS;
    if (!read_slot(decision, MAGLEV_FIRST_SLOT + position / MAGLEV_ROW_POSITIONS))
        return false;
    __u64 column = position % MAGLEV_ROW_POSITIONS;
    OPAQUE(column);
    const struct maglev_row *row = (const struct maglev_row *)&decision->backend;
    return column < MAGLEV_ROW_POSITIONS && read_slot(decision, row->slots[column]);
}

__noinline int draw_backend(struct decision *decision, __u32 draw) {
    if (!decision)
        return false;
    if (decision->frontend.algorithm == ALGORITHM_MAGLEV)
        return draw_by_maglev(decision, draw);
    if (!read_slot(decision, random_below(chosen_set(decision)->count)))
        return false;
    // The alias method: a backend with a low weight passes a share of its draws to one backend with a high
    // weight.
    const struct backend *backend = &decision->backend;
    return !backend->alias_threshold || bpf_get_prandom_u32() >= backend->alias_threshold ||
           read_slot(decision, backend->alias);
}

// During slow start, a backend accepts a share of its draws that grows with its age.
static __always_inline bool slow_start_skips(const struct backend_stats *stats, __u32 window, __u32 now) {
    __u32 age = stats->since ? now - stats->since : 0;
    if (age >= window)
        return false;
    __u32 percent = age * 100 / window;
    return random_below(100) >= (percent > SLOW_START_FLOOR_PERCENT ? percent : SLOW_START_FLOOR_PERCENT);
}

static __always_inline bool is_avoided(const struct decision *decision) {
    return decision->backend.port == decision->query.avoid_port &&
           same_address(&decision->backend.address, &decision->query.avoid);
}

// Whether decision->backend should take this flow. Also sets decision->connections to the backend's count.
__noinline int is_eligible(struct decision *decision, enum purpose purpose) {
    if (!decision)
        return true;
    const struct frontend *frontend = &decision->frontend;
    const struct backend *backend = &decision->backend;
    if (is_avoided(decision))
        return false;
    struct member *member = live_member(frontend->service_id, &backend->address, backend->port);
    if (!member)
        return true;
    struct backend_stats *stats = &member->stats;
    __u32 now = now_seconds();
    if (purpose == FOR_A_FLOW && !stats->since)
        stats->since = now;
    decision->connections = stats->connections;

    if (!(frontend->flags & FRONTEND_FLAG_SIDELINE) || !stats->sidelined_until)
        return decision->sticky || !slow_start_skips(stats, frontend->slow_start_seconds, now);
    if (now < stats->sidelined_until)
        return false;
    // Let this one flow through as a trial, and extend the sideline for the others. A reply ends the
    // sideline.
    if (purpose == FOR_A_FLOW) {
        stats->back_off = at_most(stats->back_off * 2, LONGEST_SIDELINE_SECONDS);
        stats->sidelined_until = now + stats->back_off;
    }
    return true;
}

static __always_inline bool uses_backend_stats(const struct frontend *frontend) {
    return (frontend->flags & FRONTEND_FLAG_SIDELINE) || frontend->slow_start_seconds ||
           frontend->algorithm == ALGORITHM_LEAST_CONNECTIONS;
}

__noinline int draw_eligible_backend(struct decision *decision, enum purpose purpose) {
    if (!decision)
        return false;
#pragma nounroll
    for (__u32 draw = 0; draw < DRAWS; draw++) {
        if (!draw_backend(decision, draw))
            return false;
        use_called_port(decision);
        if (!uses_backend_stats(&decision->frontend) || is_eligible(decision, purpose))
            break;
    }
    return true;
}

// Returns false if the agent deleted the set meanwhile.
__noinline int pick_backend(struct decision *decision, enum purpose purpose) {
    if (!decision || !draw_eligible_backend(decision, purpose))
        return false;
    if (decision->frontend.algorithm != ALGORITHM_LEAST_CONNECTIONS)
        return true;
    // Draw a second backend, and keep the one with fewer connections for its weight.
    __u32 slot = decision->backend.key.slot;
    __u64 connections = decision->connections;
    __u64 weight = decision->backend.weight;
    if (!draw_eligible_backend(decision, purpose))
        return false;
    if (decision->connections * weight >= connections * decision->backend.weight &&
        !read_slot(decision, slot))
        return false;
    use_called_port(decision);
    return true;
}
