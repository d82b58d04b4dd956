// Reading a hash map that changes under the reader.
//
// The kernel hands a replaced or deleted element to the next write at once, so a value can turn into another
// key's while it is being read. Each value therefore starts with its key: copy it, then see that the key is
// still there. A writer overwrites the key first.
#pragma once

#include "common.h"

#define READ_ATTEMPTS 3

static __always_inline bool same_words(const __u64 *a, const __u64 *b, __u32 bytes) {
    __u64 difference = 0;
#pragma unroll
    for (__u32 word = 0; word < bytes / sizeof(__u64); word++)
        difference |= a[word] ^ b[word];
    return difference == 0;
}

// A replacement goes in at the front of its bucket, and then the old element leaves. A lookup that is between
// the two finds neither, so a miss is believed only the second time.
static __always_inline void *look_twice(void *map, const void *key) {
    void *value = bpf_map_lookup_elem(map, key);
    return value ? value : bpf_map_lookup_elem(map, key);
}

// Copies the value of `key_pointer` to `*copy`, and says whether there is one.
#define READ_CHECKED(map, key_pointer, copy)                                                                 \
    ({                                                                                                       \
        bool found_ = false;                                                                                 \
        _Pragma("nounroll") for (int attempt_ = 0; attempt_ < READ_ATTEMPTS && !found_; attempt_++) {        \
            const __typeof__(*(copy)) *live_ = look_twice(&(map), key_pointer);                              \
            if (!live_)                                                                                      \
                break;                                                                                       \
            *(copy) = *live_;                                                                                \
            COMPILER_BARRIER();                                                                              \
            found_ = same_words((const __u64 *)live_, (const __u64 *)(key_pointer), sizeof(*(key_pointer))); \
        }                                                                                                    \
        found_;                                                                                              \
    })
