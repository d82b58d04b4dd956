// The flow table. While the agent resizes it there are two, and a key that the previous one holds is that
// one's until its entry says that it has moved (see hooks/move_flows.h).
#pragma once

#include "../checked_read.h"
#include "../packet/packet.h"
#include "marks.h"

#define STATUS_ID_SHIFT 32
#define STATUS_PORT_SHIFT 16

// More bits of the status word, only in the previous table and only for a moment.
enum move_state {
    MOVE_CLAIMED = 256,  // The mover has the entry, and will delete it if anyone has to.
    MOVE_DONE = 512,     // The copy in the current table counts. This status changes no more.
    MOVE_DELETED = 1024, // It counts as absent.
};

static __always_inline void *flow_table(__u32 slot) {
    return bpf_map_lookup_elem(&flow_tables, &slot);
}

// Linux 6.1 takes a map key from the stack or from a map, but not from a function's pointer argument. Hence
// the copies here and below.
static __always_inline struct flow_value *look_in(void *table, const struct flow_key *key) {
    struct flow_key copy = *key;
    return table ? bpf_map_lookup_elem(table, &copy) : NULL;
}

static __always_inline long delete_from(void *table, const struct flow_key *key) {
    struct flow_key copy = *key;
    return table ? bpf_map_delete_elem(table, &copy) : -ENOENT;
}

static __always_inline struct flow_entry *flow_get(const struct flow_key *key) {
    void *previous = flow_table(TABLE_PREVIOUS);
    struct flow_value *old = previous ? look_in(previous, key) : NULL;
    __u64 status = old ? ONCE(old->entry.status) : MOVE_DONE;
    if (status & MOVE_DONE)
        return (struct flow_entry *)look_in(flow_table(TABLE_CURRENT), key);
    return status & MOVE_DELETED ? NULL : &old->entry;
}

#define MOVE_ATTEMPTS 2

// A change that failed for this reason is made again, on what flow_get gives now.
static __always_inline bool has_moved(const struct flow_entry *entry) {
    return ONCE(entry->status) & MOVE_DONE;
}

static __always_inline __u32 id_of(__u64 status) {
    return status >> STATUS_ID_SHIFT;
}

// The entry, if it belongs to that flow.
static __always_inline struct flow_entry *flow_get_own(const struct flow_key *key, __u32 id) {
    struct flow_entry *entry = flow_get(key);
    return entry && id_of(ONCE(entry->status)) == id ? entry : NULL;
}

static __always_inline __u32 key_check(const struct flow_key *key) {
    const __u64 *words = (const __u64 *)key;
    __u64 hash = 0;
#pragma unroll
    for (__u32 word = 0; word < sizeof(*key) / sizeof(*words); word++)
        hash = mix(hash, words[word]);
    return hash >> 32;
}

// Copies the entry for `key` and returns the live one. An element that the kernel reuses is overwritten from
// the front, so the copy is whole if the id at its end, read first, matches the one at its start, read last.
static __always_inline struct flow_entry *flow_read(const struct flow_key *key, struct flow_entry *copy) {
    struct flow_entry *whole = NULL;
#pragma nounroll
    for (int attempt = 0; attempt < 2 && !whole; attempt++) {
        struct flow_entry *live = flow_get(key);
        if (!live)
            break;
        __u64 status = ONCE(live->status);
        COMPILER_BARRIER();
        *copy = *live;
        copy->status = status;
        COMPILER_BARRIER();
        if (live->id == id_of(status) && live->key_check == key_check(key))
            whole = live;
    }
    // Or the caller's null check becomes one of a flag on the stack, which Linux 6.1 cannot follow.
    OPAQUE(whole);
    return whole;
}

static __always_inline int insert_in_current(const struct flow_key *key, const struct flow_draft *draft) {
    void *table = flow_table(TABLE_CURRENT);
    struct flow_key copy = *key;
    return table ? (int)bpf_map_update_elem(table, &copy, draft, BPF_NOEXIST) : -ENOMEM;
}

// Claims `key`, atomically. -EEXIST says that another flow has it.
static __always_inline int insert_draft(const struct flow_key *key, struct flow_draft *draft) {
    void *previous = flow_table(TABLE_PREVIOUS);
    const struct flow_value *old = previous ? look_in(previous, key) : NULL;
    if (old && !has_moved(&old->entry))
        return -EEXIST;
    draft->entry.key_check = key_check(key);
    mark_entry(key, draft->entry.role);
    return insert_in_current(key, draft);
}

__noinline int flow_insert(const struct flow_key *key, const struct flow_entry *entry) {
    struct packet *packet = only_entry(&workspace);
    if (!packet || !key || !entry)
        return -EFAULT;
    packet->draft.entry = *entry;
    return insert_draft(key, &packet->draft);
}

static __always_inline void flow_delete(const struct flow_key *key) {
    void *previous = flow_table(TABLE_PREVIOUS);
    struct flow_value *old = previous ? look_in(previous, key) : NULL;
    __u64 status = old ? __sync_fetch_and_or(&old->entry.status, MOVE_DELETED) : MOVE_DONE;
    if (status & MOVE_DONE)
        delete_from(flow_table(TABLE_CURRENT), key);
    else if (!(status & MOVE_CLAIMED))
        delete_from(previous, key);
}

// The key of the other entry of a pair.
static __always_inline void partner_key(struct flow_key *key, const struct flow_entry *entry) {
    reverse_key(key, &entry->to, entry->to.side);
}

static __always_inline __be16 snat_port(__u64 status) {
    return status >> STATUS_PORT_SHIFT;
}
