// The cache of netfilter's verdicts. Once a connection from a client to a backend and port has been accepted,
// the connections that follow shortly after may bypass netfilter.
//
// A verdict's version is a sequence lock. A writer makes it odd with a compare-and-swap, and even again with
// an exchange. A reader loads the version, copies what it needs, and checks that the version is even and
// unchanged, with a barrier on each side of the copy. Nobody waits for this lock: a flow that finds it held
// goes through the stack, as does a flow that finds its set full.
#pragma once

#include "../flow/open.h"
#include "../lib/checked_read.h"
#include "../packet/cpu_cache.h"
#include "../send/next_hop.h"
#include "../service/firewall.h"
#include "../table/index.h"
#include "hop.h"

#define LEASE_REQUEST_INTERVAL (10 * MILLISECONDS)
// An untracked flow's hops are valid until the end of the tick that contains its verdict's expiry plus this
// time.
#define UNTRACKED_GRACE (30 * MILLISECONDS)

// Sets packet->verdict_key for packet->flow, whose requests come in by `ifindex`, and returns the cache set
// for that key.
static __always_inline struct verdict_set *verdicts_for(struct packet *packet, __u32 ifindex) {
    const struct flow *flow = &packet->flow;
    packet->verdict_key = (struct verdict_key){
        .client = flow->client,
        .backend = flow->backend,
        .ifindex = ifindex,
        .backend_port = flow->backend_port,
        .protocol = flow->protocol,
        .masquerades = !!(flow->flags & FLOW_MASQUERADES),
    };
    __u32 index =
        hash_ends(&flow->client, 0, &flow->backend, flow->backend_port, flow->protocol) % VERDICT_SETS;
    return bpf_map_lookup_elem(&verdicts, &index);
}

static __always_inline bool is_for_packet(const struct verdict *verdict, const struct packet *packet) {
    return packet->nanoseconds < verdict->expires &&
           same_words((const __u64 *)&verdict->key, (const __u64 *)&packet->verdict_key,
                      sizeof(verdict->key));
}

// Returns the unexpired verdict for packet->verdict_key, or null. Sets `*version` to the version from before
// the key was compared, for is_unchanged or lock_verdict.
static __always_inline struct verdict *find_verdict(struct verdict_set *set, const struct packet *packet,
                                                    __u32 *version) {
#pragma unroll
    for (int index = 0; index < VERDICT_SET_SIZE; index++) {
        *version = ONCE(set->entries[index].version);
        memory_barrier();
        if (is_for_packet(&set->entries[index], packet))
            return &set->entries[index];
    }
    return NULL;
}

static __always_inline bool is_unchanged(const struct verdict *verdict, __u32 version) {
    memory_barrier();
    return !(version & 1) && ONCE(verdict->version) == version;
}

// Fails if the verdict is locked, or has changed since it had that version.
static __always_inline bool lock_verdict(struct verdict *verdict, __u32 version) {
    return !(version & 1) && __sync_val_compare_and_swap(&verdict->version, version, version + 1) == version;
}

static __always_inline void unlock_verdict(struct verdict *verdict, __u32 version) {
    __sync_lock_test_and_set(&verdict->version, version + 2);
}

// A UDP verdict is usable once the first reply has passed, because most UDP flows have no later request.
// glibc's resolver has one if the first answer arrives before its second query is sent.
static __always_inline enum verdict_stage usable_stage(const struct flow *flow) {
    return flow->protocol == IPPROTO_UDP ? STAGE_LATER_REQUEST : STAGE_ACCEPTED;
}

// Makes the prepared flow the sample flow of a new verdict, if the rules allow caching and the set has an
// expired entry.
__noinline int start_sample(struct packet *packet, struct verdict_set *set, __u32 generation) {
    if (!packet || !set ||
        find_requirements(&packet->decision, REQUIRES(EVERY_CONNECTION) | REQUIRES(EVERY_PACKET)))
        return 0;
    struct verdict *verdict = &set->entries[0];
    if (set->entries[1].expires < set->entries[0].expires)
        verdict = &set->entries[1];
    __u32 version = ONCE(verdict->version);
    memory_barrier();
    if (packet->decision.is_unsure || packet->nanoseconds < verdict->expires ||
        !lock_verdict(verdict, version))
        return 0;
    verdict->generation = generation;
    verdict->expires = packet->nanoseconds + VERDICT_MILLISECONDS * MILLISECONDS;
    verdict->key = packet->verdict_key;
    verdict->sample_port = packet->flow.client_port;
    verdict->stage = STAGE_FIRST_REQUEST;
    unlock_verdict(verdict, version);
    packet->flow.flags |= FLOW_SAMPLE;
    return 0;
}

// Returns the lease if it is valid. The agent polls the rules often enough only while verdicts are in use, so
// a flow that finds the lease expired asks the agent to renew it.
static __always_inline const struct verdict_lease *current_verdict_lease(const struct packet *packet) {
    const struct verdict_lease *lease = only_entry(&verdict_lease);
    if (lease && packet->nanoseconds < ONCE(lease->expires))
        return lease;
    struct shortcut_turns *limits = only_entry(&shortcut_turns);
    if (limits && passes_rate_limit(&limits->lease, packet, LEASE_REQUEST_INTERVAL))
        bpf_ringbuf_output(&lease_requests, &limits->lease, sizeof(limits->lease), 0);
    return NULL;
}

// Makes the prepared flow untracked, with the verdict's hops, if the lease and the verdict hold. Also sets
// packet->hop.
static __always_inline void adopt_verdict(struct __sk_buff *skb, struct packet *packet,
                                          const struct verdict *verdict, __u32 version) {
    const struct verdict_lease *lease = current_verdict_lease(packet);
    if (!lease)
        return;
    struct flow_direction *requests = &packet->new_directions[DIRECTION_REQUESTS];
    struct flow_direction *replies = &packet->new_directions[DIRECTION_REPLIES];
    __u32 tick = ((verdict->expires + UNTRACKED_GRACE) >> TICK_SHIFT) - 1;
    packet->hop = verdict->hops[DIRECTION_REQUESTS];
    packet->hop.length = at_most(packet->hop.length, lease->route_mtu);
    replies->hop = verdict->hops[DIRECTION_REPLIES];
    replies->hop.length = at_most(replies->hop.length, lease->route_mtu);
    replies->seq = verdict->mark;
    __u32 flags = verdict->stage == STAGE_ACCEPTED ? FLOW_LATER_REQUESTS : 0;
    bool holds = is_unchanged(verdict, version) && suits_hop(skb, packet);
    const struct device_link *out = holds ? cached_link(packet, packet->hop.ifindex) : NULL;
    if (!out) {
        replies->hop.ifindex = replies->seq = 0;
        return;
    }
    requests->hop = packet->hop;
    stamp_hop(&requests->hop, &packet->flow, tick);
    stamp_hop(&replies->hop, &packet->flow, tick);
    replies->expected = expected_device(out);
    packet->flow.flags |= flags;
    packet->first_state = STATE_SHORTCUT;
}

static __always_inline bool may_have_verdict(const struct packet *packet) {
    return HAS_CONNTRACK && packet->decision.way == WAY_TC && !packet->decision.is_unsure &&
           packet->flow.protocol != IPPROTO_SCTP &&
           bpf_ntohs(packet->flow.client_port) >= VERDICT_FIRST_PORT && is_plain(packet) &&
           !(packet->device.flags & (DEVICE_FLAG_FOREIGN_PROGRAMS | DEVICE_FLAG_UNHOOKED)) &&
           configured(CONFIG_SHORTCUTS);
}

// Lets a prepared flow on PATH_STACK use a cached verdict, or become the sample flow for one. Its way was
// chosen by the analysis of `generation` or by a later one.
static __always_inline void consult_verdicts(struct __sk_buff *skb, struct packet *packet, __u32 generation) {
    struct verdict_set *set = may_have_verdict(packet) ? verdicts_for(packet, packet->device.ifindex) : NULL;
    if (!set)
        return;
    __u32 version = 0;
    const struct verdict *verdict = find_verdict(set, packet, &version);
    if (!verdict)
        start_sample(packet, set, generation);
    else if (verdict->stage >= usable_stage(&packet->flow) && verdict->generation == generation)
        adopt_verdict(skb, packet, verdict, version);
}
