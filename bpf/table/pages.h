// The flow table: an array of pages, in which each flow has a slot with a record and a status word.
//
// The status word is a sequence lock for the record. A writer locks it with a compare-and-swap that also
// raises the version, and unlocks it with an exchange. Both are fully ordered. A reader loads the status,
// copies the flow, and loads the status again, with a barrier on each side of the copy. If the first load
// showed no lock and the version is unchanged, no writer interfered.
//
// Every change of an unlocked status is a compare-and-swap from the value that was read. So it cannot undo
// another CPU's change, nor hit a later flow in the same slot.
//
// Nothing runs when a flow expires. Lookups ignore the flow from then on, and any new flow may take its slot.
#pragma once

#include "../packet/packet.h"

#define VERSION_MASK (0xffULL << STATUS_VERSION_SHIFT)
#define SECOND_MASK (~0ULL << STATUS_SECOND_SHIFT)
// A lock is held for well under a microsecond, unless the search for a source port is long. A waiter gives up
// after about a tenth of a millisecond.
#define LOCK_SPINS (1 << 16)

const volatile struct flow_table_sizes tables SEC(".rodata.flows") = {};

static __always_inline void *previous_table(void) {
    return tables.pages[TABLE_PREVIOUS] ? only_entry(&previous_flow_table) : NULL;
}

// During a resize, new flows go into the previous table until every hook has been replaced by one that can
// see the own table.
static __always_inline __u32 table_for_new_flows(void) {
    const struct flow_config *settings = only_entry(&flow_config);
    return previous_table() && settings && ONCE(settings->table) != tables.serial ? TABLE_PREVIOUS
                                                                                  : TABLE_OWN;
}

static __always_inline __u32 pages_of(__u32 table) {
    return table == TABLE_OWN ? tables.pages[TABLE_OWN] : tables.pages[TABLE_PREVIOUS];
}

static __always_inline struct flow_page *page_at(__u32 table, __u32 index) {
    void *previous = previous_table();
    if (previous && table != TABLE_OWN) {
        struct flow_page *page = bpf_map_lookup_elem(previous, &index);
        // Otherwise the compiler merges the two lookups into one call, which the kernel cannot inline.
        OPAQUE(page);
        return page;
    }
    return table == TABLE_OWN ? bpf_map_lookup_elem(&flow_table, &index) : NULL;
}

static __always_inline struct flow_page *page_of(const struct flow_handle *handle) {
    return page_at(handle->table, handle->slot / PAGE_FLOWS);
}

static __always_inline __u64 index_in_page(const struct flow_handle *handle) {
    return handle->slot % PAGE_FLOWS;
}

static __always_inline struct flow_record *record_of(const struct flow_handle *handle) {
    struct flow_page *page = page_of(handle);
    return page ? &page->records[index_in_page(handle)] : NULL;
}

static __always_inline enum flow_phase phase_of(__u64 status) {
    return status & STATUS_PHASE_MASK;
}

static __always_inline bool is_closed(__u64 status) {
    return phase_of(status) <= PHASE_TIME_WAIT;
}

static __always_inline bool is_evictable(__u64 status) {
    return phase_of(status) < PHASE_UDP_STREAM && !(status & STATE_LOCKED);
}

// An untracked flow began under a cached verdict, and conntrack has not seen it (see shortcut/untracked.h).
static __always_inline bool is_untracked(__u64 status) {
    return (status & (STATE_OFFERED | STATE_SHORTCUT)) == STATE_SHORTCUT;
}

static __always_inline bool has_busy_shortcut(__u64 status) {
    return (status & (STATE_OFFERED | STATE_SHORTCUT)) == (STATE_OFFERED | STATE_SHORTCUT);
}

static __always_inline __u16 source_of(__u64 status) {
    return status >> STATUS_SOURCE_SHIFT;
}

// All outside addresses form one group. Any other source is a group by itself.
static __always_inline bool same_group(__u16 a, __u16 b) {
    return a == b || (a & b & STATUS_SOURCE_OUTSIDE);
}

static __always_inline __u64 with_phase(__u64 status, enum flow_phase phase) {
    return (status & ~(__u64)STATUS_PHASE_MASK) | phase;
}

static __always_inline __u64 seen_at(__u64 status, __u32 now) {
    return (status & ~SECOND_MASK) | (__u64)now << STATUS_SECOND_SHIFT;
}

// The result is signed, because another CPU's clock may be slightly ahead.
static __always_inline __s64 idle_seconds(__u64 status, __u32 now) {
    return (__s64)(((__u64)now << STATUS_SECOND_SHIFT) - (status & SECOND_MASK)) >> STATUS_SECOND_SHIFT;
}

static __always_inline bool is_live(const struct flow_config *settings, __u64 status, __u32 now) {
    return phase_of(status) != PHASE_FREE &&
           idle_seconds(status, now) <= settings->timeouts[phase_of(status)];
}

static __always_inline bool change_status(struct flow_page *page, struct flow_handle *handle, __u64 status) {
    if (__sync_val_compare_and_swap(&page->statuses[index_in_page(handle)], handle->status, status) !=
        handle->status)
        return false;
    handle->status = status;
    return true;
}

// Fails if the flow is locked, or if its status has changed since the handle was read.
static __always_inline bool lock_flow(struct flow_page *page, struct flow_handle *handle) {
    __u64 status = handle->status;
    __u64 version = (status + (1ULL << STATUS_VERSION_SHIFT)) & VERSION_MASK;
    return !(status & STATE_LOCKED) &&
           change_status(page, handle, (status & ~VERSION_MASK) | version | STATE_LOCKED);
}

static __always_inline void unlock_flow(struct flow_page *page, struct flow_handle *handle) {
    handle->status &= ~(__u64)STATE_LOCKED;
    __sync_lock_test_and_set(&page->statuses[index_in_page(handle)], handle->status);
}

static long is_unlocked(__u32 spin, __u64 **status) {
    (void)spin;
    return !(ONCE(**status) & STATE_LOCKED);
}

// Spinning is safe because the lock's holder is a program on another CPU, which only an interrupt or a
// hypervisor can delay.
__noinline int wait_for_lock(const struct flow_handle *handle) {
    struct flow_page *page = handle ? page_of(handle) : NULL;
    if (!page)
        return 0;
    __u64 *status = &page->statuses[index_in_page(handle)];
    bpf_loop(LOCK_SPINS, is_unlocked, &status, 0);
    return 0;
}
