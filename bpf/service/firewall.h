// Choosing a flow's way (who translates it) from the agent's analysis of the node's firewall, so that the
// rules decide as they would under kube-proxy.
#pragma once

#include "../lib/node.h"

#define REQUIRES(name) (1U << REQUIREMENT_##name)
// These requirements matter only for a flow that goes through conntrack.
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

// False while the agent is down or behind. The rules may then differ from those that it analysed.
static __always_inline bool analysis_is_current(void) {
    const struct firewall_lease *lease = only_entry(&firewall_lease);
    return lease && bpf_ktime_get_coarse_ns() < ONCE(lease->expires);
}

// The kernel lets a program insert conntrack entries only for TCP and UDP.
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

// Adds the requirement of region `index` to the decision, if it is wanted and the region covers the flow.
// Returns false once past the last region.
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

// Adds to decision->requirements those of the `wanted` requirements that apply to the flow. The generation
// works as a sequence lock: it is read before and after the search, with barriers between.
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
    // If the generation has changed, the agent may have begun to overwrite the analysis that was searched.
    decision->is_unsure |= ONCE(lease->generation) != generation;
    return 0;
}

// Like search_regions, but makes no call if no region has a wanted requirement. Returns the wanted
// requirements that apply.
static __always_inline __u32 find_requirements(struct decision *decision, __u32 wanted) {
    const struct analysis *analysis = current_analysis();
    bool from_node = decision->query.device == REGION_DEVICE_NODE;
    if (analysis && (wanted & (from_node ? analysis->node_requirements : analysis->forwarded_requirements)))
        search_regions(decision, wanted);
    return decision->requirements & wanted;
}

// Whether the flow may leave the cluster, so that the CNI might masquerade it. The CNI can do that only if
// the kernel forwards the flow.
static __always_inline bool may_leave_cluster(const struct decision *decision) {
    const struct pod_range *pods = pod_range_of(&decision->backend.address);
    return !decision->masquerades && !(decision->backend.flags & BACKEND_ON_NODE) &&
           !(pods && in_pod_range(pods, &decision->backend.address));
}

// Where the analysis cannot tell, the CNI is assumed to masquerade only traffic that leaves the cluster.
static __always_inline bool cni_masquerades(const struct decision *decision) {
    return (decision->requirements & REQUIRES(MASQUERADE)) ||
           ((decision->requirements & REQUIRES(MAY_MASQUERADE)) && may_leave_cluster(decision));
}

static __always_inline enum way way_of_forwarded_flow(struct decision *decision, bool prefers_conntrack) {
    const struct flow_query *query = &decision->query;
    // kube-proxy checks the source ranges before any NAT, so another tool's DNAT does not save such a client.
    // A port range at the node's address is no frontend where a host port is, though.
    bool is_outside_ranges = decision->outcome == OUTCOME_DROP && decision->reason == DROP_SOURCE_RANGE &&
                             !(decision->frontend.flags & FRONTEND_FLAG_OWN_ADDRESS);
    __u32 requirements = find_requirements(decision, (is_outside_ranges ? 0 : REQUIRES(DIVERTED)) |
                                                         REQUIRES(UNTRANSLATED) | REQUIRES(CONNTRACK));
    decision->is_unsure |= !analysis_is_current();
    if (!requirements && !decision->is_unsure && !prefers_conntrack)
        return WAY_TC;
    requirements |= find_requirements(decision, ENTRY_REQUIRES);
    bool translates =
        conntrack_translates(&query->destination, query->protocol) && !(requirements & REQUIRES(NO_ENTRY));
    // If the analysis may be stale, conntrack is better than leaving the flow untranslated: it is just as
    // exact, and still serves the flow if the rule has gone.
    if ((requirements & REQUIRES(DIVERTED)) ||
        ((requirements & REQUIRES(UNTRANSLATED)) && !(decision->is_unsure && translates)))
        return WAY_NETFILTER;
    if (requirements & REQUIRES(CONNTRACK))
        return translates ? WAY_CONNTRACK : WAY_CLOSED;
    bool is_guess =
        (requirements & (REQUIRES(MASQUERADE) | REQUIRES(MAY_MASQUERADE))) == REQUIRES(MAY_MASQUERADE);
    return translates && !is_guess && !(requirements & REQUIRES(OWN_ENTRY)) ? WAY_CONNTRACK : WAY_TC;
}

// Call find_requirements first. A conntrack entry cannot translate a flow from the node to the node itself,
// nor from its loopback address to another host.
static __always_inline bool node_can_use_conntrack(const struct decision *decision) {
    const struct flow_query *query = &decision->query;
    return !(decision->requirements & REQUIRES(NO_ENTRY)) &&
           conntrack_translates(&query->destination, query->protocol) &&
           !is_v4_loopback(&query->destination) && !is_local_address(&decision->backend.address);
}

// The way for a flow from the node that conntrack tracks. Call find_requirements first.
static __always_inline enum way way_of_node_flow(const struct decision *decision) {
    if (((decision->requirements & REQUIRES(CONNTRACK)) || !analysis_is_current()) &&
        node_can_use_conntrack(decision))
        return WAY_CONNTRACK;
    return decision->requirements & (REQUIRES(CLOSED) | REQUIRES(CLOSED_OPEN)) ? WAY_CLOSED : WAY_TC;
}

// Whether a socket hook may serve the node's TCP connection. Call choose_way first. A socket hook hides the
// frontend from every rule, so while the analysis may be stale, it serves only flows for which the last
// analysis found a problem with tc.
static __always_inline bool suits_socket_hook(const struct decision *decision) {
    return !(decision->requirements & REQUIRES(NO_SOCKET)) &&
           (decision->requirements || !decision->is_unsure);
}

// Sets and returns the way for a new flow, after `decide`. With `prefers_conntrack`, the flow goes through
// conntrack wherever that is exact.
__noinline int choose_way(struct decision *decision, bool prefers_conntrack) {
    if (!decision)
        return WAY_CLOSED;
    // There is no backend, so only regions that do not depend on one apply.
    if (decision->outcome != OUTCOME_TRANSLATE)
        decision->backend = (struct backend){};
    decision->requirements = 0;
    decision->is_unsure = false;
    if (decision->query.device != REGION_DEVICE_NODE)
        return decision->way = way_of_forwarded_flow(decision, prefers_conntrack);
    bool is_untranslated = find_requirements(decision, ~0U) & REQUIRES(UNTRANSLATED);
    decision->way = is_untranslated ? WAY_NETFILTER : way_of_node_flow(decision);
    // A stale analysis matters only if conntrack is available. Otherwise there is no safer way to fall back
    // to, because tc would hide the backend from the rules.
    decision->is_unsure |= !analysis_is_current() &&
                           conntrack_translates(&decision->query.destination, decision->query.protocol);
    return decision->way;
}
