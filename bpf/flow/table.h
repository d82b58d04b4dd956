// The flow table. While the agent resizes it there are two: entries move from the previous one to the current
// one by insert, then delete, so whoever looks in that order misses none.
#pragma once

#include "../checked_read.h"
#include "../packet/packet.h"

#define STATUS_ID_SHIFT 32
#define STATUS_PORT_SHIFT 16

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
    struct flow_value *value = previous ? look_in(previous, key) : NULL;
    return (struct flow_entry *)(value ? value : look_in(flow_table(TABLE_CURRENT), key));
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
    if (previous && look_in(previous, key))
        return -EEXIST;
    draft->entry.key_check = key_check(key);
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
    if (previous)
        delete_from(previous, key);
    delete_from(flow_table(TABLE_CURRENT), key);
}

// The key of the other entry of a pair.
static __always_inline void partner_key(struct flow_key *key, const struct flow_entry *entry) {
    reverse_key(key, &entry->to, entry->to.side);
}

static __always_inline __be16 snat_port(__u64 status) {
    return status >> STATUS_PORT_SHIFT;
}

// Every entry's key holds the port of a frontend or of a backend, on one side or the other.
static __always_inline bool may_have_flow(const struct flow_key *key) {
    const struct port_marks *ports = only_entry(&port_marks);
    return ports && (ports->marked[key->source_port] | ports->marked[key->destination_port]);
}

static __always_inline void mark_port(__be16 port) {
    struct port_marks *ports = only_entry(&port_marks);
    if (ports && !ports->marked[port]) // Not written again, so that the CPUs can share the cache line.
        ports->marked[port] = 1;
}
