// Reading a hash map that changes under the reader.
//
// The kernel hands a replaced or deleted element to the next write at once, and that write does not order its
// stores. So a copy can be a mix of two values, even if it starts with the right key. But the kernel links an
// element only after it has filled it, with a release, so what a lookup finds was whole at that moment. The
// reader therefore copies the value, waits for those loads with a barrier, and looks the key up again. It
// accepts the copy if it starts with the key and equals what the second lookup found. A mixed copy could pass
// only if that element were recycled as well during the comparison, and mixed into the very same bytes.
#pragma once

#include "common.h"

#define READ_ATTEMPTS 3

// A word at a time, or the compiler would keep them all in registers and spill those to the scarce stack.
static __always_inline bool same_words(const void *a, const void *b, __u32 bytes) {
    __u64 difference = 0;
#pragma unroll
    for (__u32 word = 0; word < bytes / sizeof(__u64); word++) {
        difference |= ((const volatile __u64 *)a)[word] ^ ((const volatile __u64 *)b)[word];
        OPAQUE(difference);
    }
    return difference == 0;
}

// A replacement goes in at the front of its bucket, and then the old element leaves. A lookup that is between
// the two finds neither, so a miss is believed only the second time.
static __always_inline void *lookup_twice(void *map, const void *key) {
    void *value = bpf_map_lookup_elem(map, key);
    return value ? value : bpf_map_lookup_elem(map, key);
}

// Runs `take` and then tests `is_confirmed`, which both see the value as `live`, until a copy is confirmed.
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

// Copies the value of `key_pointer` to `*copy`, and says whether there is one. Only the first `bytes` are
// checked, which leaves out what the programs count. `map` is a pointer, and null stands for an empty map.
#define READ_CHECKED_PREFIX(map, key_pointer, copy, bytes)                                                   \
    ({                                                                                                       \
        void *map_ = (map);                                                                                  \
        const __typeof__(*(copy)) *live_ = NULL;                                                             \
        map_ &&READ_UNTIL_CONFIRMED(map_, key_pointer, live_, *(copy) = *live_,                              \
                                    same_words((copy), (key_pointer), sizeof(*(key_pointer))) &&             \
                                        same_words((copy), live_, bytes));                                   \
    })

#define READ_CHECKED(map, key_pointer, copy) READ_CHECKED_PREFIX(map, key_pointer, copy, sizeof(*(copy)))
