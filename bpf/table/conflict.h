// The flow that already has a tuple, and whether it has to give that up.
#pragma once

#include "end.h"
#include "find.h"
#include "index.h"
#include "pages.h"

// How many source ports a flow has tried in vain. The more, the more rivals give way to it.
enum pressure {
    PRESSURE_NONE = 0,
    PRESSURE_SCARCE =
        16, // A flow that was reset, or an evictable one of its own group that has fallen silent.
    PRESSURE_TIME_WAIT = 128, // A closed flow, whose backend may still be in TIME-WAIT.
    PRESSURE_OWN = 192,       // Any evictable flow of its own group, if that is a flood.
    PRESSURE_ANY =
        224, // Another group's evictable flow, so that a flood cannot keep all ports from the others.
};
#define IDLE_CONFLICT_SECONDS 2
// A group counts as a flood once so many of its random tries have met its own flows.
#define FLOOD_CONFLICTS 8

// Beside the roles: having the tuple at all, in either direction.
#define ANY_USE 16
#define ANY_ROLE (ANY_USE - 1)
#define NO_SLOT (~0U)

static __always_inline bool uses_tuple(const struct flow *flow, __u32 which, const struct flow_key *key) {
    return has_tuple(flow, which, key, true) || has_tuple(flow, which, key, false);
}

// A locked flow counts too, so this reads the live record. The tuples that it keeps do not change meanwhile.
__noinline int is_conflict(struct packet *packet, const struct flow_key *key, __u32 uses, __u32 table,
                           __u32 slot) {
    const struct flow_page *page = page_at(table, slot / PAGE_FLOWS);
    if (!packet || !key || !page)
        return false;
    __u64 status = ONCE(page->statuses[slot % PAGE_FLOWS]);
    memory_barrier();
    const struct flow *flow = &page->records[slot % PAGE_FLOWS].flow;
    packet->conflict = (struct flow_handle){.table = table, .slot = slot, .status = status};
    if (uses != ANY_USE)
        return (role_of(flow, status, key) & uses) != 0;
    return uses_tuple(flow, FLOW_HAS_INNER, key) || uses_tuple(flow, FLOW_HAS_MASQUERADE, key) ||
           uses_tuple(flow, FLOW_HAS_ORIGINAL, key);
}

__noinline int find_conflict_in(struct packet *packet, const struct flow_key *key, __u64 hash, __u32 uses,
                                __u32 table) {
    return packet && SEARCH_INDEX(table, hash, slot,
                                  (slot != packet->handle.slot || table != packet->handle.table) &&
                                      is_conflict(packet, key, uses, table, slot));
}

// Sets packet->rival to a flow, other than packet->handle's, for which `key` has one of those uses.
static __always_inline bool find_conflict(struct packet *packet, const struct flow_key *key, __u64 hash,
                                          __u32 uses) {
    if (previous_table() && find_conflict_in(packet, key, hash, uses, TABLE_PREVIOUS))
        return true;
    memory_barrier();
    return find_conflict_in(packet, key, hash, uses, TABLE_OWN);
}

// A closed connection's tuple may go to the same client's next one: the backend can tell those two apart.
static __always_inline bool reuses_own_tuple(struct packet *packet, const struct flow *conflict) {
    struct flow *flow = &packet->flow;
    if (packet->handle.slot == NO_SLOT || !same_address(&conflict->client, &flow->client) ||
        !same_address(&conflict->frontend, &flow->frontend) || conflict->client_port != flow->client_port ||
        conflict->frontend_port != flow->frontend_port)
        return false;
    if ((conflict->flags & FLOW_HAS_MASQUERADE) && flow->path == PATH_STACK &&
        !(flow->flags & FLOW_HAS_MASQUERADE))
        flow->masquerade_port = conflict->masquerade_port;
    return true;
}

static __always_inline bool may_evict(struct packet *packet, const struct flow *conflict, __u32 pressure) {
    __u64 status = packet->conflict.status;
    if (is_closed(status))
        return reuses_own_tuple(packet, conflict) ||
               pressure >= (phase_of(status) == PHASE_TIME_WAIT ? PRESSURE_TIME_WAIT : PRESSURE_SCARCE);
    if (!is_evictable(status) || packet->handle.slot == NO_SLOT)
        return false;
    if (!same_group(source_of(status), source_of(packet->handle.status)))
        return pressure >= PRESSURE_ANY;
    if (idle_seconds(status, packet->now) >= IDLE_CONFLICT_SECONDS)
        return pressure >= PRESSURE_SCARCE;
    return pressure > PRESSURE_NONE && ++packet->own_conflicts >= FLOOD_CONFLICTS && pressure >= PRESSURE_OWN;
}

// Ends packet->rival if its time is up, or if it gives way.
__noinline int evict_conflict(struct packet *packet, __u32 pressure) {
    const struct flow_config *settings = only_entry(&flow_config);
    const struct flow_record *record = packet ? record_of(&packet->conflict) : NULL;
    if (!record || !settings)
        return false;
    __u64 status = packet->conflict.status;
    bool has_expired = !is_live(settings, status, packet->now);
    if (!(has_expired || may_evict(packet, &record->flow, pressure)) || !end_flow(&packet->conflict))
        return false;
    if (has_expired || !is_closed(status))
        count_event(has_expired ? EVENT_FLOW_EXPIRED : eviction_event(status));
    return true;
}

// A tuple has two flows at most: one that translates to it, and one that was remapped because of that.
static __always_inline bool is_taken(struct packet *packet, const struct flow_key *key, __u64 hash,
                                     __u32 uses, __u32 pressure) {
#pragma nounroll
    for (int conflicts = 0; conflicts <= 2; conflicts++) {
        if (!find_conflict(packet, key, hash, uses))
            return false;
        if (!evict_conflict(packet, pressure))
            break;
    }
    return true;
}
