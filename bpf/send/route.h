// Route lookups in the kernel's FIB.
#pragma once

#include "../lib/checked_read.h"
#include "../lib/node.h"
#include "../packet/packet.h"

#define AF_INET 2
#define AF_INET6 10

// A length that fits every route's MTU. With zero, the kernel would check the length of the current packet
// instead.
#define ANY_LENGTH 1

// Fills packet->route for a packet with `key` that this node sends. Returns the result of bpf_fib_lookup.
__noinline int find_route(struct __sk_buff *skb, struct packet *packet, const struct flow_key *key,
                          __u32 length) {
    if (!packet || !key)
        return -EFAULT;
    struct bpf_fib_lookup *route = &packet->route;
    *route = (struct bpf_fib_lookup){
        .l4_protocol = key->protocol,
        .sport = key->source_port,
        .dport = key->destination_port,
        .tot_len = length > 0xffff ? 0xffff : length,
        .ifindex = LOOPBACK_IFINDEX,
    };
    if (packet->ip.is_v6) {
        route->family = AF_INET6;
        __builtin_memcpy(route->ipv6_src, &key->source, sizeof(route->ipv6_src));
        __builtin_memcpy(route->ipv6_dst, &key->destination, sizeof(route->ipv6_dst));
    } else {
        route->family = AF_INET;
        route->ipv4_src = key->source.words[3];
        route->ipv4_dst = key->destination.words[3];
    }
    int answer = (int)bpf_fib_lookup(skb, route, sizeof(*route), 0);
    if (answer != BPF_FIB_LKUP_RET_FWD_DISABLED)
        return answer;
    // The helper works only for a device that has forwarding on, although the node's own packets need no
    // forwarding. Retry with such a device.
    __u32 ifindex = LOOPBACK_IFINDEX;
    const struct device *loopback = lookup_twice(&devices, &ifindex);
    if (!loopback)
        return answer;
    route->ifindex = packet->ip.is_v6 ? loopback->forwarder_v6 : loopback->forwarder_v4;
    return (int)bpf_fib_lookup(skb, route, sizeof(*route), 0);
}

// An unresolved neighbour still counts as a route, because bpf_redirect_neigh resolves it.
static __always_inline bool has_route(int answer) {
    return answer == BPF_FIB_LKUP_RET_SUCCESS || answer == BPF_FIB_LKUP_RET_NO_NEIGH;
}

static __always_inline bool sent_by_next_hop(struct __sk_buff *skb, const struct packet *packet) {
    __u16 sender[3];
    const __u16 *hop = (const __u16 *)packet->route.dmac;
    return !bpf_skb_load_bytes(skb, ETH_ALEN, sender, sizeof(sender)) && sender[0] == hop[0] &&
           sender[1] == hop[1] && sender[2] == hop[2];
}

// Strict reverse-path filtering, for packets that will bypass the kernel's own check. A route cannot tell the
// pods on a bridge apart, so there the sender's MAC address must match the neighbour entry.
__noinline int source_is_behind_device(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    reverse_key(&packet->reverse_path, &packet->ip.key, SIDE_EGRESS);
    int answer = find_route(skb, packet, &packet->reverse_path, ANY_LENGTH);
    if (!has_route(answer) || packet->route.ifindex != packet->device.routed_ifindex)
        return false;
    return !is_bridged_pod(&packet->device) || answer == BPF_FIB_LKUP_RET_NO_NEIGH ||
           sent_by_next_hop(skb, packet);
}
