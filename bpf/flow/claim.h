// Finding a source port with which a flow's replies can be told from everyone else's.
#pragma once

#include "../service/frontend.h"
#include "conntrack.h"
#include "direct.h"
#include "expiry.h"

#define FIRST_SOURCE_PORT 1024
// Kubernetes' default range. Node ports outside it are avoided one by one.
#define FIRST_NODE_PORT 30000
#define LAST_NODE_PORT 32767
#define NODE_PORT_COUNT (LAST_NODE_PORT - FIRST_NODE_PORT + 1)
#define SOURCE_PORT_COUNT (65536 - FIRST_SOURCE_PORT - NODE_PORT_COUNT)

// With 95 % of the ports taken, this many random tries fail twice in a million.
#define PORT_ATTEMPTS 256
// From this try on, a port is taken from a closed flow, whose backend may still be in TIME-WAIT.
#define PATIENT_ATTEMPTS 16

static __always_inline __be16 random_source_port(void) {
    __u32 port = FIRST_SOURCE_PORT + bpf_get_prandom_u32() % SOURCE_PORT_COUNT;
    return bpf_htons(port < FIRST_NODE_PORT ? port : port + NODE_PORT_COUNT);
}

static __always_inline bool is_reserved_port(const struct flow_key *key) {
    __u16 port = bpf_ntohs(key->source_port);
    return port < FIRST_SOURCE_PORT || (port >= FIRST_NODE_PORT && port <= LAST_NODE_PORT) ||
           is_node_port(&key->source, key->protocol, key->source_port);
}

enum holder { HELD_BY_NOBODY, HELD_FOR_REPLIES, HELD_FOR_REQUESTS };

// Who has `key`, after removing a flow that expects replies there but is closed. Uses `key` up.
__noinline int holder_after_eviction(struct flow_key *key) {
    const struct flow_entry *entry = key ? flow_get(key) : NULL;
    if (!entry)
        return HELD_BY_NOBODY;
    __u32 id = entry->id;
    if (entry->role == ROLE_SNAT_REPLY) {
        *key = entry->to; // What the reply entry matches.
        entry = flow_get_own(key, id);
    } else if (entry->role != ROLE_REPLY) {
        return HELD_FOR_REQUESTS;
    }
    if (!entry)
        return HELD_FOR_REPLIES;
    partner_key(key, entry);
    entry = flow_get_own(key, id);
    return entry && is_closed(entry->status) && remove_flow(key, id) ? HELD_BY_NOBODY : HELD_FOR_REPLIES;
}

// Whether a socket of that network namespace would receive packets with `key`.
__noinline int socket_receives(struct __sk_buff *skb, const struct flow_key *key, __s32 netns) {
    if (!key || key->protocol == IPPROTO_SCTP)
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

static __always_inline bool source_is_the_nodes(const struct packet *packet) {
    return packet->ip.key.side == SIDE_EGRESS ||
           !same_address(&packet->ip.key.source, &packet->flow.to.source);
}

// Whether a connection that has no flow already gets its replies with `key`.
static __always_inline bool used_without_flow(struct __sk_buff *skb, struct packet *packet,
                                              const struct flow_key *key) {
    if (source_is_the_nodes(packet)) {
        if (socket_receives(skb, key, BPF_F_CURRENT_NETNS))
            return true;
    } else if (key->protocol == IPPROTO_TCP && packet->device.peer_netns >= 0 &&
               packet->device.kind == DEVICE_POD) {
        // Asking the pod also finds a connection that a bridge switches past conntrack.
        if (socket_receives(skb, key, packet->device.peer_netns))
            return true;
    }
    return ask_conntrack(skb, packet, key) != CONNTRACK_NOTHING;
}

// Whether a flow on another path has the tuple. Its entries are on the other side, so the insert would not
// tell.
static __always_inline bool used_on_another_path(const struct packet *packet, struct flow_key *key) {
    const struct flow_entry *flow = &packet->flow;
    if (flow->flags & ENTRY_HAS_SNAT_PAIR) {
        *key = flow->to;
    } else if (flow->path == PATH_BYPASS && !source_is_the_nodes(packet)) {
        reverse_key(key, &flow->to, SIDE_EGRESS);
    } else {
        return false;
    }
    return may_have_flow(key) && flow_get(key);
}

__noinline int try_source_port(struct __sk_buff *skb, struct packet *packet, __u32 attempt) {
    if (!packet)
        return -EFAULT;
    struct flow_key *to = &packet->flow.to;
    struct flow_key *key = &packet->spare_key;
    if (attempt == 1 || attempt == PATIENT_ATTEMPTS)
        count_event(attempt == 1 ? EVENT_PORT_RETRIED : EVENT_PORTS_SCARCE);
    if (attempt > 0)
        to->source_port = random_source_port();
    if ((attempt > 0 || source_is_the_nodes(packet)) && is_reserved_port(to))
        return -EEXIST;
    if (attempt >= PATIENT_ATTEMPTS) {
        reverse_key(key, to, to->side);
        if (holder_after_eviction(key) != HELD_BY_NOBODY)
            return -EEXIST;
    } else if (is_direct_connection(to, packet->now)) { // A sighting may be stale or forged, so not for ever.
        return -EEXIST;
    }
    if (used_on_another_path(packet, key))
        return -EEXIST;
    reverse_key(key, to, to->side);
    return used_without_flow(skb, packet, key) ? -EEXIST : flow_insert(key, &packet->reply);
}

static __always_inline enum drop_reason reason_for(int error) {
    if (!error)
        return DROP_NONE;
    return error == -E2BIG ? DROP_TABLE_FULL : DROP_NO_MEMORY;
}

// Inserts packet->reply as the partner of packet->flow, whose source port it keeps if it can.
// Returns why it could not, or DROP_NONE.
static __always_inline enum drop_reason claim_reply_tuple(struct __sk_buff *skb, struct packet *packet) {
#pragma nounroll
    for (__u32 attempt = 0; attempt < PORT_ATTEMPTS; attempt++) {
        int error = try_source_port(skb, packet, attempt);
        if (error != -EEXIST)
            return reason_for(error);
    }
    return DROP_NO_SOURCE_PORT;
}
