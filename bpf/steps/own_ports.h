// Keeping a port range from capturing the node's own traffic, where only the kernel's sockets or conntrack
// can tell. service/frontend.h has the rules that need neither.
#pragma once

#include "../conntrack/entries.h"
#include "../packet/packet.h"
#include "../service/port_ranges.h"

// Whether the flow is for a port range at one of this node's addresses, and a socket of the node would
// receive it. That may be a server's socket, a tunnel device's, or a UDP client's that awaits a reply.
__noinline int has_own_socket(struct __sk_buff *skb, const struct decision *decision) {
    if (!decision || !(decision->frontend.flags & FRONTEND_FLAG_OWN_ADDRESS))
        return false;
    const struct flow_query *query = &decision->query;
    struct flow_key key = {.source = query->client,
                           .destination = query->destination,
                           .source_port = query->client_port,
                           .destination_port = query->port};
    struct bpf_sock_tuple tuple = {};
    __u32 size = fill_socket_tuple(&tuple, &key, !is_v4(&key.destination));
    // A socket in TIME-WAIT hides its listener from bpf_sk_lookup_tcp, which then finds nothing.
    struct bpf_sock *socket = query->protocol == IPPROTO_TCP
                                  ? bpf_skc_lookup_tcp(skb, &tuple, size, BPF_F_CURRENT_NETNS, 0)
                                  : bpf_sk_lookup_udp(skb, &tuple, size, BPF_F_CURRENT_NETNS, 0);
    if (!socket)
        return false;
    bpf_sk_release(socket);
    return true;
}

// For a packet that matches a port range: whether it is for one of the node's sockets, or is the node's reply
// to a client that has the range's address.
static __always_inline bool is_nodes_own(struct __sk_buff *skb, struct packet *packet) {
    const struct flow_key *key = &packet->ip.key;
    return has_own_socket(skb, &packet->decision) ||
           (key->protocol == IPPROTO_UDP && key->side == SIDE_EGRESS &&
            ask_conntrack(skb, packet, key) == CONNTRACK_REPLY);
}

// Whether the CNI gave a forwarded packet a source in a port range, and conntrack cannot be asked about the
// replies.
static __always_inline bool was_masqueraded_into_range(const struct __sk_buff *skb,
                                                       const struct flow_key *key) {
    return !HAS_CONNTRACK && skb->ingress_ifindex &&
           is_in_port_range(&key->source, key->protocol, key->source_port);
}
