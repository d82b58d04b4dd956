// From a tuple to the places of the flows that may have it. A slot is only a hint: the record decides.
//
// A tuple is claimed by linking it first and looking for a rival afterwards. The link is a fully ordered
// compare-and-swap, so of two CPUs that claim one tuple, at least one sees the other.
#pragma once

#include "pages.h"

// With three tuples for every flow, all of these buckets are full for less than one tuple in a million.
#define INDEX_PROBES 8

static __always_inline __u64 hash_keyed_end(const __u64 *key, const struct address *address, __be16 port) {
    __u64 high = address->halves[0] + key[0];
    __u64 low = address->halves[1] + key[1];
    return mix((high >> 32) * (__u32)high + (low >> 32) * (__u32)low, port * key[2]);
}

// The same for both directions and sides. Its key is secret, so that no client can aim at a bucket.
//
// The high half chooses the first bucket, and is of the end with the higher port alone. That is mostly the
// client, so a flow's original and inner tuples share one cache miss. If it is a server, the tuples that do
// not fit there are spread by the low half.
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

// The high bit tells a slot from an empty one.
static __always_inline __u32 hash_tag_of(__u32 table, __u64 hash) {
    return ((__u32)hash | 1U << 31) & ~slot_mask(table);
}

// Pages in its high half, and a fraction of a page in its low half. The step grows, or a small one would keep
// all probes in one bucket of a small table.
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

// Evaluates `test` with `place` set to each place that the index has for `hash`, up to the first result that
// is not 0, and gives that result.
#define SEARCH_INDEX(table, hash, slot, test)                                                                \
    ({                                                                                                       \
        int result_ = 0;                                                                                     \
        _Pragma("nounroll") for (__u32 probe_ = 0; probe_ < INDEX_PROBES; probe_++) {                        \
            struct flow_bucket *bucket_ = bucket_at(table, hash, probe_);                                    \
            __u32 tag_ = hash_tag_of(table, hash);                                                           \
            _Pragma("nounroll") for (int entry_ = 0; bucket_ && entry_ < PAGE_BUCKET_SLOTS; entry_++) {      \
                __u32 slot = ONCE(bucket_->slots[entry_]) ^ tag_;                                            \
                if ((slot) <= slot_mask(table) && (result_ = (test)))                                        \
                    break;                                                                                   \
            }                                                                                                \
            if (result_ || !bucket_ || !ONCE(bucket_->overflow))                                             \
                break;                                                                                       \
        }                                                                                                    \
        result_;                                                                                             \
    })

// Replaces the first slot of `hash` that holds `from` with `to`, and adds `step` to the overflow of the
// buckets before it.
static __always_inline bool swap_index_entry(__u32 table, __u64 hash, __u32 from, __u32 to, int step) {
#pragma nounroll
    for (__u32 probe = 0; probe < INDEX_PROBES; probe++) {
        struct flow_bucket *bucket = bucket_at(table, hash, probe);
        if (!bucket)
            return false;
#pragma nounroll
        for (int entry = 0; entry < PAGE_BUCKET_SLOTS; entry++)
            if (ONCE(bucket->slots[entry]) == from &&
                __sync_val_compare_and_swap(&bucket->slots[entry], from, to) == from)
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
    unlink_tuple(handle, hash); // It finds nothing, and so takes back each overflow.
    return false;
}
