// A filter of the ports that flows have used, which lets most unrelated packets skip the flow lookup. In a
// table this large, even a lookup that finds nothing costs a cache miss. Bits are never cleared.
#pragma once

#include "../lib/common.h"

static __always_inline __u64 bit_of(__be16 port) {
    return 1ULL << port % 64;
}

static __always_inline bool is_in_filter(const __u64 *words, __be16 port) {
    return words[port / 64] & bit_of(port);
}

// A request has a frontend's or a backend's port as its destination, and a reply has one as its source.
static __always_inline bool may_have_flow(const struct flow_key *key) {
    const struct port_filter *filter = only_entry(&port_marks);
    __u32 side = key->side & 1;
    return filter && (is_in_filter(filter->requests[side], key->destination_port) ||
                      is_in_filter(filter->replies[side], key->source_port));
}

static __always_inline bool was_ever_requested(__be16 port) {
    const struct port_filter *filter = only_entry(&port_marks);
    return filter && (is_in_filter(filter->requests[SIDE_INGRESS], port) ||
                      is_in_filter(filter->requests[SIDE_EGRESS], port));
}

// This is a guess from the ports alone. If both ports are backends' ports, the packet could just as well be a
// request.
static __always_inline bool looks_like_backends_reply(const struct flow_key *key) {
    const struct port_filter *filter = only_entry(&port_marks);
    return filter && is_in_filter(filter->replies[SIDE_EGRESS], key->source_port) &&
           !is_in_filter(filter->replies[SIDE_EGRESS], key->destination_port);
}

static __always_inline void add_port(__u64 *words, __be16 port) {
    if (!is_in_filter(words, port)) // Skip a needless write, so that the CPUs can share the cache line.
        __sync_fetch_and_or(&words[port / 64], bit_of(port));
}

static __always_inline bool starts_on_egress(const struct flow *flow) {
    return flow->path == PATH_NODE || flow->path == PATH_ASIDE;
}

// Call this before the flow is in the index. `both_sides` says that the flow needs the hooks on both sides of
// netfilter.
static __always_inline void add_to_port_filter(const struct flow *flow, bool both_sides) {
    struct port_filter *filter = only_entry(&port_marks);
    if (!filter)
        return;
    bool through_stack = flow->path == PATH_STACK;
    add_port(starts_on_egress(flow) ? filter->requests[SIDE_EGRESS] : filter->requests[SIDE_INGRESS],
             flow->frontend_port);
    if (through_stack)
        add_port(filter->replies[SIDE_EGRESS], flow->backend_port);
    bool via_conntrack = flow->flags & FLOW_VIA_CONNTRACK;
    if (through_stack && via_conntrack)
        add_port(filter->replies[SIDE_EGRESS], flow->frontend_port);
    if ((through_stack && both_sides) || via_conntrack)
        add_port(filter->requests[SIDE_EGRESS], flow->backend_port);
    if (flow->path == PATH_TUNNEL) {
        add_port(filter->replies[SIDE_INGRESS], flow->frontend_port);
        add_port(filter->requests[SIDE_EGRESS], flow->frontend_port);
        add_port(filter->requests[SIDE_EGRESS], flow->backend_port);
        add_port(filter->replies[SIDE_EGRESS], flow->frontend_port);
        add_port(filter->replies[SIDE_EGRESS], flow->backend_port);
    }
    // The untracked flows that follow a sample flow rely on the bit that the sample flow sets here.
    if (!through_stack || both_sides || (flow->flags & FLOW_SAMPLE))
        add_port(filter->replies[SIDE_INGRESS], flow->backend_port);
}
