// The flows of `veer probe`. They differ from others only in that the probe chooses their backend, and that
// they always pass netfilter instead of using a cached verdict.
#pragma once

#include "../layout/probe.h"
#include "../packet/packet.h"
#include "../report/counters.h"
#include "../service/backend.h"
#include "../service/frontend.h"

// This check is all that a SYN or a datagram pays while no probe runs.
static __always_inline bool probe_is_running(const struct packet *packet) {
    const struct probe_steering *steering = only_entry(&probe_steering);
    return steering && packet->now < steering->until;
}

// Whether the packet, whose query is in packet->decision, is the running probe's. If so, the backend that its
// mark names is put in the decision.
__noinline int is_probe_request(struct __sk_buff *skb, struct packet *packet) {
    const struct probe_steering *steering = only_entry(&probe_steering);
    if (!packet || !steering)
        return false;
    struct decision *decision = &packet->decision;
    const struct flow_query *query = &decision->query;
    if (query->port != steering->port || query->protocol != steering->protocol ||
        query->arrival != steering->arrival || !same_address(&query->destination, &steering->frontend) ||
        (query->arrival != ARRIVAL_NODE && !same_address(&query->client, &steering->client)))
        return false;
    __u32 mark = packet->seq;
    if (query->protocol == IPPROTO_UDP) {
        __be32 tail[2] = {};
        if (bpf_skb_load_bytes(skb, packet->ip.l3 + packet->ip.length - sizeof(tail), tail, sizeof(tail)) ||
            tail[0] != bpf_htonl(PROBE_MAGIC))
            return false;
        mark = bpf_ntohl(tail[1]);
    }
    __u32 attempt = mark - steering->ticket;
    const struct probe_backend *backend = &steering->backends[attempt % PROBE_BACKENDS];
    decision->backend = (struct backend){.address = backend->address, .port = backend->port};
    return attempt < PROBE_ATTEMPTS;
}

// Keeps the prepared flow out of the balancing statistics.
static __always_inline void mark_as_probe(struct packet *packet) {
    packet->flow.flags &= ~(FLOW_COUNTED | FLOW_SIDELINES | FLOW_SECOND_CHOICE);
    packet->flow.flags |= FLOW_PROBE;
    if (packet->decision.query.arrival == ARRIVAL_UPLINK)
        packet->flow.flags |= FLOW_KEEPS_REPLIES;
}

// Whether the packet is about to leave for an outside address whose owner sent no request.
static __always_inline bool is_kept_reply(const struct packet *packet) {
    return UNLIKELY(packet->flow.flags & FLOW_KEEPS_REPLIES) && packet->role == ROLE_REVERSE;
}

// The drop is not counted against the Service.
static __always_inline int drop_for_probe(enum drop_reason reason) {
    return drop(NULL, reason);
}
