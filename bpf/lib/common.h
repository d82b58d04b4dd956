// Small tools that every step uses.
//
// The verifier checks a function that is not static only once, apart from its callers, which keeps loading
// quick. In return, such a function must check its pointer arguments for null and must return an int.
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

// What a step returns. NEXT and DROP are tc verdicts. NEXT equals TCX_NEXT, so other tools' tc programs still
// run after veer's. The other values never reach the kernel. CONTINUE means that the hook goes on to its next
// step.
#define NEXT TC_ACT_UNSPEC
#define DROP TC_ACT_SHOT
#define CONTINUE (-2)
// The hook must send the packet to packet->hop.
#define SHORTCUT (-9)
// Another CPU has changed the flow, so the caller must look it up again.
#define RACED (-3)
// The hook must refuse the packet, for the reason in packet->decision.
#define REFUSE (-4)
// The packet is for a frontend, but a netfilter rule comes first, so the hooks must leave it unchanged.
#define LEAVE (-6)
// The packet's flow must end, so that the packet can open another.
#define RESTART (-10)
// The packet must come again, through the backlog.
#define REQUEUE (-13)
// The packet came through the tunnel. The hook must send it back, or the answer that it has been turned into.
#define DECLINE (-11)
#define ANSWER (-12)

// Keeps rare code out of the cache lines of the usual path.
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

// Hides what the compiler knows about a value, so that it keeps a bounds check that the verifier needs.
#define OPAQUE(value) asm volatile("" : "+r"(value))

// For a function that uses its context argument in only one of the two objects. In the other, the compiler
// would stop passing the argument, and the verifier would reject the call.
#define KEEP_ARGUMENT(context) asm volatile("" : : "r"(context))

// Whether a 64-bit length is between 1 and `limit`. The verifier of Linux 6.1 learns no lower bound from a
// test for zero, so the comparison is with a 1 that the compiler cannot see.
#define IS_USABLE_LENGTH(length, limit)                                                                      \
    ({                                                                                                       \
        __u64 one_ = 1;                                                                                      \
        OPAQUE(one_);                                                                                        \
        OPAQUE(length);                                                                                      \
        (length) >= one_ && (length) <= (limit);                                                             \
    })

static __always_inline bool configured(enum config_flag flag) {
    const struct config *settings = only_entry(&config);
    return settings && (settings->flags & flag);
}

// Set by the agent before it loads the programs.
const volatile __u8 attached_as SEC(".rodata.attach") = HOOKS_TCX;

// During a move between tcx and clsact, or an upgrade from layout 1, a device has two sets of hooks. Only the
// set that the config names may act.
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

// One step of a multiplicative hash. Only the high half of the result is well mixed.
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

// Sets `reversed` to the tuple of a reply to `key`.
static __always_inline void reverse_key(struct flow_key *reversed, const struct flow_key *key, __u8 side) {
    reversed->source = key->destination;
    reversed->destination = key->source;
    reversed->source_port = key->destination_port;
    reversed->destination_port = key->source_port;
    reversed->protocol = key->protocol;
    reversed->side = side;
    reversed->spare = 0;
}
