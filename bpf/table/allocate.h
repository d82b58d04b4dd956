// Allocating a slot for a new flow, so that an overload hurts only the source that causes it.
//
// A source is a pod, the node, or an outside address. All outside addresses form one group, and any other
// source is a group by itself. In each page, a group may hold three quarters of the slots that the other
// groups' established flows leave. The same limit applies to a source within its group. A flow can go in any
// page, so the limits hold for the whole table too, without any global count.
#pragma once

#include "end.h"
#include "index.h"
#include "pages.h"

#define PAGE_ATTEMPTS 32
// The first few attempts evict no open flow, so that one crowded page is not mistaken for a full table.
#define FIRST_EVICTING_ATTEMPT 4
// Until this attempt, another group's only evictable flow in a page is spared. It is more likely a query in
// progress than part of a flood.
#define FIRST_EVICT_ANY_ATTEMPT 24
#define FREE_SCORE (1U << 31)

static __always_inline __u32 share_of(__u32 slots) {
    return slots > 1 ? slots * 3 / 4 : 1;
}

static __always_inline void keep_best(struct page_scan *scan, __u32 score, __u32 index, __u64 status) {
    if (score <= scan->best_score)
        return;
    scan->best_score = score;
    scan->best.slot = (scan->best.slot & -PAGE_FLOWS) | index;
    scan->best.status = status;
}

// Counts the page's open flows, and picks as best a free slot, or else the closed flow that has been idle
// longest.
static __always_inline void scan_page(struct packet *packet, const struct flow_page *page, __u16 source) {
    const struct flow_config *settings = only_entry(&flow_config);
    struct page_scan *scan = &packet->scan;
#pragma nounroll
    for (__u32 index = 0; settings && index < PAGE_FLOWS; index++) {
        __u64 status = ONCE(page->statuses[index]);
        bool is_free = !is_live(settings, status, packet->now);
        if (is_free || is_closed(status)) {
            scan->unused++;
            if (!(status & STATE_LOCKED))
                keep_best(scan, is_free ? FREE_SCORE : idle_seconds(status, packet->now) + 2, index, status);
        } else if (source_of(status) == source) {
            scan->held_by_source++;
            scan->held_by_group++;
        } else if (same_group(source_of(status), source)) {
            scan->held_by_group++;
            scan->kept_by_group += !is_evictable(status);
        } else {
            scan->kept_by_others += !is_evictable(status);
        }
    }
}

// How much a source crowds the page: two points for each of its evictable open flows, and one for each of
// those of the rest of its group.
__noinline int weigh_source(struct packet *packet, const struct flow_page *page, __u32 source) {
    if (!packet || !page)
        return 0;
    packet->scan.weight = 0;
#pragma nounroll
    for (__u32 index = 0; index < PAGE_FLOWS; index++) {
        __u64 status = ONCE(page->statuses[index]);
        if (is_evictable(status) && !is_closed(status) && same_group(source_of(status), source))
            packet->scan.weight += source_of(status) == source ? 2 : 1;
    }
    return (int)packet->scan.weight;
}

enum scope { SCOPE_SOURCE, SCOPE_GROUP, SCOPE_CROWDING, SCOPE_ANY };

// Scores one flow for eviction, and keeps it in packet->scan if it is the best victim so far. In order of
// importance, the best victim belongs to the source that crowds the page most, belongs to the new flow's own
// source, has been idle longest, and is an answered UDP flow. Ties are broken at random.
__noinline int score_victim(struct packet *packet, const struct flow_page *page, __u32 index, __u32 source,
                            enum scope scope) {
    const struct flow_config *settings = only_entry(&flow_config);
    if (!packet || !page || !settings)
        return 0;
    __u64 status = ONCE(page->statuses[index % PAGE_FLOWS]);
    bool is_own = source_of(status) == source;
    bool in_group = same_group(source_of(status), source);
    if (!is_evictable(status) || is_closed(status) || !is_live(settings, status, packet->now) ||
        (scope == SCOPE_SOURCE && !is_own) || (scope == SCOPE_GROUP && !in_group))
        return 0;
    __u32 weight = weigh_source(packet, page, source_of(status));
    if (in_group || weight > 2 || scope == SCOPE_ANY)
        keep_best(&packet->scan,
                  weight << 20 | is_own << 19 | at_most(idle_seconds(status, packet->now) + 1, 0xff) << 9 |
                      (phase_of(status) == PHASE_UDP_ANSWERED) << 8 | (bpf_get_prandom_u32() & 0xff),
                  index % PAGE_FLOWS, status);
    return 0;
}

// Locks a slot for a flow with `status`, in the page that packet->scan.best points into, and leaves it in
// packet->scan.best. Returns a drop reason, or DROP_NONE.
__noinline int allocate_in_page(struct packet *packet, __u64 status, __u32 attempt, bool has_share) {
    struct flow_page *page = packet ? page_of(&packet->scan.best) : NULL;
    if (!page)
        return DROP_TABLE_FULL;
    struct page_scan *scan = &packet->scan;
    __u16 source = source_of(status);
    scan_page(packet, page, source);
    COMPILER_BARRIER();
    __u32 group_share = share_of(PAGE_FLOWS - scan->kept_by_others);
    __u32 source_share = source & STATUS_SOURCE_OUTSIDE
                             ? share_of(group_share - at_most(scan->kept_by_group, group_share))
                             : group_share;
    enum scope scope = attempt < FIRST_EVICT_ANY_ATTEMPT ? SCOPE_CROWDING : SCOPE_ANY;
    if (has_share && (scan->held_by_source >= source_share || scan->held_by_group >= group_share)) {
        scope = scan->held_by_source >= source_share ? SCOPE_SOURCE : SCOPE_GROUP;
        scan->best_score = 0;
    }
    // Two floods that grow side by side can fill a page while each stays within its share. So a group that
    // has two or more flows here does not get the last slot.
    bool is_kept_out = has_share && scan->unused == 1 && scan->held_by_group >= 2;
    if (is_kept_out)
        scan->best_score = 0;
    if (!scan->best_score && attempt >= FIRST_EVICTING_ATTEMPT) {
#pragma nounroll
        for (__u32 index = 0; index < PAGE_FLOWS; index++)
            score_victim(packet, page, index, source, scope);
    }
    if (!scan->best_score || !lock_flow(page, &scan->best))
        return is_kept_out ||
                       (scope <= SCOPE_GROUP && scan->kept_by_others + scan->held_by_group < PAGE_FLOWS)
                   ? DROP_SOURCE_LIMIT
                   : DROP_TABLE_FULL;
    if (phase_of(scan->best.status) != PHASE_FREE) {
        count_event(scan->best_score == FREE_SCORE ? EVENT_FLOW_EXPIRED : eviction_event(scan->best.status));
        free_slot(&scan->best, END_KEEPS_LOCK);
    }
    // Store the new status while the slot is still locked, so that it counts against its source at once.
    scan->best.status = (scan->best.status & VERSION_MASK) | (status & ~VERSION_MASK) | STATE_LOCKED;
    ONCE(page->statuses[index_in_page(&scan->best)]) = scan->best.status;
    return DROP_NONE;
}

// Sets packet->handle to an empty, locked slot. The first page tried is the one with the tuple's index
// bucket, which is already in the CPU's cache. Returns a drop reason, or DROP_NONE.
static __always_inline enum drop_reason allocate_slot(struct packet *packet, __u32 table, __u64 hash,
                                                      __u64 status, bool has_share) {
    enum drop_reason reason = DROP_TABLE_FULL;
    // If the frontend has the higher port, all its flows share their first bucket (see hash_ends) and would
    // crowd that page. Use the page of the second bucket then.
    bool is_shared = bpf_ntohs(packet->flow.frontend_port) > bpf_ntohs(packet->flow.client_port);
    __u32 first_page = position_of(table, hash, is_shared) >> 32;
#pragma nounroll
    for (__u32 attempt = 0; attempt < PAGE_ATTEMPTS; attempt++) {
        __u32 page = attempt ? random_below(pages_of(table)) : first_page;
        packet->scan = (struct page_scan){.best = {.table = table, .slot = page * PAGE_FLOWS}};
        enum drop_reason failure = allocate_in_page(packet, status, attempt, has_share);
        if (failure == DROP_NONE) {
            packet->handle = packet->scan.best;
            return DROP_NONE;
        }
        if (failure == DROP_SOURCE_LIMIT)
            reason = DROP_SOURCE_LIMIT;
    }
    return reason;
}
