// Reading a value from a hash map that may change during the read.
//
// The kernel hands a replaced or deleted element to the next write at once, and that write does not order its
// stores. So a reader's copy can be a mix of two values, even if it starts with the right key. However, the
// kernel links an element only after filling it, with a release store, so the element that a lookup finds was
// complete at that moment.
//
// The reader therefore copies the value, completes those loads with a barrier, and looks the key up again. It
// accepts the copy if the copy starts with the key and equals the value that the second lookup found. A mixed
// copy could pass only if that element were also recycled during the comparison, and were mixed into exactly
// the same bytes.
#pragma once

#include "common.h"

#define READ_ATTEMPTS 3

// Compares one word at a time. Otherwise the compiler would load all the words first and spill them to the
// stack, which is scarce.
static __always_inline bool same_words(const void *a, const void *b, __u32 bytes) {
    __u64 difference = 0;
#pragma unroll
    for (__u32 word = 0; word < bytes / sizeof(__u64); word++) {
        difference |= ((const volatile __u64 *)a)[word] ^ ((const volatile __u64 *)b)[word];
        OPAQUE(difference);
    }
    return difference == 0;
}

// To replace an element, the kernel adds the new one at the front of its bucket and then unlinks the old one.
// A lookup that has passed the front but not yet reached the old element finds neither, so a miss is checked
// a second time.
static __always_inline void *lookup_twice(void *map, const void *key) {
    void *value = bpf_map_lookup_elem(map, key);
    return value ? value : bpf_map_lookup_elem(map, key);
}

// Evaluates `take` to copy the value and then `is_confirmed` to check the copy, and retries a few times. Both
// expressions refer to the map's value as `live`. The result is whether a copy was confirmed.
#define READ_UNTIL_CONFIRMED(map, key_pointer, live, take, is_confirmed)                                     \
    ({                                                                                                       \
        bool found_ = false;                                                                                 \
        _Pragma("nounroll") for (int attempt_ = 0; attempt_ < READ_ATTEMPTS && !found_; attempt_++) {        \
            (live) = lookup_twice(map, key_pointer);                                                         \
            if (!(live))                                                                                     \
                break;                                                                                       \
            take;                                                                                            \
            memory_barrier();                                                                                \
            (live) = bpf_map_lookup_elem(map, key_pointer);                                                  \
            found_ = (live) && (is_confirmed);                                                               \
        }                                                                                                    \
        found_;                                                                                              \
    })

// Copies the value for `key_pointer` to `*copy`, and yields whether there is one. Only the first `bytes` are
// checked, so that counters which the programs update can be left out. `map` is a pointer, and null is
// treated as an empty map.
#define READ_CHECKED_PREFIX(map, key_pointer, copy, bytes)                                                   \
    ({                                                                                                       \
        void *map_ = (map);                                                                                  \
        const __typeof__(*(copy)) *live_ = NULL;                                                             \
        map_ &&READ_UNTIL_CONFIRMED(map_, key_pointer, live_, *(copy) = *live_,                              \
                                    same_words((copy), (key_pointer), sizeof(*(key_pointer))) &&             \
                                        same_words((copy), live_, bytes));                                   \
    })

#define READ_CHECKED(map, key_pointer, copy) READ_CHECKED_PREFIX(map, key_pointer, copy, sizeof(*(copy)))
