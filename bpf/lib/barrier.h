// Memory ordering for the lock-free protocols, also on weakly ordered CPUs such as arm64.
//
// BPF on Linux 6.1 has no acquire load, release store or fence. An atomic exchange and a successful
// compare-and-swap are fully ordered, though. So writers publish with one of those, and readers get a fence
// from an exchange on their own stack. An atomic add whose result is unused orders nothing.
#pragma once

#include <linux/types.h>
#include <stdbool.h>

#include <bpf/bpf_helpers.h>

#define ONCE(field) (*(volatile __typeof__(field) *)&(field))
#define COMPILER_BARRIER() asm volatile("" ::: "memory")

// The agent sets this on x86, where the CPU never reorders two loads or two stores.
const volatile bool cpu_keeps_order SEC(".rodata.order") = false;

// Like memory_barrier, but also orders an earlier store before a later load, which even x86 does not
// guarantee.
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
