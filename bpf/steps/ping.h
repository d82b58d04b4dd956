// Answering echo requests for a Service's address.
//
// An address that answers has a frontend with the protocol ICMP and the port 0, so a request meets the same
// policy as a new connection. The ingress hook applies that policy, because only there is the source not yet
// masqueraded. The request then goes through the node's firewall, and the egress hook turns it into the reply
// where it would have left the node.
//
// The reply is the request with its addresses swapped and another type, so it can have any size, and each
// fragment is turned round by itself.
#pragma once

#include "../lib/node.h"
#include "../packet/headers.h"
#include "../packet/rebuild.h"
#include "../report/counters.h"
#include "../send/redirect.h"
#include "../send/refuse.h"
#include "../send/route.h"
#include "../send/tag.h"
#include "../service/frontend.h"
#include "existing_flow.h"

#define ICMP_ECHO_REPLY 0
#define ICMP_ECHO_REQUEST 8
#define ICMPV6_ECHO_REQUEST 128
#define ICMPV6_ECHO_REPLY 129

// An ICMP header's first two bytes: the type, and the code 0.
static __always_inline __be16 echo_type(bool is_v6, bool is_reply) {
    __u16 request = is_v6 ? ICMPV6_ECHO_REQUEST : ICMP_ECHO_REQUEST;
    __u16 reply = is_v6 ? ICMPV6_ECHO_REPLY : ICMP_ECHO_REPLY;
    return bpf_htons((is_reply ? reply : request) << 8);
}

// Whether the packet is an echo request for an address that answers, whose frontend is then in
// packet->decision. A later fragment does not show its type, and is taken for a request's.
__noinline int find_pinged_frontend(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    const struct datagram *ip = &packet->ip;
    __be16 type = 0;
    if (ip->protocol != (ip->is_v6 ? PROTOCOL_ICMPV6 : IPPROTO_ICMP))
        return false;
    if (!ip->fragment_offset &&
        (l4_length(packet) < sizeof(struct icmp_header) ||
         bpf_skb_load_bytes(skb, ip->l4, &type, sizeof(type)) || type != echo_type(ip->is_v6, false)))
        return false;
    struct flow_query *query = &packet->decision.query;
    build_query(packet, arrival_of(packet));
    query->protocol = IPPROTO_ICMP;
    query->port = 0;
    return find_frontend(&packet->decision) && !configured(CONFIG_DRAINING) && has_unicast_source(packet) &&
           !is_local_address(&ip->key.destination);
}

// Returns CONTINUE if the request is to be answered, or else the hook's verdict.
static __always_inline int apply_policy_to_ping(struct packet *packet) {
    enum outcome outcome = apply_policy(&packet->decision);
    if (outcome == OUTCOME_DROP) // The agent may be replacing the source ranges (see `decide`).
        outcome = apply_policy(&packet->decision);
    if (outcome == OUTCOME_DROP)
        return drop(packet, packet->decision.reason);
    return outcome == OUTCOME_TRANSLATE ? CONTINUE : NEXT;
}

static __always_inline long restart_ttl(struct __sk_buff *skb, const struct datagram *ip) {
    __u8 ttl = ANSWER_TTL;
    if (ip->is_v6)
        return bpf_skb_store_bytes(skb, ip->l3 + offsetof(struct ipv6hdr, hop_limit), &ttl, sizeof(ttl),
                                   BPF_F_RECOMPUTE_CSUM);
    return bpf_skb_store_bytes(skb, ip->l3 + offsetof(struct iphdr, ttl), &ttl, sizeof(ttl), 0) ||
           bpf_l3_csum_replace(skb, ip->l3 + offsetof(struct iphdr, check), bpf_htons(ip->ttl << 8),
                               bpf_htons(ANSWER_TTL << 8), sizeof(__be16));
}

// Swapping the addresses changes no checksum. Returns nonzero on failure.
__noinline int turn_into_echo_reply(struct __sk_buff *skb, const struct packet *packet) {
    if (!packet)
        return -EFAULT;
    const struct datagram *ip = &packet->ip;
    struct address both[2] = {ip->key.destination, ip->key.source};
    __be32 both_v4[2] = {both[0].words[3], both[1].words[3]};
    if (ip->is_v6
            ? bpf_skb_store_bytes(skb, ip->l3 + offsetof(struct ipv6hdr, saddr), both, sizeof(both), 0)
            : bpf_skb_store_bytes(skb, ip->l3 + offsetof(struct iphdr, saddr), both_v4, sizeof(both_v4), 0))
        return -EFAULT;
    // A later fragment keeps its TTL. One whose source answers too would otherwise go to and fro for ever.
    if (ip->fragment_offset)
        return 0;
    __be16 type = echo_type(ip->is_v6, true);
    // An IPv4 reply may be all zeros, and then only the checksum ffff is right.
    return restart_ttl(skb, ip) || bpf_skb_store_bytes(skb, ip->l4, &type, sizeof(type), 0) ||
           bpf_l4_csum_replace(skb, ip->l4 + offsetof(struct icmp_header, checksum),
                               echo_type(ip->is_v6, false), type,
                               sizeof(type) | BPF_F_MARK_MANGLED_0 | BPF_F_MARK_ENFORCE);
}

// False if the kernel would never bring the packet to an egress hook: there is no route, or the address is on
// the node's own link and no neighbour has it, as when the node announces a load balancer's address by ARP.
static __always_inline bool would_leave_node(struct __sk_buff *skb, struct packet *packet) {
    const struct address *destination = &packet->ip.key.destination;
    int answer = find_route(skb, packet, &packet->ip.key, ANY_LENGTH);
    if (answer != BPF_FIB_LKUP_RET_NO_NEIGH)
        return answer == BPF_FIB_LKUP_RET_SUCCESS;
    const __u32 *hop = packet->route.ipv6_dst;
    if (packet->route.family == AF_INET)
        return packet->route.ipv4_dst != destination->words[3];
    return hop[0] != destination->words[0] || hop[1] != destination->words[1] ||
           hop[2] != destination->words[2] || hop[3] != destination->words[3];
}

// The ingress hook's step for a packet without ports. Returns the hook's verdict.
__noinline int admit_ping(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || !find_pinged_frontend(skb, packet))
        return NEXT;
    int verdict = apply_policy_to_ping(packet);
    if (verdict != CONTINUE)
        return verdict;
    if (!would_leave_node(skb, packet))
        return turn_into_echo_reply(skb, packet) ? drop(packet, DROP_REWRITE_FAILED) : reflect(skb, packet);
    set_tag(skb, TAG_UNMATCHED);
    return NEXT;
}

// Whether a forwarded request that no ingress hook admitted comes from a pod that has no hook yet. If the CNI
// has masqueraded it, source ranges cannot be checked.
static __always_inline bool is_unhooked_pods_ping(const struct __sk_buff *skb, const struct packet *packet) {
    struct device_link origin = {};
    if (read_link(skb->ingress_ifindex, &origin) && (origin.kind == DEVICE_UPLINK || is_bridge_port(&origin)))
        return false;
    return !has_balancer_ranges(&packet->decision.frontend) || !is_local_address(&packet->ip.key.source);
}

// The egress hook's step for a packet without ports. Returns NEXT if it is no request to be answered, or else
// the hook's verdict.
__noinline int answer_ping(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    if (!packet || !find_pinged_frontend(skb, packet))
        return NEXT;
    if (tag != TAG_UNMATCHED) {
        if (skb->ingress_ifindex) {
            if (!is_unhooked_pods_ping(skb, packet))
                return NEXT;
            packet->decision.query.arrival = ARRIVAL_POD;
            packet->decision.query.device_flags = DEVICE_FLAG_POD_SOURCE;
        }
        int verdict = apply_policy_to_ping(packet);
        if (verdict != CONTINUE)
            return verdict;
    }
    if (turn_into_echo_reply(skb, packet))
        return drop(packet, DROP_REWRITE_FAILED);
    return receive_on(skb, packet, packet->device.routed_ifindex);
}
