// Translating a packet whose flow is known, and sending it where the flow's path leads.
#pragma once

#include "../flow/open.h"
#include "../packet/rewrite.h"
#include "refuse.h"
#include "split.h"

// The largest IP packet that this one becomes on the wire.
static __always_inline __u32 wire_length(const struct __sk_buff *skb, const struct packet *packet) {
    __u32 segment = packet->ip.l4 - packet->ip.l3 + packet->l4_header_length + skb->gso_size;
    // An SCTP bundle has no one segment size, and its sender keeps each packet within the MTU.
    if (skb->gso_size && packet->ip.protocol == IPPROTO_SCTP)
        return ANY_LENGTH;
    return skb->gso_size && segment < packet->ip.length ? segment : packet->ip.length;
}

// The packet in hand still goes by the neighbour table, which keeps its entry fresh.
__noinline int remember_route(struct packet *packet) {
    const struct device_link *out = packet ? recent_link(packet, packet->route.ifindex) : NULL;
    struct flow_entry *live =
        out && out->header_length ? flow_get_own(&packet->ip.key, packet->flow.id) : NULL;
    if (live && !(live->flags & ENTRY_TO_POD))
        admit_by_route(packet, live);
    return 0;
}

// Does a router's work, for the paths that go round the kernel's.
__noinline int forward(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    const struct flow_entry *flow = &packet->flow;
    if (flow->path == PATH_BYPASS) {
        if (packet->ip.ttl <= 1)
            return refuse(skb, packet, DROP_TTL_EXPIRED);
        count_event(EVENT_BYPASSED);
    }
    bool too_big = false;
    bool unresolved = false;
    bool admitted = is_admitted(packet, flow, wire_length(skb, packet));
    if (!admitted && !(flow->flags & (ENTRY_TO_POD | ENTRY_TO_NODE))) {
        int answer = find_route(skb, packet, &flow->to, wire_length(skb, packet));
        if (answer == BPF_FIB_LKUP_RET_SUCCESS && flow->path == PATH_BYPASS)
            remember_route(packet);
        too_big = answer == BPF_FIB_LKUP_RET_FRAG_NEEDED;
        unresolved = answer == BPF_FIB_LKUP_RET_NO_NEIGH;
        if (too_big && !may_split(skb, packet))
            return refuse(skb, packet, DROP_TOO_BIG);
        if (!too_big && !has_route(answer))
            return drop(packet, DROP_NO_ROUTE);
    }

    enum drop_reason reason = rewrite(skb, packet);
    if (reason)
        return drop(packet, reason);
    if (flow->flags & ENTRY_TO_POD)
        return send_into_pod(skb, packet);
    if (admitted)
        return send_as_admitted(skb, packet);
    // A packet that has waited for a neighbour leaves by the route attached to it, here the frontend's.
    if ((flow->flags & ENTRY_TO_NODE) || (unresolved && packet->ip.key.side == SIDE_EGRESS))
        return relay(skb, packet);
    return too_big ? split(skb, packet) : send_by_route(skb, packet);
}

__noinline int has_tcp_socket(struct __sk_buff *skb, const struct flow_key *key) {
    if (!key)
        return false;
    struct bpf_sock_tuple tuple = {};
    __u32 size = fill_socket_tuple(&tuple, key, false);
    struct bpf_sock *socket = bpf_skc_lookup_tcp(skb, &tuple, size, BPF_F_CURRENT_NETNS, 0);
    if (!socket)
        return false;
    bpf_sk_release(socket);
    return true;
}

// At lo's ingress hook, for a packet that `relay` or `split` sent there.
__noinline int finish_relay(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    if (!packet)
        return DROP;
    enum drop_reason reason =
        tag >= TAG_FIRST_PIECE ? cut_piece(skb, packet, tag - TAG_FIRST_PIECE) : DROP_NONE;
    if (reason)
        return drop(packet, reason);
    struct flow_key *key = &packet->ip.key;
    if (is_local_address(&key->destination)) {
        // IPv4 resets a SYN to a closed port only if its route is of the local type, and the one below is
        // not.
        if (is_syn(packet) && !packet->ip.is_v6 && !has_tcp_socket(skb, key)) {
            packet->flow.service_id = 0;
            return refuse(skb, packet, DROP_NO_LISTENER);
        }
        // Sent through lo with a local route attached, it skips the checks that reject a local or loopback
        // source, so neither accept_local nor route_localnet is needed.
        set_tag(skb, TAG_RECEIVED);
        return (int)bpf_redirect_neigh(LOOPBACK_IFINDEX, NULL, 0, 0);
    }
    if (!has_route(find_route(skb, packet, key, ANY_LENGTH)))
        return drop(packet, DROP_NO_ROUTE);
    return send_by_route(skb, packet);
}

// The kernel routed this reply by the backend's address. If the frontend's address, which it is about to get,
// is routed back the way the request came, it goes there: that device's hook then translates it.
__noinline int steer_reply(struct __sk_buff *skb, struct packet *packet) {
    struct device_link origin = {};
    if (!packet || !read_link(packet->flow.to_ifindex, &origin) || !origin.header_length ||
        !has_route(find_route(skb, packet, &packet->flow.to, wire_length(skb, packet))) ||
        packet->route.ifindex != origin.ifindex)
        return CONTINUE;
    return ensure_ethernet(skb, packet) ? drop(packet, DROP_REWRITE_FAILED) : send_to_next_hop(packet);
}
