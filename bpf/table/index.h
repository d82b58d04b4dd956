// The index: a hash table from a tuple to the slots of the flows that may have it. An index entry is only a
// hint, and the flow's record decides.
//
// A flow reserves a tuple by linking it into the index first, and looking for a conflicting flow afterwards.
// The link is a fully ordered compare-and-swap, so if two CPUs reserve the same tuple at once, at least one
// of them sees the other.
#pragma once

#include "pages.h"

// Even if every flow has three tuples, fewer than one tuple in a million finds this many buckets full.
#define INDEX_PROBES 8

static __always_inline __u64 hash_keyed_end(const __u64 *key, const struct address *address, __be16 port) {
    __u64 high = address->halves[0] + key[0];
    __u64 low = address->halves[1] + key[1];
    return mix((high >> 32) * (__u32)high + (low >> 32) * (__u32)low, port * key[2]);
}

// The hash is the same for both directions and both sides. Its key is secret, so that a client cannot target
// a bucket.
//
// The high half selects the first bucket, and depends only on the end with the higher port. That is usually
// the client, so a flow's original and inner tuples share a bucket and cost one cache miss. If it is the
// server, the tuples that overflow that bucket are spread out by the low half.
static __always_inline __u64 hash_ends(const struct address *a, __be16 a_port, const struct address *b,
                                       __be16 b_port, __u8 protocol) {
    const struct flow_config *settings = only_entry(&flow_config);
    if (!settings)
        return 0;
    __u64 of_a = hash_keyed_end(settings->hash_key, a, a_port);
    __u64 of_b = hash_keyed_end(settings->hash_key, b, b_port);
    __u64 of_higher = (bpf_ntohs(a_port) >= bpf_ntohs(b_port) ? of_a : 0) +
                      (bpf_ntohs(b_port) >= bpf_ntohs(a_port) ? of_b : 0);
    return (mix(of_higher, protocol) & ~0ULL << 32) | mix(of_a + of_b, protocol) >> 32;
}

static __always_inline __u64 hash_tuple(const struct flow_key *key) {
    return hash_ends(&key->source, key->source_port, &key->destination, key->destination_port, key->protocol);
}

static __always_inline __u32 slot_mask(__u32 table) {
    return table == TABLE_OWN ? tables.slot_masks[TABLE_OWN] : tables.slot_masks[TABLE_PREVIOUS];
}

// The part of the hash that an index entry stores. The high bit is always set, so that a used entry is never
// 0.
static __always_inline __u32 hash_tag_of(__u32 table, __u64 hash) {
    return ((__u32)hash | 1U << 31) & ~slot_mask(table);
}

// The position of a probe's bucket, as a fixed-point number: a page in the high half, and a fraction of that
// page in the low half. The step grows with each probe, because a small constant step would keep all probes
// in one bucket of a small table.
static __always_inline __u64 position_of(__u32 table, __u64 hash, __u32 probe) {
    return (__u64)(__u32)((hash >> 32) + probe * (hash + (__u64)probe * 0x9e3779b9)) * pages_of(table);
}

static __always_inline struct flow_bucket *bucket_at(__u32 table, __u64 hash, __u32 probe) {
    __u64 position = position_of(table, hash, probe);
    struct flow_page *page = page_at(table, position >> 32);
    __u64 bucket = (__u64)(__u32)position * PAGE_BUCKETS >> 32;
    OPAQUE(bucket);
    return page && bucket < PAGE_BUCKETS ? &page->buckets[bucket] : NULL;
}

// Evaluates `test` with `slot` set to each slot that the index has for `hash`. Stops at the first result that
// is not 0, and yields that result.
#define SEARCH_INDEX(table, hash, slot, test)                                                                \
    ({                                                                                                       \
        int result_ = 0;                                                                                     \
        _Pragma("nounroll") for (__u32 probe_ = 0; probe_ < INDEX_PROBES; probe_++) {                        \
            struct flow_bucket *bucket_ = bucket_at(table, hash, probe_);                                    \
            __u32 tag_ = hash_tag_of(table, hash);                                                           \
            _Pragma("nounroll") for (int entry_ = 0; bucket_ && entry_ < PAGE_BUCKET_ENTRIES; entry_++) {    \
                __u32 slot = ONCE(bucket_->entries[entry_]) ^ tag_;                                          \
                if ((slot) <= slot_mask(table) && (result_ = (test)))                                        \
                    break;                                                                                   \
            }                                                                                                \
            if (result_ || !bucket_ || !ONCE(bucket_->overflow))                                             \
                break;                                                                                       \
        }                                                                                                    \
        result_;                                                                                             \
    })

// Along the probe sequence of `hash`, replaces the first index entry that equals `from` with `to`. Adds
// `step` to the overflow count of each bucket that it passes without success.
static __always_inline bool swap_index_entry(__u32 table, __u64 hash, __u32 from, __u32 to, int step) {
#pragma nounroll
    for (__u32 probe = 0; probe < INDEX_PROBES; probe++) {
        struct flow_bucket *bucket = bucket_at(table, hash, probe);
        if (!bucket)
            return false;
#pragma nounroll
        for (int entry = 0; entry < PAGE_BUCKET_ENTRIES; entry++)
            if (ONCE(bucket->entries[entry]) == from &&
                __sync_val_compare_and_swap(&bucket->entries[entry], from, to) == from)
                return true;
        __sync_fetch_and_add(&bucket->overflow, step);
    }
    return false;
}

__noinline int unlink_tuple(const struct flow_handle *handle, __u64 hash) {
    return handle &&
           swap_index_entry(handle->table, hash, hash_tag_of(handle->table, hash) | handle->slot, 0, -1);
}

__noinline int link_tuple(const struct flow_handle *handle, __u64 hash) {
    if (!handle)
        return false;
    if (swap_index_entry(handle->table, hash, 0, hash_tag_of(handle->table, hash) | handle->slot, 1))
        return true;
    unlink_tuple(handle, hash); // This finds no entry, and so undoes each increment of an overflow count.
    return false;
}
