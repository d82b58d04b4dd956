// The maps that Services are compiled into, and the clients' affinities.
#pragma once

#include "common.h"

// Linux 6.1 does not accept an inner map with BTF where the definition has none, or the reverse, and layout
// 1's maps have BTF. Clang leaves a named struct out of an inner map's BTF, so keys and values are described
// as plain bytes.
#define BYTES_OF(type)                                                                                       \
    struct {                                                                                                 \
        __u8 bytes[sizeof(type)];                                                                            \
    }

// A one-slot array that holds a hash map, so that the agent can swap in one of another size with one write
// (src/dataplane/resizer.ts). The slot is empty until the table first has an entry.
#define RESIZABLE(kind, key_type, value_type, options)                                                       \
    struct {                                                                                                 \
        __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);                                                            \
        __type(key, __u32);                                                                                  \
        __uint(max_entries, 1);                                                                              \
        __array(                                                                                             \
            values, struct {                                                                                 \
                __uint(type, BPF_MAP_TYPE_##kind);                                                           \
                __type(key, BYTES_OF(key_type));                                                             \
                __type(value, BYTES_OF(value_type));                                                         \
                __uint(max_entries, 1);                                                                      \
                __uint(map_flags, options);                                                                  \
            });                                                                                              \
    }

RESIZABLE(HASH, struct frontend_key, struct frontend, BPF_F_NO_PREALLOC) frontend_table SEC(".maps");
RESIZABLE(HASH, struct backend_key, struct backend, BPF_F_NO_PREALLOC) backend_table SEC(".maps");
RESIZABLE(HASH, struct member_key, struct member, BPF_F_NO_PREALLOC) member_table SEC(".maps");
RESIZABLE(HASH, __u64, struct service, BPF_F_NO_PREALLOC) service_table SEC(".maps");
RESIZABLE(LRU_HASH, struct affinity_key, struct affinity, 0) affinity_table SEC(".maps");
MAP(LPM_TRIE, struct range_key, __u32, 1 << 20, BPF_F_NO_PREALLOC) ranges SEC(".maps");

// Returns the hash map in a RESIZABLE table, or null while there is none. The verifier turns this lookup into
// a load. The key is a static constant, because the deepest call chain has no stack to spare.
static __always_inline void *inner_map(void *table) {
    static const __u32 slot = 0;
    return bpf_map_lookup_elem(table, &slot);
}

static __always_inline void *lookup_inner(void *table, const void *key) {
    void *map = inner_map(table);
    return map ? bpf_map_lookup_elem(map, key) : NULL;
}
