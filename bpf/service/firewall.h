// Which way the node's firewall needs a flow to take, by the agent's reading of its rules.
#pragma once

#include "frontend.h"

#define DEMANDS(name) (1U << DEMAND_##name)
// These matter only to a flow that goes through conntrack.
#define ENTRY_DEMANDS (DEMANDS(MASQUERADE) | DEMANDS(MAY_MASQUERADE) | DEMANDS(NO_ENTRY) | DEMANDS(OWN_ENTRY))

#ifdef WITH_CONNTRACK
#define HAS_CONNTRACK true
#else
#define HAS_CONNTRACK false
#endif

static __always_inline const struct reading *reading_of(__u32 generation) {
    __u32 slot = generation & 1;
    return bpf_map_lookup_elem(&readings, &slot);
}

static __always_inline __u32 current_generation(void) {
    const struct firewall_lease *lease = only_entry(&firewall_lease);
    return lease ? ONCE(lease->generation) : 0;
}

static __always_inline const struct reading *current_reading(void) {
    return reading_of(current_generation());
}

static __always_inline bool reading_says(enum reading_flag flag) {
    const struct reading *reading = current_reading();
    return reading && (reading->flags & flag);
}

// False while the agent is away or behind. The rules may then be others than it has read.
static __always_inline bool reading_is_current(void) {
    const struct firewall_lease *lease = only_entry(&firewall_lease);
    return lease && bpf_ktime_get_coarse_ns() < ONCE(lease->expires);
}

// The kernel lets a program make entries only for TCP and UDP.
static __always_inline bool conntrack_translates(const struct address *family, __u8 protocol) {
    return HAS_CONNTRACK && protocol != IPPROTO_SCTP &&
           reading_says(is_v4(family) ? READING_TRANSLATES_V4 : READING_TRANSLATES_V6);
}

static __always_inline __u32 region_device(const struct device_link *link) {
    return link->kind == DEVICE_POD && !is_bridge_port(link) ? REGION_DEVICE_POD : link->routed_ifindex;
}

static __always_inline bool has_number(const struct number_range *range, __u32 number) {
    return number - range->first <= range->last - range->first;
}

static __always_inline bool has_address(const struct address_range *range, const struct address *address) {
    __u64 high = bpf_be64_to_cpu(address->halves[0]);
    __u64 low = bpf_be64_to_cpu(address->halves[1]);
    return (high > range->first[0] || (high == range->first[0] && low >= range->first[1])) &&
           (high < range->last[0] || (high == range->last[0] && low <= range->last[1]));
}

static __always_inline bool has_answer(__u8 answers, bool answer) {
    return answers & (answer ? REGION_ANSWER_YES : REGION_ANSWER_NO);
}

static __always_inline bool has_locality(__u8 answers, const struct address *address) {
    return answers == (REGION_ANSWER_NO | REGION_ANSWER_YES) ||
           has_answer(answers, is_local_address(address));
}

static __always_inline __u8 region_protocol(__u8 protocol) {
    if (protocol == IPPROTO_TCP)
        return REGION_PROTOCOL_TCP;
    return protocol == IPPROTO_UDP ? REGION_PROTOCOL_UDP : REGION_PROTOCOL_SCTP;
}

// Returns whether there are more regions.
__noinline int consider_region(struct decision *decision, __u32 generation, __u64 index, __u32 wanted) {
    const struct reading *reading = reading_of(generation);
    OPAQUE(index);
    if (!decision || !reading || index >= READING_REGIONS || index >= reading->count)
        return false;
    const struct question *question = &decision->question;
    const struct region *region = &reading->regions[index];
    if (((wanted & ~decision->demands) >> region->demand & 1) &&
        has_number(&region->frontend_port, bpf_ntohs(question->port)) &&
        has_number(&region->backend_port, bpf_ntohs(decision->backend.port)) &&
        has_number(&region->device, question->device) &&
        has_answer(region->masquerades, decision->masquerades) &&
        has_answer(region->by_root, question->by_root) &&
        (region->protocols & region_protocol(question->protocol)) &&
        has_address(&region->frontend, &question->destination) &&
        has_address(&region->backend, &decision->backend.address) &&
        has_address(&region->client, &question->client) &&
        has_locality(region->frontend_is_local, &question->destination) &&
        has_locality(region->backend_is_local, &decision->backend.address)) {
        __u64 demand = ONCE(region->demand);
        decision->demands |= 1U << demand;
        OPAQUE(demand);
        if (demand < sizeof(decision->regions))
            decision->regions[demand] = index;
    }
    return true;
}

// Adds those of the wanted demands that hold for the decision's flow to decision->demands.
__noinline int search_regions(struct decision *decision, __u32 wanted) {
    const struct firewall_lease *lease = only_entry(&firewall_lease);
    if (!decision || !lease)
        return 0;
    __u32 generation = ONCE(lease->generation);
    memory_barrier();
#pragma nounroll
    for (__u32 index = 0; index < READING_REGIONS; index++)
        if (!consider_region(decision, generation, index, wanted))
            break;
    memory_barrier();
    // The agent may have begun to write over that reading.
    decision->is_unsure |= ONCE(lease->generation) != generation;
    return 0;
}

// The same, and without a call on a node that has no such region. Returns the wanted demands that hold.
static __always_inline __u32 find_demands(struct decision *decision, __u32 wanted) {
    const struct reading *reading = current_reading();
    bool from_node = decision->question.device == REGION_DEVICE_NODE;
    if (reading && (wanted & (from_node ? reading->node_demands : reading->forwarded_demands)))
        search_regions(decision, wanted);
    return decision->demands & wanted;
}

// Whether the CNI might masquerade the flow, which it can do only if the kernel forwards it.
static __always_inline bool may_leave_cluster(const struct decision *decision) {
    const struct pod_range *pods = pod_range_of(&decision->backend.address);
    return !decision->masquerades && !(decision->backend.flags & BACKEND_ON_NODE) &&
           !(pods && in_pod_range(pods, &decision->backend.address));
}

// Where the rules leave it open, only traffic that leaves the cluster is taken to be masqueraded.
static __always_inline bool cni_masquerades(const struct decision *decision) {
    return (decision->demands & DEMANDS(MASQUERADE)) ||
           ((decision->demands & DEMANDS(MAY_MASQUERADE)) && may_leave_cluster(decision));
}

static __always_inline enum way way_of_forwarded_flow(struct decision *decision, bool prefers_conntrack) {
    const struct question *question = &decision->question;
    // kube-proxy holds a client against the source ranges before any NAT.
    bool is_barred = decision->outcome == OUTCOME_DROP && decision->reason == DROP_SOURCE_RANGE;
    __u32 demands = find_demands(decision, (is_barred ? 0 : DEMANDS(DIVERTED)) | DEMANDS(UNTRANSLATED) |
                                               DEMANDS(CONNTRACK));
    decision->is_unsure |= !reading_is_current();
    if (!demands && !decision->is_unsure && !prefers_conntrack)
        return WAY_TC;
    demands |= find_demands(decision, ENTRY_DEMANDS);
    bool translates =
        conntrack_translates(&question->destination, question->protocol) && !(demands & DEMANDS(NO_ENTRY));
    // Conntrack's way is as exact as leaving the flow untranslated, and still serves it if that rule has
    // gone.
    if ((demands & DEMANDS(DIVERTED)) ||
        ((demands & DEMANDS(UNTRANSLATED)) && !(decision->is_unsure && translates)))
        return WAY_NETFILTER;
    if (demands & DEMANDS(CONNTRACK))
        return translates ? WAY_CONNTRACK : WAY_CLOSED;
    bool is_guess = (demands & (DEMANDS(MASQUERADE) | DEMANDS(MAY_MASQUERADE))) == DEMANDS(MAY_MASQUERADE);
    return translates && !is_guess && !(demands & DEMANDS(OWN_ENTRY)) ? WAY_CONNTRACK : WAY_TC;
}

// After find_demands. No entry can lead from the node to itself, or from its loopback address to elsewhere.
static __always_inline bool node_can_use_conntrack(const struct decision *decision) {
    const struct question *question = &decision->question;
    return !(decision->demands & DEMANDS(NO_ENTRY)) &&
           conntrack_translates(&question->destination, question->protocol) &&
           !is_v4_loopback(&question->destination) && !is_local_address(&decision->backend.address);
}

// After find_demands, for a flow that conntrack tracks.
static __always_inline enum way way_of_node_flow(const struct decision *decision) {
    if (((decision->demands & DEMANDS(CONNTRACK)) || !reading_is_current()) &&
        node_can_use_conntrack(decision))
        return WAY_CONNTRACK;
    return decision->demands & (DEMANDS(CLOSED) | DEMANDS(CLOSED_OPEN)) ? WAY_CLOSED : WAY_TC;
}

// After choose_way, for the node's TCP. A socket hook hides the frontend from every rule, so without a
// current reading it serves only the flows for which the last one found fault with tc.
static __always_inline bool suits_socket_hook(const struct decision *decision) {
    return !(decision->demands & DEMANDS(NO_SOCKET)) && (decision->demands || !decision->is_unsure);
}

// For a frontend's new flow, after `decide`. With `prefers_conntrack`, it takes that way wherever it is
// exact.
__noinline int choose_way(struct decision *decision, bool prefers_conntrack) {
    if (!decision)
        return WAY_CLOSED;
    if (decision->outcome != OUTCOME_TRANSLATE) // Only the regions that name no backend apply.
        decision->backend = (struct backend){};
    decision->demands = 0;
    decision->is_unsure = false;
    if (decision->question.device != REGION_DEVICE_NODE)
        return decision->way = way_of_forwarded_flow(decision, prefers_conntrack);
    bool is_untranslated = find_demands(decision, ~0U) & DEMANDS(UNTRANSLATED);
    decision->way = is_untranslated ? WAY_NETFILTER : way_of_node_flow(decision);
    // Without conntrack there is no more careful way: tc would hide the backend.
    decision->is_unsure |= !reading_is_current() &&
                           conntrack_translates(&decision->question.destination, decision->question.protocol);
    return decision->way;
}
