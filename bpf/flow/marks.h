// Which keys the flow table cannot hold. A lookup that misses still costs a cache miss in a table this large.
#pragma once

#include "../common.h"

static __always_inline __u64 bit_of(__be16 port) {
    return 1ULL << port % 64;
}

static __always_inline bool is_marked(const __u64 *words, __be16 port) {
    return words[port / 64] & bit_of(port);
}

// A request's key ends with the port of a frontend or of a backend, and a reply's starts with one.
static __always_inline bool may_have_flow(const struct flow_key *key) {
    const struct port_marks *marks = only_entry(&port_marks);
    __u32 side = key->side & 1;
    return marks && (is_marked(marks->requests[side], key->destination_port) ||
                     is_marked(marks->replies[side], key->source_port));
}

static __always_inline bool was_ever_requested(__be16 port) {
    const struct port_marks *marks = only_entry(&port_marks);
    return marks &&
           (is_marked(marks->requests[SIDE_INGRESS], port) || is_marked(marks->requests[SIDE_EGRESS], port));
}

// Judged by the ports alone. Between two backends' ports it could as well be a request.
static __always_inline bool looks_like_backends_reply(const struct flow_key *key) {
    const struct port_marks *marks = only_entry(&port_marks);
    return marks && is_marked(marks->replies[SIDE_EGRESS], key->source_port) &&
           !is_marked(marks->replies[SIDE_EGRESS], key->destination_port);
}

// Before the entry goes in.
static __always_inline void mark_entry(const struct flow_key *key, enum flow_role role) {
    struct port_marks *marks = only_entry(&port_marks);
    if (!marks)
        return;
    __u32 side = key->side & 1;
    bool is_request = role == ROLE_HEAD || role == ROLE_SNAT;
    __u64 *words = is_request ? marks->requests[side] : marks->replies[side];
    __be16 port = is_request ? key->destination_port : key->source_port;
    if (!is_marked(words, port)) // Not written again, so that the CPUs can share the cache line.
        __sync_fetch_and_or(&words[port / 64], bit_of(port));
}
