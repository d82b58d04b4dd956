// Accepting and unwrapping a peer's packet, and keeping anyone else from sending one.
//
// A source address alone proves little, because the CNI masquerades pods to their node's address, and
// host-network pods share it. So a node lets nothing leave for a peer's tunnel port but what its programs
// send, and the agent's hellos. The token guards against senders that pass no such hook: outside hosts that
// forge a node's address, and pods on a node without veer.
#pragma once

#include "../conntrack/entries.h"
#include "../packet/parse.h"
#include "../send/redirect.h"
#include "../send/route.h"
#include "../table/find.h"
#include "header.h"
#include "pieces.h"
#include "send.h"

// At the egress hook, for a UDP datagram to the tunnel's port. Returns CONTINUE, or the hook's verdict.
__noinline int guard_tunnel(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || !read_tunnel_header(skb, false, packet) || !is_peer(&packet->ip.key.destination))
        return CONTINUE;
    __u32 came_by = ONCE(skb->ingress_ifindex);
    // A hello must arrive whole, because its length measures the path's MTU.
    if (!came_by)
        return packet->tunnel.header.kind >= TUNNEL_KIND_HELLO && !packet->ip.is_fragment
                   ? NEXT
                   : drop(packet, DROP_TUNNEL_SOURCE);
    const struct device_link *origin = cached_link(packet, came_by);
    bool is_between_peers = origin && origin->kind == DEVICE_UPLINK && is_peer(&packet->ip.key.source);
    return is_between_peers ? NEXT : drop(packet, DROP_TUNNEL_SOURCE);
}

static __always_inline bool is_for_own_tunnel(const struct packet *packet) {
    const struct config *settings = only_entry(&config);
    return settings && same_address(&packet->ip.key.destination, own_address(settings, packet->ip.is_v6));
}

// Call read_tunnel_header first. This sets packet->tunnel.peer.
static __always_inline bool is_from_peer(struct packet *packet) {
    const struct datagram *ip = &packet->ip;
    return packet->device.kind == DEVICE_UPLINK && !ip->is_fragment &&
           ip->l4 - ip->l3 == plain_header_length(ip) && find_peer(packet, &ip->key.source) &&
           has_peers_token(&packet->tunnel);
}

// Pods can put any source into an overlay, so a peer's packets may come by one only if the peer is routed
// there.
static __always_inline bool came_by_overlay(struct __sk_buff *skb, struct packet *packet) {
    return !(packet->device.flags & DEVICE_FLAG_IGNORES_MARKS) && !source_is_behind_device(skb, packet);
}

// A hello goes up to the agent, so that the node's firewall judges it. While no agent listens, it is sent
// back, so that a restart does not make the peer masquerade.
__noinline int pass_hello(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return NEXT;
    struct datagram *ip = &packet->ip;
    struct bpf_sock_tuple tuple = {};
    __u32 size = fill_socket_tuple(&tuple, &ip->key, ip->is_v6);
    struct bpf_sock *socket = bpf_sk_lookup_udp(skb, &tuple, size, BPF_F_CURRENT_NETNS, 0);
    if (socket) {
        bpf_sk_release(socket);
        return NEXT;
    }
    struct tunnel_header *header = &packet->tunnel.header;
    if (header->kind != TUNNEL_KIND_HELLO)
        return DROP;
    const __u16 *kind = (const __u16 *)&header->kind;
    __u16 before = *kind;
    header->kind = TUNNEL_KIND_ECHO;
    COMPILER_BARRIER();
    packet->to = ip->key;
    packet->to.source = ip->key.destination;
    packet->to.destination = ip->key.source;
    // Swapping the addresses changes no checksum.
    if (bpf_l4_csum_replace(skb, ip->l4 + UDP_CHECKSUM_OFFSET, before, *kind,
                            BPF_F_MARK_MANGLED_0 | sizeof(before)) ||
        bpf_skb_store_bytes(skb, ip->l4 + UDP_HEADER_LENGTH, header, sizeof(*header), 0) ||
        write_addresses(skb, ip, &packet->to, 0, 0, 0))
        return drop(packet, DROP_REWRITE_FAILED);
    return relay(skb, packet);
}

// Reads the backend's address and the inner packet's source, and returns the uplink by which this node routes
// to that source, or 0 if there is none.
__noinline int uplink_to_client(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return 0;
    struct tunnel *tunnel = &packet->tunnel;
    struct flow_key *reply = &packet->reverse_path;
    __u32 inner = packet->ip.l3 + overhead_of(packet);
    *reply = (struct flow_key){};
    set_v4(&tunnel->backend, 0);
    if (packet->ip.is_v6
            ? bpf_skb_load_bytes(skb, inner - sizeof(tunnel->backend), &tunnel->backend,
                                 sizeof(tunnel->backend)) ||
                  bpf_skb_load_bytes(skb, inner + offsetof(struct ipv6hdr, saddr), &reply->destination,
                                     sizeof(reply->destination))
            : load_header(skb, false, inner - sizeof(__be32), &tunnel->backend.words[3], sizeof(__be32)) ||
                  load_header(skb, false, inner + offsetof(struct iphdr, saddr), &reply->destination.words[3],
                              sizeof(__be32)))
        return 0;
    reply->source = tunnel->backend;
    if (!has_route(find_route(skb, packet, reply, ANY_LENGTH)))
        return 0;
    if (packet->route.ifindex == packet->device.routed_ifindex)
        return (int)packet->device.ifindex;
    const struct device_link *link = cached_link(packet, packet->route.ifindex);
    return link && link->kind == DEVICE_UPLINK ? (int)link->ifindex : 0;
}

// Makes a declined request arrive again by its client's device, where it replaces its flow.
__noinline int take_back(struct __sk_buff *skb, struct packet *packet) {
    struct flow_record *record = packet && may_open_flow(packet) && find_flow(packet) == FOUND_FLOW
                                     ? record_of(&packet->handle)
                                     : NULL;
    if (!record || packet->role != ROLE_FORWARD)
        return drop(packet, DROP_UNKNOWN_FLOW);
    // Generic XDP sees the request again, but not its tag. An expired hop makes it leave the request to tc.
    if (packet->flow.path == PATH_TUNNEL)
        record->directions[DIRECTION_REQUESTS].hop.stamp--;
    __u32 ifindex = record->directions[DIRECTION_REQUESTS].expected;
    return ifindex & EXPECTED_POD ? drop(packet, DROP_UNKNOWN_FLOW)
                                  : inject(skb, packet, ifindex, TAG_DECLINED);
}

// Removes the outer headers, and parses the packet inside. Returns CONTINUE, or the hook's verdict.
__noinline int unwrap(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    const struct tunnel_header *header = &packet->tunnel.header;
    if (resize_front(skb, -(__s32)overhead_of(packet)) || !parse(skb, packet, SIDE_INGRESS))
        return drop(packet, DROP_REWRITE_FAILED);
    if (header->kind == TUNNEL_KIND_DECLINED)
        return take_back(skb, packet);
    packet->tunnel_kind = header->kind;
    if (header->kind != TUNNEL_KIND_REQUEST)
        return CONTINUE;
    packet->passage = header->flags & TUNNEL_FLAG_NODE_PORT ? PASSAGE_TO_NODE_PORT : PASSAGE_TUNNELLED;
    if (!is_syn(packet) || (header->flags & TUNNEL_FLAG_DIRECT_RETURN))
        return CONTINUE;
    packet->to = packet->ip.key;
    return route_to_peer(skb, packet) && clamp_mss(skb, packet) ? drop(packet, DROP_REWRITE_FAILED)
                                                                : CONTINUE;
}

// At the ingress hook, for a UDP datagram to the tunnel's port. Returns the hook's verdict, or CONTINUE. The
// workspace then describes the packet inside if there was one, and packet->tunnel_kind says so.
__noinline int leave_tunnel(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    if (!packet || !is_for_own_tunnel(packet) || !read_tunnel_header(skb, false, packet))
        return CONTINUE;
    const struct tunnel_header *header = &packet->tunnel.header;
    if (!is_from_peer(packet) || header->kind == TUNNEL_KIND_NONE ||
        (tag != TAG_REROUTED && came_by_overlay(skb, packet)))
        return drop(packet, DROP_TUNNEL_SOURCE);
    if (header->kind >= TUNNEL_KIND_HELLO)
        return pass_hello(skb, packet);
    if (header->kind == TUNNEL_KIND_FRONT) {
        store_front(skb, packet);
        return DROP;
    }
    if ((header->flags & TUNNEL_FLAG_HAS_FRONT) && !join_front(skb, packet))
        return drop(packet, DROP_TUNNEL_PIECE);
    if (header->kind == TUNNEL_KIND_REQUEST) {
        // The request must seem to come from the client, or rp_filter and rules about devices would misjudge
        // it.
        __u32 uplink = uplink_to_client(skb, packet);
        packet->tunnel.reaches_client = uplink != 0;
        if (uplink && uplink != packet->device.ifindex && tag != TAG_REROUTED)
            return inject(skb, packet, uplink, TAG_REROUTED);
    }
    return unwrap(skb, packet);
}
