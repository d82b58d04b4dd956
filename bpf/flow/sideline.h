// Outlier detection: sidelining a backend that does not answer, before the API server reports it.
//
// A repeated SYN that has had no reply goes to another backend. That counts as a failure of the first backend
// only once the client has finished its handshake with the second. A SYN that is forged, abandoned or
// forbidden by a policy never gets that far.
#pragma once

#include "../lib/checked_read.h"
#include "../service/balance.h"
#include "../service/frontend.h"
#include "../service/member.h"
#include "../table/find.h"

#define FAILURES_TO_SIDELINE 3
#define FIRST_SIDELINE_SECONDS 2

// A SYN that is repeated within the second in which its flow began does not indicate a timeout.
static __always_inline bool went_unanswered(const struct packet *packet) {
    return (packet->flow.flags & FLOW_SIDELINES) && !(packet->handle.status & STATE_ANSWERED) &&
           packet->now != packet->flow.created;
}

static __always_inline __u32 flow_id(const struct packet *packet) {
    return hash_of(&packet->flow, FLOW_HAS_ORIGINAL) + packet->flow.created;
}

// Records the silent backend for packet->flow, which has just been opened with another backend.
__noinline int record_first_attempt(const struct packet *packet) {
    if (!packet)
        return 0;
    __u32 id = flow_id(packet);
    struct first_attempt first_attempt = {.flow_id = id, .backend = packet->silent_backend};
    count_event(EVENT_SYN_REDIRECTED);
    return (int)bpf_map_update_elem(&suspects, &id, &first_attempt, BPF_ANY);
}

__noinline int is_slot_sidelined(struct decision *decision, __u32 slot) {
    if (!decision || !read_slot(decision, slot))
        return true;
    const struct member *member =
        live_member(decision->frontend.service_id, &decision->backend.address, decision->backend.port);
    return member && member->stats.sidelined_until;
}

struct sideline_tally {
    __u32 sidelined;
};

static long count_sidelined(__u32 slot, struct sideline_tally *tally) {
    struct packet *packet = only_entry(&workspace);
    if (packet)
        tally->sidelined += is_slot_sidelined(&packet->decision, slot);
    return 0;
}

// Whether at most half of the set would be sidelined with one more backend. The set is counted each time,
// because a running total would not survive the agent's updates, and this is rare.
static __always_inline bool can_sideline_another(struct decision *decision, bool local) {
    struct sideline_tally tally = {};
    decision->uses_local_set = local;
    __u32 count = chosen_set(decision)->count;
    bpf_loop(count, count_sidelined, &tally, 0);
    return (tally.sidelined + 1) * 2 <= count;
}

static __always_inline struct member *silent_backend_of(__u32 id) {
    __u64 key = id;
    struct first_attempt first_attempt = {};
    // The map's key is the low half of `key`. READ_CHECKED compares whole 64-bit words.
    return READ_CHECKED(&suspects, &key, &first_attempt)
               ? live_member(first_attempt.backend.service_id, &first_attempt.backend.address,
                             first_attempt.backend.port)
               : NULL;
}

// Counts a failure against the first backend of a flow with FLOW_SECOND_CHOICE that has just been
// established, and sidelines that backend after enough failures. The flow's query must be in
// packet->decision.
__noinline int count_failure(struct packet *packet) {
    struct member *member = packet ? silent_backend_of(flow_id(packet)) : NULL;
    if (!member || member->stats.sidelined_until || ++member->stats.failures < FAILURES_TO_SIDELINE)
        return 0;
    struct decision *decision = &packet->decision;
    if (!find_frontend(decision) || !can_sideline_another(decision, false) ||
        ((member->flags & BACKEND_IN_LOCAL_SET) && decision->frontend.local.id &&
         !can_sideline_another(decision, true))) {
        member->stats.failures = 0;
        return 0;
    }
    member->stats.back_off = FIRST_SIDELINE_SECONDS;
    member->stats.sidelined_until = packet->now + FIRST_SIDELINE_SECONDS;
    count_event(EVENT_BACKEND_SIDELINED);
    return 0;
}

// Called for a backend's first reply in a flow with FLOW_SIDELINES. It also ends a sideline.
__noinline int reset_failures(const struct packet *packet) {
    if (!packet)
        return 0;
    struct member *member =
        live_member(packet->flow.service_id, &packet->ip.key.source, packet->ip.key.source_port);
    if (member && (member->stats.failures || member->stats.sidelined_until)) {
        member->stats.failures = 0;
        member->stats.sidelined_until = 0;
    }
    return 0;
}
