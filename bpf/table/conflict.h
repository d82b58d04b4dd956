// The flow that already has a tuple, and whether it has to give that up.
#pragma once

#include "end.h"
#include "find.h"
#include "index.h"
#include "pages.h"

// How many source ports a flow has tried in vain. The more, the more rivals give way to it.
enum need {
    NEED_NONE = 0,
    NEED_SCARCE = 16, // A flow that was reset, or an evictable one of its own group that has fallen silent.
    NEED_TIME_WAIT = 128, // A closed flow, whose backend may still be in TIME-WAIT.
    NEED_OWN = 192,       // Any evictable flow of its own group, if that is a flood.
    NEED_ANY = 224, // Another group's evictable flow, so that a flood cannot keep all ports from the others.
};
#define SILENT_RIVAL_SECONDS 2
// A group counts as a flood once so many of its random tries have met its own flows.
#define FLOOD_RIVALS 8

// Beside the roles: having the tuple at all, in either direction.
#define ANY_USE 16
#define ANY_ROLE (ANY_USE - 1)
#define NO_PLACE (~0U)

static __always_inline bool uses_tuple(const struct flow *flow, __u32 which, const struct flow_key *key) {
    return has_tuple(flow, which, key, true) || has_tuple(flow, which, key, false);
}

// A locked flow counts too, so this reads the live record. The tuples that it keeps do not change meanwhile.
__noinline int is_rival(struct packet *packet, const struct flow_key *key, __u32 uses, __u32 table,
                        __u32 place) {
    const struct flow_page *page = page_at(table, place / PAGE_FLOWS);
    if (!packet || !key || !page)
        return false;
    __u64 status = ONCE(page->statuses[place % PAGE_FLOWS]);
    memory_barrier();
    const struct flow *flow = &page->records[place % PAGE_FLOWS].flow;
    packet->rival = (struct flow_handle){.table = table, .place = place, .status = status};
    if (uses != ANY_USE)
        return (role_of(flow, status, key) & uses) != 0;
    return uses_tuple(flow, FLOW_HAS_INNER, key) || uses_tuple(flow, FLOW_HAS_MASQUERADE, key) ||
           uses_tuple(flow, FLOW_HAS_ORIGINAL, key);
}

__noinline int find_rival_in(struct packet *packet, const struct flow_key *key, __u64 hash, __u32 uses,
                             __u32 table) {
    return packet && SEARCH_INDEX(table, hash, place,
                                  (place != packet->handle.place || table != packet->handle.table) &&
                                      is_rival(packet, key, uses, table, place));
}

// Sets packet->rival to a flow, other than packet->handle's, for which `key` has one of those uses.
static __always_inline bool find_rival(struct packet *packet, const struct flow_key *key, __u64 hash,
                                       __u32 uses) {
    if (previous_table() && find_rival_in(packet, key, hash, uses, TABLE_PREVIOUS))
        return true;
    memory_barrier();
    return find_rival_in(packet, key, hash, uses, TABLE_OWN);
}

// A closed connection's tuple may go to the same client's next one: the backend can tell those two apart.
static __always_inline bool succeeds_rival(struct packet *packet, const struct flow *rival) {
    struct flow *flow = &packet->flow;
    if (packet->handle.place == NO_PLACE || !same_address(&rival->client, &flow->client) ||
        !same_address(&rival->frontend, &flow->frontend) || rival->client_port != flow->client_port ||
        rival->frontend_port != flow->frontend_port)
        return false;
    if ((rival->flags & FLOW_HAS_MASQUERADE) && flow->path == PATH_STACK &&
        !(flow->flags & FLOW_HAS_MASQUERADE))
        flow->masquerade_port = rival->masquerade_port;
    return true;
}

static __always_inline bool gives_way(struct packet *packet, const struct flow *rival, __u32 need) {
    __u64 status = packet->rival.status;
    if (is_closed(status))
        return succeeds_rival(packet, rival) ||
               need >= (phase_of(status) == PHASE_TIME_WAIT ? NEED_TIME_WAIT : NEED_SCARCE);
    if (!is_evictable(status) || packet->handle.place == NO_PLACE)
        return false;
    if (!same_group(source_of(status), source_of(packet->handle.status)))
        return need >= NEED_ANY;
    if (idle_seconds(status, packet->now) >= SILENT_RIVAL_SECONDS)
        return need >= NEED_SCARCE;
    return need > NEED_NONE && ++packet->own_rivals >= FLOOD_RIVALS && need >= NEED_OWN;
}

// Ends packet->rival if its time is up, or if it gives way.
__noinline int end_rival(struct packet *packet, __u32 need) {
    const struct flow_config *settings = only_entry(&flow_config);
    const struct flow_record *record = packet ? record_of(&packet->rival) : NULL;
    if (!record || !settings)
        return false;
    __u64 status = packet->rival.status;
    bool has_expired = !is_live(settings, status, packet->now);
    if (!(has_expired || gives_way(packet, &record->flow, need)) || !end_flow(&packet->rival))
        return false;
    if (has_expired || !is_closed(status))
        count_event(has_expired ? EVENT_FLOW_EXPIRED : eviction_event(status));
    return true;
}

// A tuple has two flows at most: one that translates to it, and one that was remapped because of that.
static __always_inline bool is_taken(struct packet *packet, const struct flow_key *key, __u64 hash,
                                     __u32 uses, __u32 need) {
#pragma nounroll
    for (int rivals = 0; rivals <= 2; rivals++) {
        if (!find_rival(packet, key, hash, uses))
            return false;
        if (!end_rival(packet, need))
            break;
    }
    return true;
}
