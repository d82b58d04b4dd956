// Finding the frontend of a new flow, and applying its traffic policy and source ranges to the client.
#pragma once

#include "../lib/checked_read.h"
#include "../lib/node.h"
#include "../lib/service_maps.h"
#include "port_ranges.h"
#include "source_ranges.h"

static __always_inline struct frontend_key node_port_key(const struct address *family, __u8 protocol,
                                                         __be16 port) {
    struct frontend_key key = {.port = port, .protocol = protocol};
    if (is_v4(family))
        set_v4(&key.address, 0);
    return key;
}

static __always_inline bool is_node_port(const struct address *family, __u8 protocol, __be16 port) {
    struct frontend_key key = node_port_key(family, protocol, port);
    return lookup_inner(&frontend_table, &key) != NULL;
}

static __always_inline bool is_cluster_ip(const struct address *address) {
    struct frontend_key marker = {.address = *address};
    return lookup_inner(&frontend_table, &marker) != NULL;
}

// Returns -ENOENT if no device has the address. This is a call of its own to keep its caller's frame small.
__noinline int device_address_serves_node_ports(const struct address *address) {
    struct local_address local = {};
    return address && read_device_address(address, &local) ? local.serves_node_ports != 0 : -ENOENT;
}

static __always_inline bool serves_node_ports(const struct flow_query *query) {
    if (query->passage == PASSAGE_TUNNELLED || query->passage == PASSAGE_TO_NODE_PORT)
        return query->passage == PASSAGE_TO_NODE_PORT;
    if (is_v4_loopback(&query->destination))
        return query->arrival == ARRIVAL_NODE && configured(CONFIG_LOCALHOST_NODE_PORTS);
    int answer = device_address_serves_node_ports(&query->destination);
    if (answer != -ENOENT)
        return answer;
    const __u32 *of_route = find_local_route(&query->destination);
    return of_route && *of_route;
}

// Reads the entry for these ports, at the query's destination or as a node port, into decision->frontend.
__noinline int read_frontend(struct decision *decision, bool as_node_port, __be16 port, __be16 last_port) {
    if (!decision)
        return false;
    const struct flow_query *query = &decision->query;
    struct frontend_key key = node_port_key(&query->destination, query->protocol, port);
    key.last_port = last_port;
    if (!as_node_port)
        key.address = query->destination;
    return READ_CHECKED(inner_map(&frontend_table), &key, &decision->frontend);
}

// The agent deletes a range only after it has left its list, so if the range is missing, there is a newer
// list.
static __always_inline bool find_port_range(struct decision *decision) {
#pragma nounroll
    for (int attempt = 0; attempt < READ_ATTEMPTS; attempt++) {
        if (!read_frontend(decision, false, 0, LAST_PORT))
            return false;
        const struct port_list *list = (const struct port_list *)&decision->frontend;
        __u32 range = range_with_port(list, bpf_ntohs(decision->query.port));
        if (!range)
            return false;
        if (read_frontend(decision, false, bpf_htons(range >> 16), bpf_htons(range & LAST_PORT)))
            return true;
    }
    return false;
}

// A listed port comes first, then a node port, and then a port range.
__noinline int find_frontend(struct decision *decision) {
    if (!decision)
        return false;
    const struct flow_query *query = &decision->query;
    if ((read_frontend(decision, false, query->port, 0) || read_frontend(decision, true, query->port, 0)) &&
        (decision->frontend.kind != FRONTEND_NODE_PORT || serves_node_ports(query)))
        return true;
    return has_port_ranges() && find_port_range(decision);
}

// Whether a new flow that matches a port range is left alone, because its port may be a node's own. A node
// knows only its own sockets, so it leaves another node's address to that node.
__noinline int is_left_to_a_node(struct decision *decision) {
    if (!decision)
        return false;
    const struct flow_query *query = &decision->query;
    struct frontend *frontend = &decision->frontend;
    if (frontend->kind == FRONTEND_CLUSTER_IP || query->passage == PASSAGE_TUNNELLED)
        return false;
    if (is_local_address(&query->destination)) {
        frontend->flags |= FRONTEND_FLAG_OWN_ADDRESS;
        // The programs cannot look an SCTP socket up.
        return query->protocol == IPPROTO_SCTP || is_reserved_port(query->protocol, query->port);
    }
    if (frontend->flags & FRONTEND_FLAG_NODE_ADDRESS)
        return true;
    // Any other address may be on another node's device, unless the network has sent it here.
    return query->arrival != ARRIVAL_UPLINK &&
           (is_reserved_port(query->protocol, query->port) ||
            is_node_port(&query->destination, query->protocol, query->port));
}

static __always_inline bool find_frontend_for_new_flow(struct decision *decision) {
    return find_frontend(decision) && !(is_port_range(&decision->frontend) && is_left_to_a_node(decision));
}

// For an open flow. A miss may only mean that the frontend has new ranges, so the frontend is read again.
static __always_inline bool has_become_barred(struct decision *decision) {
    return is_outside_client_barred(decision) && find_frontend(decision) &&
           is_outside_client_barred(decision);
}

static __always_inline enum source_class class_of(const struct flow_query *query,
                                                  const struct pod_range *pods) {
    if (query->arrival == ARRIVAL_NODE)
        return SOURCE_NODE;
    bool by_device = pods->detection == DETECT_BY_DEVICE && (query->device_flags & DEVICE_FLAG_POD_SOURCE);
    return by_device || in_pod_range(pods, &query->client) ? SOURCE_POD : SOURCE_OUTSIDE;
}

static __always_inline const struct backend_set *chosen_set(const struct decision *decision) {
    return decision->uses_local_set ? &decision->frontend.local : &decision->frontend.cluster;
}

static __always_inline int set_outcome(struct decision *decision, enum outcome outcome,
                                       enum drop_reason reason) {
    decision->outcome = outcome;
    decision->reason = reason;
    return outcome;
}

// Fills in all of the decision but the backend. Returns the outcome.
__noinline int apply_policy(struct decision *decision) {
    if (!decision)
        return OUTCOME_PASS;
    const struct flow_query *query = &decision->query;
    const struct frontend *frontend = &decision->frontend;
    const struct pod_range *pods = pod_range_of(&query->client);
    if (!pods || configured(CONFIG_DRAINING) || !find_frontend_for_new_flow(decision))
        return set_outcome(decision, OUTCOME_PASS, DROP_NONE);

    enum source_class source = class_of(query, pods);
    bool local_policy = frontend->flags & FRONTEND_FLAG_LOCAL_POLICY;
    decision->source_class = source;
    if (frontend->kind == FRONTEND_CLUSTER_IP) {
        decision->uses_local_set = local_policy;
        decision->masquerades =
            configured(CONFIG_MASQUERADE_ALL) || (pods->detection != DETECT_NOTHING && source != SOURCE_POD);
    } else {
        decision->uses_local_set = local_policy && source == SOURCE_OUTSIDE;
        decision->masquerades = !local_policy;
    }

    if (is_client_barred(decision))
        return set_outcome(decision, OUTCOME_DROP, DROP_SOURCE_RANGE);
    if (!frontend->cluster.count)
        return set_outcome(decision, OUTCOME_REFUSE, DROP_NO_BACKEND);
    if (!chosen_set(decision)->count)
        return set_outcome(decision, OUTCOME_DROP, DROP_NO_LOCAL_BACKEND);
    return set_outcome(decision, OUTCOME_TRANSLATE, DROP_NONE);
}

// Decides about a destination that matches no frontend, as kube-proxy's nftables mode does.
static __always_inline int decide_unmatched(struct decision *decision) {
    const struct address *destination = &decision->query.destination;
    if (!configured(CONFIG_CATCH_ALL))
        return set_outcome(decision, OUTCOME_PASS, DROP_NONE);
    if (is_cluster_ip(destination))
        return set_outcome(decision, OUTCOME_REFUSE, DROP_UNDEFINED_PORT);
    if (in_ranges(RANGES_SERVICE_CIDRS, destination))
        return set_outcome(decision, OUTCOME_DROP, DROP_UNALLOCATED_ADDRESS);
    return set_outcome(decision, OUTCOME_PASS, DROP_NONE);
}
