// Ordering for the lock-free protocols, on every CPU.
//
// Linux 6.1 has no acquire load, release store or fence in BPF. An atomic exchange or a successful
// compare-and-swap is fully ordered, though, so writers publish with those, and readers fence with an
// exchange on their own stack. An atomic add whose result is unused orders nothing.
#pragma once

#include <linux/types.h>
#include <stdbool.h>

#include <bpf/bpf_helpers.h>

#define ONCE(field) (*(volatile __typeof__(field) *)&(field))
#define COMPILER_BARRIER() asm volatile("" ::: "memory")

// The agent sets this on x86, which keeps loads in order and stores in order by itself.
const volatile bool cpu_keeps_order SEC(".rodata.order") = false;

// Orders an earlier store before a later load too, which no CPU does by itself.
static __always_inline void full_barrier(void) {
    __u64 word = 0;
    COMPILER_BARRIER();
    __sync_lock_test_and_set(&word, 0);
    COMPILER_BARRIER();
}

// Orders earlier loads before later loads, and earlier stores before later stores.
static __always_inline void memory_barrier(void) {
    COMPILER_BARRIER();
    if (!cpu_keeps_order)
        full_barrier();
}
