// Small tools that every step uses.
//
// A function that is not static is verified once, on its own, which keeps loading quick. The price is that it
// must check its pointer arguments for null, and must return an int.
#pragma once

#include "barrier.h"
#include "maps.h"

#include <bpf/bpf_endian.h>
#include <linux/errno.h>
#include <linux/in.h>
#include <linux/pkt_cls.h>
#include <stdbool.h>
#include <stddef.h>

#define NANOSECONDS 1000000000ULL
#define LOOPBACK_IFINDEX 1

#ifdef WITH_CONNTRACK
#define HAS_CONNTRACK true
#else
#define HAS_CONNTRACK false
#endif

// Verdicts of a step. NEXT is TCX_NEXT too: whatever we did, later tc programs still run.
#define NEXT TC_ACT_UNSPEC
#define DROP TC_ACT_SHOT
#define CONTINUE (-2)
// The hook is to send the packet to packet->hop.
#define SHORTCUT (-9)
// Another CPU has changed the flow, which is to be found again.
#define RACED (-3)
// The hook is to refuse the packet, for the reason in packet->decision.
#define REFUSE (-4)
// The packet is for a frontend, but a netfilter rule comes first, so no hook is to touch it.
#define LEAVE (-6)

// Keeps rare code out of the cache lines of the usual path.
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

// Hides what the compiler knows of a value, so that it keeps a bounds check that the verifier needs.
#define OPAQUE(value) asm volatile("" : "+r"(value))

// For a function that does not use its context in every build. The compiler would stop passing it, which the
// verifier refuses.
#define KEEP_ARGUMENT(context) asm volatile("" : : "r"(context))

// Whether a 64-bit length is from 1 to `limit`. Linux 6.1 learns nothing from "not 0", hence the hidden 1.
#define IS_USABLE_LENGTH(length, limit)                                                                      \
    ({                                                                                                       \
        __u64 one_ = 1;                                                                                      \
        OPAQUE(one_);                                                                                        \
        OPAQUE(length);                                                                                      \
        (length) >= one_ && (length) <= (limit);                                                             \
    })

static __always_inline void *only_entry(void *array) {
    __u32 first = 0;
    return bpf_map_lookup_elem(array, &first);
}

static __always_inline bool configured(enum config_flag flag) {
    const struct config *settings = only_entry(&config);
    return settings && (settings->flags & flag);
}

// Set by the agent before it loads the programs.
const volatile __u8 attached_as SEC(".rodata.attach") = HOOKS_TCX;

// While the hooks move between tcx and clsact, or from layout 1, a device has two, and only one may act.
static __always_inline bool is_in_service(void) {
    const struct config *settings = only_entry(&config);
    return settings && settings->hooks_in_service == attached_as;
}

static __always_inline __u32 current_epoch(void) {
    const struct config *settings = only_entry(&config);
    return settings ? ONCE(settings->epoch) : 0;
}

static __always_inline __u32 now_seconds(void) {
    return bpf_ktime_get_coarse_ns() / NANOSECONDS;
}

static __always_inline void increment_counter(void *counters, __u32 slot) {
    __u64 *counter = bpf_map_lookup_elem(counters, &slot);
    if (counter)
        *counter += 1;
}

static __always_inline void count_event(enum event event) {
    increment_counter(&events, event);
}

static __always_inline __u32 at_most(__u32 value, __u32 limit) {
    return value < limit ? value : limit;
}

static __always_inline __u32 random_below(__u32 limit) {
    return (__u64)bpf_get_prandom_u32() * limit >> 32;
}

// One step of a hash whose result is its high half.
static __always_inline __u64 mix(__u64 hash, __u64 word) {
    return (hash ^ hash >> 32 ^ word) * 0x9e3779b97f4a7c15ULL;
}

static __always_inline bool is_v4(const struct address *address) {
    return address->halves[0] == 0 && address->words[2] == bpf_htonl(0xffff);
}

static __always_inline void set_v4(struct address *address, __be32 value) {
    address->halves[0] = 0;
    address->words[2] = bpf_htonl(0xffff);
    address->words[3] = value;
}

static __always_inline bool same_address(const struct address *a, const struct address *b) {
    return a->halves[1] == b->halves[1] && a->halves[0] == b->halves[0];
}

static __always_inline bool is_v4_loopback(const struct address *address) {
    return is_v4(address) && bpf_ntohl(address->words[3]) >> 24 == 127;
}

// The tuple of a packet that answers one with `key`.
static __always_inline void reverse_key(struct flow_key *reversed, const struct flow_key *key, __u8 side) {
    reversed->source = key->destination;
    reversed->destination = key->source;
    reversed->source_port = key->destination_port;
    reversed->destination_port = key->source_port;
    reversed->protocol = key->protocol;
    reversed->side = side;
    reversed->spare = 0;
}
