// Which way the node's firewall needs a flow to take, by the agent's reading of its rules.
#pragma once

#include "../lib/node.h"

#define REQUIRES(name) (1U << REQUIREMENT_##name)
// These matter only to a flow that goes through conntrack.
#define ENTRY_REQUIRES                                                                                       \
    (REQUIRES(MASQUERADE) | REQUIRES(MAY_MASQUERADE) | REQUIRES(NO_ENTRY) | REQUIRES(OWN_ENTRY))

static __always_inline const struct analysis *analysis_of(__u32 generation) {
    __u32 slot = generation & 1;
    return bpf_map_lookup_elem(&readings, &slot);
}

static __always_inline __u32 current_generation(void) {
    const struct firewall_lease *lease = only_entry(&firewall_lease);
    return lease ? ONCE(lease->generation) : 0;
}

static __always_inline const struct analysis *current_analysis(void) {
    return analysis_of(current_generation());
}

static __always_inline bool analysis_says(enum analysis_flag flag) {
    const struct analysis *analysis = current_analysis();
    return analysis && (analysis->flags & flag);
}

// False while the agent is away or behind. The rules may then be others than it has read.
static __always_inline bool analysis_is_current(void) {
    const struct firewall_lease *lease = only_entry(&firewall_lease);
    return lease && bpf_ktime_get_coarse_ns() < ONCE(lease->expires);
}

// The kernel lets a program make entries only for TCP and UDP.
static __always_inline bool conntrack_translates(const struct address *family, __u8 protocol) {
    return HAS_CONNTRACK && protocol != IPPROTO_SCTP &&
           analysis_says(is_v4(family) ? ANALYSIS_TRANSLATES_V4 : ANALYSIS_TRANSLATES_V6);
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
__noinline int match_region(struct decision *decision, __u32 generation, __u64 index, __u32 wanted) {
    const struct analysis *analysis = analysis_of(generation);
    OPAQUE(index);
    if (!decision || !analysis || index >= ANALYSIS_REGIONS || index >= analysis->count)
        return false;
    const struct flow_query *query = &decision->query;
    const struct region *region = &analysis->regions[index];
    if (((wanted & ~decision->requirements) >> region->requirement & 1) &&
        has_number(&region->frontend_port, bpf_ntohs(query->port)) &&
        has_number(&region->backend_port, bpf_ntohs(decision->backend.port)) &&
        has_number(&region->device, query->device) &&
        has_answer(region->masquerades, decision->masquerades) &&
        has_answer(region->by_root, query->by_root) &&
        (region->protocols & region_protocol(query->protocol)) &&
        has_address(&region->frontend, &query->destination) &&
        has_address(&region->backend, &decision->backend.address) &&
        has_address(&region->client, &query->client) &&
        has_locality(region->frontend_is_local, &query->destination) &&
        has_locality(region->backend_is_local, &decision->backend.address)) {
        __u64 requirement = ONCE(region->requirement);
        decision->requirements |= 1U << requirement;
        OPAQUE(requirement);
        if (requirement < sizeof(decision->regions))
            decision->regions[requirement] = index;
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
    for (__u32 index = 0; index < ANALYSIS_REGIONS; index++)
        if (!match_region(decision, generation, index, wanted))
            break;
    memory_barrier();
    // The agent may have begun to write over that reading.
    decision->is_unsure |= ONCE(lease->generation) != generation;
    return 0;
}

// The same, and without a call on a node that has no such region. Returns the wanted demands that hold.
static __always_inline __u32 find_requirements(struct decision *decision, __u32 wanted) {
    const struct analysis *analysis = current_analysis();
    bool from_node = decision->query.device == REGION_DEVICE_NODE;
    if (analysis && (wanted & (from_node ? analysis->node_requirements : analysis->forwarded_requirements)))
        search_regions(decision, wanted);
    return decision->requirements & wanted;
}

// Whether the CNI might masquerade the flow, which it can do only if the kernel forwards it.
static __always_inline bool may_leave_cluster(const struct decision *decision) {
    const struct pod_range *pods = pod_range_of(&decision->backend.address);
    return !decision->masquerades && !(decision->backend.flags & BACKEND_ON_NODE) &&
           !(pods && in_pod_range(pods, &decision->backend.address));
}

// Where the rules leave it open, only traffic that leaves the cluster is taken to be masqueraded.
static __always_inline bool cni_masquerades(const struct decision *decision) {
    return (decision->requirements & REQUIRES(MASQUERADE)) ||
           ((decision->requirements & REQUIRES(MAY_MASQUERADE)) && may_leave_cluster(decision));
}

static __always_inline enum way way_of_forwarded_flow(struct decision *decision, bool prefers_conntrack) {
    const struct flow_query *query = &decision->query;
    // kube-proxy holds a client against the source ranges before any NAT.
    bool is_outside_ranges = decision->outcome == OUTCOME_DROP && decision->reason == DROP_SOURCE_RANGE;
    __u32 requirements = find_requirements(decision, (is_outside_ranges ? 0 : REQUIRES(DIVERTED)) |
                                                         REQUIRES(UNTRANSLATED) | REQUIRES(CONNTRACK));
    decision->is_unsure |= !analysis_is_current();
    if (!requirements && !decision->is_unsure && !prefers_conntrack)
        return WAY_TC;
    requirements |= find_requirements(decision, ENTRY_REQUIRES);
    bool translates =
        conntrack_translates(&query->destination, query->protocol) && !(requirements & REQUIRES(NO_ENTRY));
    // Conntrack's way is as exact as leaving the flow untranslated, and still serves it if that rule has
    // gone.
    if ((requirements & REQUIRES(DIVERTED)) ||
        ((requirements & REQUIRES(UNTRANSLATED)) && !(decision->is_unsure && translates)))
        return WAY_NETFILTER;
    if (requirements & REQUIRES(CONNTRACK))
        return translates ? WAY_CONNTRACK : WAY_CLOSED;
    bool is_guess =
        (requirements & (REQUIRES(MASQUERADE) | REQUIRES(MAY_MASQUERADE))) == REQUIRES(MAY_MASQUERADE);
    return translates && !is_guess && !(requirements & REQUIRES(OWN_ENTRY)) ? WAY_CONNTRACK : WAY_TC;
}

// After find_requirements. No entry can lead from the node to itself, or from its loopback address to
// elsewhere.
static __always_inline bool node_can_use_conntrack(const struct decision *decision) {
    const struct flow_query *query = &decision->query;
    return !(decision->requirements & REQUIRES(NO_ENTRY)) &&
           conntrack_translates(&query->destination, query->protocol) &&
           !is_v4_loopback(&query->destination) && !is_local_address(&decision->backend.address);
}

// After find_requirements, for a flow that conntrack tracks.
static __always_inline enum way way_of_node_flow(const struct decision *decision) {
    if (((decision->requirements & REQUIRES(CONNTRACK)) || !analysis_is_current()) &&
        node_can_use_conntrack(decision))
        return WAY_CONNTRACK;
    return decision->requirements & (REQUIRES(CLOSED) | REQUIRES(CLOSED_OPEN)) ? WAY_CLOSED : WAY_TC;
}

// After choose_way, for the node's TCP. A socket hook hides the frontend from every rule, so without a
// current reading it serves only the flows for which the last one found fault with tc.
static __always_inline bool suits_socket_hook(const struct decision *decision) {
    return !(decision->requirements & REQUIRES(NO_SOCKET)) &&
           (decision->requirements || !decision->is_unsure);
}

// For a frontend's new flow, after `decide`. With `prefers_conntrack`, it takes that way wherever it is
// exact.
__noinline int choose_way(struct decision *decision, bool prefers_conntrack) {
    if (!decision)
        return WAY_CLOSED;
    if (decision->outcome != OUTCOME_TRANSLATE) // Only the regions that name no backend apply.
        decision->backend = (struct backend){};
    decision->requirements = 0;
    decision->is_unsure = false;
    if (decision->query.device != REGION_DEVICE_NODE)
        return decision->way = way_of_forwarded_flow(decision, prefers_conntrack);
    bool is_untranslated = find_requirements(decision, ~0U) & REQUIRES(UNTRANSLATED);
    decision->way = is_untranslated ? WAY_NETFILTER : way_of_node_flow(decision);
    // Without conntrack there is no more careful way: tc would hide the backend.
    decision->is_unsure |= !analysis_is_current() &&
                           conntrack_translates(&decision->query.destination, decision->query.protocol);
    return decision->way;
}
