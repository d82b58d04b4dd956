// A Service's members, and this node's statistics for each. The statistics are only advisory. A write that
// races with the agent's replacement of a member may be lost or land on another member, which at worst skews
// a few choices.
#pragma once

#include "../lib/checked_read.h"
#include "../lib/service_maps.h"
#include "port_ranges.h"

static __always_inline struct member_key member_key(__u64 service_id, const struct address *address,
                                                    __be16 port) {
    return (struct member_key){.service_id = service_id, .address = *address, .port = port};
}

static __always_inline struct member *live_member(__u64 service_id, const struct address *address,
                                                  __be16 port) {
    struct member_key key = member_key(service_id, address, port);
    void *members = inner_map(&member_table);
    if (!members)
        return NULL;
    struct member *member = lookup_twice(members, &key);
    if (member || !has_port_ranges())
        return member;
    key.port = 0; // A port range's member stands for every port.
    return lookup_twice(members, &key);
}

static __always_inline bool is_member(__u64 service_id, const struct address *address, __be16 port) {
    return live_member(service_id, address, port) != NULL;
}

// For a flow with FLOW_COUNTED: +1 when it opens, -1 when it closes.
__noinline int count_connection(const struct flow *flow, int change) {
    struct member *member = flow ? live_member(flow->service_id, &flow->backend, flow->backend_port) : NULL;
    // If the agent has rewritten the member since the flow opened, its count does not include this flow.
    if (member && member->stats.since && member->stats.since <= flow->created &&
        member->stats.connections + change >= 0)
        __sync_fetch_and_add(&member->stats.connections, change);
    return 0;
}
