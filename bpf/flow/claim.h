// Claiming a flow's tuples, with a source port by which its replies can be told from everyone else's.
#pragma once

#include "../service/frontend.h"
#include "../upgrade/layout_1.h"
#include "conntrack.h"
#include "direct.h"
#include "end.h"

#define FIRST_SOURCE_PORT 1024
// Kubernetes' default range. Node ports outside it are avoided one by one.
#define FIRST_NODE_PORT 30000
#define LAST_NODE_PORT 32767
#define NODE_PORT_COUNT (LAST_NODE_PORT - FIRST_NODE_PORT + 1)
#define SOURCE_PORT_COUNT (65536 - FIRST_SOURCE_PORT - NODE_PORT_COUNT)

// With 95 % of the ports taken, this many random tries fail twice in a million.
#define PORT_ATTEMPTS 256
#define SCARCE_ATTEMPTS 16
// From this try on, a port is taken from a closed flow, whose backend may still be in TIME-WAIT.
#define PATIENT_ATTEMPTS 128

// Beside the roles: having the tuple at all, in either direction.
#define ANY_USE 16
#define ANY_ROLE (ANY_USE - 1)
#define NO_PLACE (~0U)

static __always_inline bool uses_tuple(const struct flow *flow, __u32 which, const struct flow_key *key) {
    return has_tuple(flow, which, key, true) || has_tuple(flow, which, key, false);
}

// A locked flow counts too, so this reads the live record. The tuples that it keeps do not change meanwhile.
__noinline int is_rival(struct packet *packet, const struct flow_key *key, __u32 uses, __u32 table,
                        __u32 place) {
    const struct flow_page *page = page_at(table, place / PAGE_FLOWS);
    if (!packet || !key || !page)
        return false;
    __u64 status = ONCE(page->statuses[place % PAGE_FLOWS]);
    memory_barrier();
    const struct flow *flow = &page->records[place % PAGE_FLOWS].flow;
    packet->rival = (struct flow_handle){.table = table, .place = place, .status = status};
    if (uses != ANY_USE)
        return (role_of(flow, status, key) & uses) != 0;
    return uses_tuple(flow, FLOW_HAS_INNER, key) || uses_tuple(flow, FLOW_HAS_MASQUERADE, key) ||
           uses_tuple(flow, FLOW_HAS_ORIGINAL, key);
}

__noinline int find_rival_in(struct packet *packet, const struct flow_key *key, __u32 uses, __u32 table) {
    if (!packet || !key)
        return false;
    __u64 hash = hash_tuple(key);
    return SEARCH_INDEX(table, hash, place,
                        (place != packet->handle.place || table != packet->handle.table) &&
                            is_rival(packet, key, uses, table, place));
}

// Sets packet->rival to a flow, other than packet->handle's, for which `key` has one of those uses.
static __always_inline bool find_rival(struct packet *packet, const struct flow_key *key, __u32 uses) {
    if (previous_table() && find_rival_in(packet, key, uses, TABLE_PREVIOUS))
        return true;
    memory_barrier();
    return find_rival_in(packet, key, uses, TABLE_OWN);
}

// A closed connection's tuple may go to the same client's next one: the backend can tell those two apart.
static __always_inline bool succeeds_rival(struct packet *packet, const struct flow *rival) {
    struct flow *flow = &packet->flow;
    if (packet->handle.place == NO_PLACE || !same_address(&rival->client, &flow->client) ||
        !same_address(&rival->frontend, &flow->frontend) || rival->client_port != flow->client_port ||
        rival->frontend_port != flow->frontend_port)
        return false;
    if ((rival->flags & FLOW_HAS_MASQUERADE) && flow->path == PATH_STACK &&
        !(flow->flags & FLOW_HAS_MASQUERADE))
        flow->masquerade_port = rival->masquerade_port;
    return true;
}

// Ends packet->rival if its time is up, or if it is closed and may give way: up to that phase.
__noinline int end_rival(struct packet *packet, enum flow_phase phase) {
    const struct flow_config *settings = only_entry(&flow_config);
    const struct flow_record *record = packet ? record_of(&packet->rival) : NULL;
    if (!record || !settings)
        return false;
    __u64 status = packet->rival.status;
    bool gives_way = !is_live(settings, status, packet->now) || phase_of(status) <= phase ||
                     (is_closed(status) && succeeds_rival(packet, &record->flow));
    return gives_way && end_flow(&packet->rival);
}

// A tuple has two flows at most: one that translates to it, and one that was remapped because of that.
static __always_inline bool is_taken(struct packet *packet, const struct flow_key *key, __u32 uses,
                                     enum flow_phase gives_way) {
#pragma nounroll
    for (int rivals = 0; rivals <= 2; rivals++) {
        if (!find_rival(packet, key, uses))
            return false;
        if (!end_rival(packet, gives_way))
            break;
    }
    return true;
}

// Puts packet->flow with one more tuple, which is left in packet->claimed, in its locked record and the
// index.
static __always_inline bool add_tuple(struct packet *packet, struct flow_record *record, __u32 which) {
    tuple_of(&packet->claimed, &packet->flow, which);
    packet->flow.flags |= which;
    record->flow = packet->flow;
    if (link_tuple(&packet->handle, hash_tuple(&packet->claimed)))
        return true;
    record->flow.flags = packet->flow.flags &= ~which;
    return false;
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
    return state != BPF_TCP_LISTEN; // A listener takes only a SYN, which is no reply.
}

// Whether a connection that has no flow already uses packet->claimed.
__noinline int used_without_flow(struct __sk_buff *skb, struct packet *packet, bool is_nodes) {
    if (!packet)
        return true;
    struct flow_key *reply = &packet->claimed_reply;
    reverse_key(reply, &packet->claimed, SIDE_INGRESS);
    // Asking the pod also finds a connection that a bridge switches past conntrack.
    bool asks_pod =
        reply->protocol == IPPROTO_TCP && packet->device.kind == DEVICE_POD && packet->device.peer_netns >= 0;
    if ((is_nodes || asks_pod) &&
        socket_receives(skb, reply, is_nodes ? BPF_F_CURRENT_NETNS : packet->device.peer_netns))
        return true;
    return ask_conntrack(skb, packet, reply) != CONNTRACK_NOTHING;
}

static __always_inline __be16 random_source_port(void) {
    __u32 port = FIRST_SOURCE_PORT + random_below(SOURCE_PORT_COUNT);
    return bpf_htons(port < FIRST_NODE_PORT ? port : port + NODE_PORT_COUNT);
}

static __always_inline bool is_reserved_port(const struct flow *flow, __be16 source_port) {
    __u16 port = bpf_ntohs(source_port);
    return port < FIRST_SOURCE_PORT || (port >= FIRST_NODE_PORT && port <= LAST_NODE_PORT) ||
           is_node_port(&flow->client, flow->protocol, source_port);
}

__noinline int try_source_port(struct __sk_buff *skb, struct packet *packet, __u32 which, __u32 attempt) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record)
        return false;
    struct flow *flow = &packet->flow;
    __be16 *port = which == FLOW_HAS_INNER ? &flow->inner_port : &flow->masquerade_port;
    bool is_nodes = which == FLOW_HAS_MASQUERADE || packet->ip.key.side == SIDE_EGRESS;
    bool is_patient = attempt < PATIENT_ATTEMPTS;
    if (attempt == 1 || attempt == SCARCE_ATTEMPTS)
        count_event(attempt == 1 ? EVENT_PORT_RETRIED : EVENT_PORTS_SCARCE);
    if (attempt > 0)
        *port = random_source_port();
    if (((attempt > 0 || is_nodes) && is_reserved_port(flow, *port)) || !add_tuple(packet, record, which))
        return false;
    // The record of a direct connection may be stale or forged, so it does not count for ever.
    if (!(layout_1_table(0) && layout_1_has_tuple(&packet->claimed)) &&
        !is_taken(packet, &packet->claimed, ANY_USE, is_patient ? PHASE_FREE : PHASE_TIME_WAIT) &&
        !(is_patient && is_direct_connection(&packet->claimed, packet->now)) &&
        !used_without_flow(skb, packet, is_nodes))
        return true;
    unlink_tuple(&packet->handle, hash_tuple(&packet->claimed));
    record->flow.flags = flow->flags &= ~which;
    return false;
}

// Gives the locked packet->flow its inner or masquerade tuple, with the port that it has if that is free.
static __always_inline bool claim_source_port(struct __sk_buff *skb, struct packet *packet, __u32 which) {
#pragma nounroll
    for (__u32 attempt = 0; attempt < PORT_ATTEMPTS; attempt++)
        if (try_source_port(skb, packet, which, attempt))
            return true;
    return false;
}
