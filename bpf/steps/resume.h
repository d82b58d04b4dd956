// Taking up a TCP connection that began at another entry node. Maglev gives it the same backend here, and
// that backend's node still has its flow. If it has not, it resets the connection.
#pragma once

#include "../conntrack/entries.h"
#include "../flow/path.h"
#include "../service/backend.h"
#include "../service/forwarding.h"
#include "../tunnel/entry.h"
#include "query.h"

// For a packet that has no flow and cannot open one. Only conntrack can tell such a connection from one that
// another proxy serves.
static __always_inline bool may_resume(const struct packet *packet) {
    const struct config *settings = only_entry(&config);
    return settings && HAS_CONNTRACK && UNLIKELY(settings->resumes_flows) &&
           packet->device.kind == DEVICE_UPLINK && packet->ip.key.protocol == IPPROTO_TCP &&
           (packet->shape == SHAPE_WHOLE || packet->shape == SHAPE_ICMP_ERROR) &&
           !(packet->tcp_flags & TCP_SYN);
}

// An entry with DNAT alone is left from an earlier flow of the same connection (see tunnel/firewall.h).
__noinline int is_served_otherwise(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return true;
    enum conntrack_answer answer = use_conntrack(skb, packet, &packet->ip.key, ENTRY_READ);
    if (answer == CONNTRACK_TRANSLATED)
        return (packet->entry.status & CONNTRACK_STATUS_SRC_NAT) != 0;
    return answer == CONNTRACK_REPLY || socket_receives(skb, &packet->ip.key, BPF_F_CURRENT_NETNS);
}

// Returns CONTINUE with a prepared flow, or NEXT.
__noinline int prepare_to_resume(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return NEXT;
    struct decision *decision = &packet->decision;
    packet->passage = PASSAGE_RESUMED;
    build_query(packet, ARRIVAL_UPLINK);
    if (!find_frontend(decision) || !decision->frontend.forwarding ||
        decision->frontend.algorithm != ALGORITHM_MAGLEV || is_served_otherwise(skb, packet) ||
        decide(decision, FOR_AN_EXPLANATION) != OUTCOME_TRANSLATE)
        return NEXT;
    choose_forwarding(decision, &packet->tunnel.chosen);
    if (!decision->forwarding || choose_way(decision, false) >= WAY_NETFILTER)
        return NEXT;
    prepare_service_flow(packet, 0);
    packet->flow.flags = FLOW_SETTLED; // The first entry node has counted the connection.
    prepare_entry_flow(packet);
    count_event(EVENT_TUNNEL_RESUMED);
    return CONTINUE;
}
