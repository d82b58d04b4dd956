// Declaring a map, and reading one that has a single entry.
#pragma once

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

// A macro argument that names a type cannot take parentheses.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define MAP(kind, key_type, value_type, size, options)                                                       \
    struct {                                                                                                 \
        __uint(type, BPF_MAP_TYPE_##kind);                                                                   \
        __type(key, key_type);                                                                               \
        __type(value, value_type);                                                                           \
        __uint(max_entries, size);                                                                           \
        __uint(map_flags, options);                                                                          \
    }
// NOLINTEND(bugprone-macro-parentheses)

static __always_inline void *only_entry(void *array) {
    __u32 first = 0;
    return bpf_map_lookup_elem(array, &first);
}
