// Counting how each backend's handshakes end. No packet's fate depends on these counts.
//
// The table has a fixed size, and forgets the backends that were used least recently. Only members get an
// entry, so no client can fill it with made-up keys. The totals are atomic. The other fields are not, and a
// race between two CPUs at worst leaves one handshake out of the recent history.
#pragma once

#include "../lib/common.h"
#include "member.h"

#define RECENT_MASK ((1ULL << EVIDENCE_RECENT_HANDSHAKES * EVIDENCE_RESULT_BITS) - 1)
#define LAST_THREE_MASK ((1ULL << 3 * EVIDENCE_RESULT_BITS) - 1)
#define THREE_ANSWERS (LAST_THREE_MASK / RESULT_MASK * HANDSHAKE_ANSWERED)
#define RESULT_MASK ((1U << EVIDENCE_RESULT_BITS) - 1)

// Returns null if the flow's backend is no longer a member. The agent writes each member without an id, so a
// pod that gets a removed backend's address does not inherit its evidence.
static __always_inline struct evidence *evidence_of(const struct flow *flow) {
    static const struct evidence none = {};
    struct member *member = live_member(flow->service_id, &flow->backend, flow->backend_port);
    if (!member)
        return NULL;
    if (UNLIKELY(!ONCE(member->evidence_id)))
        __sync_val_compare_and_swap(&member->evidence_id, 0, bpf_get_prandom_u32() | 1);
    struct evidence_key key = {.service_id = flow->service_id,
                               .address = flow->backend,
                               .port = member->key.port,
                               .id = ONCE(member->evidence_id)};
    struct evidence *found = bpf_map_lookup_elem(&evidence, &key);
    if (found)
        return found;
    bpf_map_update_elem(&evidence, &key, &none, BPF_NOEXIST);
    return bpf_map_lookup_elem(&evidence, &key);
}

static __always_inline __u64 source_bit(__u32 source) {
    return 1ULL << source % 64;
}

static __always_inline void add_to_recent(struct evidence *entry, enum handshake result, __u32 now) {
    __u32 last =
        entry->answered_second > entry->failed_second ? entry->answered_second : entry->failed_second;
    if ((__s32)(now - last) > EVIDENCE_RECENT_SECONDS) {
        entry->recent = 0;
        entry->smoothed_microseconds = 0;
        entry->source_failures = 0;
        entry->answered_sources = 0;
    }
    entry->recent = (entry->recent << EVIDENCE_RESULT_BITS | result) & RECENT_MASK;
}

// `microseconds` is 0 if the handshake's duration is unknown.
__noinline int record_answer(const struct flow *flow, __u32 source, __u32 now, __u32 microseconds) {
    struct evidence *entry = flow ? evidence_of(flow) : NULL;
    if (!entry)
        return 0;
    add_to_recent(entry, HANDSHAKE_ANSWERED, now);
    __u64 smoothed = entry->smoothed_microseconds;
    __u64 took = microseconds ? microseconds : smoothed;
    entry->smoothed_microseconds = smoothed ? (7 * smoothed + took + 4) / 8 : took;
    entry->answered_second = now;
    entry->answered_sources |= source_bit(source);
    __sync_fetch_and_add(&entry->answered, 1);
    __sync_fetch_and_add(&entry->handshake_microseconds, took);
    if (entry->source_failures && entry->source == source) {
        entry->source_failures = 0;
        entry->fails_answered = true;
    } else if (entry->source_failures) {
        entry->answers_others = true;
    }
    if ((entry->recent & LAST_THREE_MASK) == THREE_ANSWERS)
        entry->fails_answered = false;
    return 0;
}

__noinline int record_failure(const struct flow *flow, __u32 source, __u32 now, enum handshake result) {
    struct evidence *entry = flow ? evidence_of(flow) : NULL;
    if (!entry)
        return 0;
    add_to_recent(entry, result, now);
    if ((entry->recent >> EVIDENCE_RESULT_BITS & RESULT_MASK) <= HANDSHAKE_ANSWERED)
        entry->failing_since = flow->created;
    entry->failed_second = now;
    if (entry->answered_sources & source_bit(source))
        entry->fails_answered = true;
    if (!entry->source_failures || entry->source != source) {
        entry->source = source;
        entry->source_failures = 0;
        entry->answers_others = false;
    }
    entry->source_failures++;
    entry->client = flow->client;
    if (result == HANDSHAKE_REFUSED)
        __sync_fetch_and_add(&entry->refused, 1);
    else
        __sync_fetch_and_add(&entry->unanswered, 1);
    return 0;
}

__noinline int record_icmp_error(const struct flow *flow) {
    struct evidence *entry = flow ? evidence_of(flow) : NULL;
    if (entry)
        __sync_fetch_and_add(&entry->icmp_errors, 1);
    return 0;
}
