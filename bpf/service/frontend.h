// Finding the frontend of a new flow, and applying its traffic policy and source ranges to the client.
#pragma once

#include "../lib/checked_read.h"
#include "../lib/node.h"
#include "../lib/service_maps.h"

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

static __always_inline bool in_ranges(__u64 ranges_id, const struct address *address) {
    struct range_key key = {
        .prefix_length = (sizeof(key) - sizeof(key.prefix_length)) * 8,
        .ranges_id = ranges_id,
        .address = *address,
    };
    return bpf_map_lookup_elem(&ranges, &key) != NULL;
}

static __always_inline bool serves_node_ports(const struct flow_query *query) {
    if (query->passage == PASSAGE_TUNNELLED || query->passage == PASSAGE_TO_NODE_PORT)
        return query->passage == PASSAGE_TO_NODE_PORT;
    if (is_v4_loopback(&query->destination))
        return query->arrival == ARRIVAL_NODE && configured(CONFIG_LOCALHOST_NODE_PORTS);
    struct local_address local = {};
    return read_local_address(&query->destination, &local) && local.serves_node_ports;
}

__noinline int find_frontend(struct decision *decision) {
    if (!decision)
        return false;
    const struct flow_query *query = &decision->query;
    struct frontend_key key = {
        .address = query->destination,
        .port = query->port,
        .protocol = query->protocol,
    };
    if (!READ_CHECKED(inner_map(&frontend_table), &key, &decision->frontend)) {
        key = node_port_key(&query->destination, query->protocol, query->port);
        if (!READ_CHECKED(inner_map(&frontend_table), &key, &decision->frontend))
            return false;
    }
    return decision->frontend.kind != FRONTEND_NODE_PORT || serves_node_ports(query);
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
    if (!pods || configured(CONFIG_DRAINING) || !find_frontend(decision))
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

    if (frontend->ranges_id && !in_ranges(frontend->ranges_id, &query->client))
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
