// Finding a flow that already has a tuple, and deciding whether to evict it.
#pragma once

#include "end.h"
#include "find.h"
#include "index.h"
#include "pages.h"

// The pressure is the number of source ports that a new flow has tried in vain. Each level lets it evict more
// kinds of conflicting flow.
enum pressure {
    PRESSURE_NONE = 0,
    PRESSURE_SCARCE = 16,     // A flow that was reset, or an idle evictable flow of the same group.
    PRESSURE_TIME_WAIT = 128, // A closed flow, whose backend may still be in TIME-WAIT.
    PRESSURE_OWN = 192,       // Any evictable flow of the same group, if that group is flooding.
    PRESSURE_ANY = 224, // Another group's evictable flow, so that a flood cannot keep every port for itself.
};
#define IDLE_CONFLICT_SECONDS 2
// A group counts as flooding once this many random tries have hit its own flows.
#define FLOOD_CONFLICTS 8

// The `uses` arguments below are a mask of enum flow_role, or ANY_USE, which matches a flow that has the
// tuple at all, in either direction.
#define ANY_USE 16
#define ANY_ROLE (ANY_USE - 1)
#define NO_SLOT (~0U)

static __always_inline bool uses_tuple(const struct flow *flow, __u32 which, const struct flow_key *key) {
    return has_tuple(flow, which, key, true) || has_tuple(flow, which, key, false);
}

// A locked flow is a conflict too, so this reads the live record and not a checked copy. That is safe because
// the tuples that a flow keeps do not change under its lock.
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

// Looks for a flow, other than the one in packet->handle, that has one of the `uses` for `key`. Leaves it in
// packet->conflict.
static __always_inline bool find_conflict(struct packet *packet, const struct flow_key *key, __u64 hash,
                                          __u32 uses) {
    if (previous_table() && find_conflict_in(packet, key, hash, uses, TABLE_PREVIOUS))
        return true;
    memory_barrier();
    return find_conflict_in(packet, key, hash, uses, TABLE_OWN);
}

// A closed connection's tuple may go to the same client's next connection, because the backend can tell the
// two apart. The new flow then prefers the old masquerade port too.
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

// Ends packet->conflict if it has expired or may be evicted at this pressure.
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

// Whether another flow still has the tuple after any evictions. At most two flows can have it: one that
// translates to it, and one whose source port was remapped because of that.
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
