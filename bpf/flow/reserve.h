// Reserving a flow's tuples, with a source port that makes its replies distinct from those of every other
// connection. The tuple being tried is packet->candidate. table/index.h explains why it is linked before it
// is checked.
#pragma once

#include "../conntrack/entries.h"
#include "../packet/checksum.h"
#include "../service/frontend.h"
#include "../table/conflict.h"
#include "../table/find.h"
#include "../table/index.h"
#include "../table/layout_1.h"
#include "../table/pages.h"
#include "direct.h"

#define FIRST_SOURCE_PORT 1024
// Kubernetes' default node port range. Node ports outside it are checked one by one.
#define FIRST_NODE_PORT 30000
#define LAST_NODE_PORT 32767
#define NODE_PORT_COUNT (LAST_NODE_PORT - FIRST_NODE_PORT + 1)
#define SOURCE_PORT_COUNT (65536 - FIRST_SOURCE_PORT - NODE_PORT_COUNT)

// With 95 % of the ports taken, this many random tries fail for two flows in a million.
#define PORT_ATTEMPTS 256
#define RANGE_AVOIDING_ATTEMPTS 12

static __always_inline void set_candidate(struct packet *packet, __u32 which) {
    tuple_of(&packet->candidate, &packet->flow, which);
    // Otherwise the compiler also keeps the tuple on the stack, which is scarce on Linux 6.1.
    COMPILER_BARRIER();
    packet->candidate_hash = hash_tuple(&packet->candidate);
}

static __always_inline bool is_candidate_taken(struct packet *packet, __u32 uses, __u32 pressure) {
    return is_taken(packet, &packet->candidate, packet->candidate_hash, uses, pressure);
}

// Writes packet->flow, with the candidate tuple, to its locked record, and then links that tuple into the
// index.
static __always_inline bool link_candidate(struct packet *packet, struct flow_record *record, __u32 which) {
    packet->flow.flags |= which;
    record->flow = packet->flow;
    if (link_tuple(&packet->handle, packet->candidate_hash))
        return true;
    record->flow.flags = packet->flow.flags &= ~which;
    return false;
}

static __always_inline bool add_tuple(struct packet *packet, struct flow_record *record, __u32 which) {
    set_candidate(packet, which);
    return link_candidate(packet, record, which);
}

// Whether a socket of that network namespace would receive the replies to `key`.
static __always_inline bool socket_receives(struct __sk_buff *skb, const struct flow_key *key, __s32 netns) {
    if (key->protocol == IPPROTO_SCTP)
        return false;
    struct bpf_sock_tuple tuple = {};
    __u32 size = fill_socket_tuple(&tuple, key, !is_v4(&key->source));
    struct bpf_sock *socket = key->protocol == IPPROTO_TCP ? bpf_sk_lookup_tcp(skb, &tuple, size, netns, 0)
                                                           : bpf_sk_lookup_udp(skb, &tuple, size, netns, 0);
    if (!socket)
        return false;
    __u32 state = socket->state;
    bpf_sk_release(socket);
    return state != BPF_TCP_LISTEN; // A listener accepts only a SYN, which is never a reply.
}

// Whether a connection that has no flow already uses packet->candidate.
__noinline int used_without_flow(struct __sk_buff *skb, struct packet *packet, bool has_node_source,
                                 __u32 attempt) {
    // The record of a direct connection may be stale or forged, so it is ignored once many ports have been
    // tried.
    if (!packet || (attempt < PRESSURE_TIME_WAIT && is_direct_connection(&packet->candidate, packet->now)))
        return true;
    struct flow_key *reply = &packet->candidate_reply;
    reverse_key(reply, &packet->candidate, SIDE_INGRESS);
    // Looking for a socket in the pod also finds a connection that a bridge switches past conntrack.
    bool asks_pod =
        reply->protocol == IPPROTO_TCP && packet->device.kind == DEVICE_POD && packet->device.peer_netns >= 0;
    if ((has_node_source || asks_pod) &&
        socket_receives(skb, reply, has_node_source ? BPF_F_CURRENT_NETNS : packet->device.peer_netns))
        return true;
    // A SYN does not replace a closed conntrack entry that shares only its reply tuple. The kernel's NAT
    // would then move the connection to a port of its own choice, so such a tuple is avoided.
    enum conntrack_answer answer = ask_conntrack(skb, packet, reply);
    return answer == CONNTRACK_CLOSED_REPLY ? !has_node_source && attempt < PRESSURE_TIME_WAIT
                                            : answer != CONNTRACK_NOTHING;
}

// Whether the candidate is the tuple of the closed flow that this packet has just replaced, as happens when a
// busy client reuses its ports. No direct connection can be using it: such a connection would have ended the
// closed flow or been given another port.
static __always_inline bool was_just_released(const struct packet *packet) {
    const struct flow_key *candidate = &packet->candidate;
    const struct flow_key *released = &packet->released;
    return packet->has_released && both_ports(candidate) == both_ports(released) &&
           same_address(&candidate->destination, &released->destination) &&
           same_address(&candidate->source, &released->source);
}

static __always_inline __be16 random_source_port(void) {
    __u32 port = FIRST_SOURCE_PORT + random_below(SOURCE_PORT_COUNT);
    return bpf_htons(port < FIRST_NODE_PORT ? port : port + NODE_PORT_COUNT);
}

static __always_inline bool is_excluded_port(const struct flow *flow, __be16 source_port) {
    __u16 port = bpf_ntohs(source_port);
    return port < FIRST_SOURCE_PORT || (port >= FIRST_NODE_PORT && port <= LAST_NODE_PORT) ||
           is_node_port(&flow->client, flow->protocol, source_port);
}

// A UDP reply that comes after its flow has ended would be a new request to a port range at the masquerade
// address. A range may cover every port, so only the first tries avoid it.
static __always_inline bool invites_late_replies(const struct flow *flow, __u32 attempt) {
    return flow->protocol == IPPROTO_UDP && attempt < RANGE_AVOIDING_ATTEMPTS &&
           is_in_port_range(&flow->masquerade, IPPROTO_UDP, flow->masquerade_port);
}

__noinline int try_source_port(struct __sk_buff *skb, struct packet *packet, __u32 which, __u32 attempt) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record)
        return false;
    struct flow *flow = &packet->flow;
    __be16 *port = which == FLOW_HAS_INNER ? &flow->inner_port : &flow->masquerade_port;
    bool has_node_source = which == FLOW_HAS_MASQUERADE || packet->ip.key.side == SIDE_EGRESS;
    if (attempt == 1 || attempt == PRESSURE_SCARCE)
        count_event(attempt == 1 ? EVENT_PORT_RETRIED : EVENT_PORTS_SCARCE);
    if (attempt > 0)
        *port = random_source_port();
    // When ports are scarce most tries fail, so check before linking: a lookup costs less than a link that
    // has to be undone.
    set_candidate(packet, which);
    if ((attempt > 0 && is_candidate_taken(packet, ANY_USE, attempt)) ||
        ((attempt > 0 || has_node_source) && is_excluded_port(flow, *port)) ||
        (which == FLOW_HAS_MASQUERADE && invites_late_replies(flow, attempt)) ||
        !link_candidate(packet, record, which))
        return false;
    if (!(layout_1_table(0) && layout_1_has_tuple(&packet->candidate)) &&
        !is_candidate_taken(packet, ANY_USE, PRESSURE_NONE) &&
        (was_just_released(packet) || !used_without_flow(skb, packet, has_node_source, attempt)))
        return true;
    unlink_tuple(&packet->handle, packet->candidate_hash);
    record->flow.flags = flow->flags &= ~which;
    return false;
}

// Reserves the inner or the masquerade tuple for the locked packet->flow. The flow keeps its present port if
// that is free.
static __always_inline bool reserve_source_port(struct __sk_buff *skb, struct packet *packet, __u32 which) {
    packet->own_conflicts = 0;
#pragma nounroll
    for (__u32 attempt = 0; attempt < PORT_ATTEMPTS; attempt++)
        if (try_source_port(skb, packet, which, attempt))
            return true;
    return false;
}
