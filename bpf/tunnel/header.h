// The tunnel, which carries an outside client's packets to the backend's node with their source unchanged.
//
// The entry node chooses the backend, and puts each request, as the client sent it, in a UDP datagram that
// names that backend. The backend's node unwraps it, and treats it as if the client had called the frontend
// there. Replies are translated there too, and then go back through the tunnel or straight to the client. So
// the backend's node has the only translation, and any other node can take the entry node's place.
//
//   header.h    the outer headers
//   send.h      sending a packet to a peer
//   pieces.h    a packet that is too long for that
//   receive.h   accepting and unwrapping a peer's packet, and keeping others from forging one
//   entry.h     a flow at its entry node
//   state.h     following its connection there
//   firewall.h  showing the requests to the entry node's rules
//   replies.h   a flow's replies at the backend's node
#pragma once

#include "../lib/peers.h"
#include "../packet/checksum.h"
#include "../packet/headers.h"
#include "../packet/rebuild.h"

#define FIRST_OUTER_PORT 49152
#define DSCP_MASK 0xfc
#define OVERHEAD_V4 (sizeof(struct outer_v4) - offsetof(struct outer_v4, ip))
#define OVERHEAD_V6 (sizeof(struct outer_v6) - offsetof(struct outer_v6, ip))

static __always_inline __u32 overhead_of(const struct packet *packet) {
    return packet->ip.is_v6 ? OVERHEAD_V6 : OVERHEAD_V4;
}

static __always_inline const struct address *own_address(const struct config *settings, bool is_v6) {
    return is_v6 ? &settings->node_v6 : &settings->node_v4;
}

// Sets packet->tunnel.peer. Like a device, it is cached for the current jiffy.
static __always_inline bool find_peer(struct packet *packet, const struct address *address) {
    struct tunnel *tunnel = &packet->tunnel;
    if (tunnel->peer_jiffy == packet->cpu_cache.jiffy && same_address(&tunnel->peer.key.address, address))
        return true;
    tunnel->peer_jiffy = read_peer(address, &tunnel->peer) ? packet->cpu_cache.jiffy : 0;
    return tunnel->peer_jiffy;
}

static __always_inline bool has_peers_token(const struct tunnel *tunnel) {
    return same_words(tunnel->header.token, tunnel->peer.token, sizeof(tunnel->peer.token));
}

// Starts the header of a packet for packet->tunnel.peer.
static __always_inline void start_header(struct packet *packet, enum tunnel_kind kind, __u8 flags) {
    struct tunnel *tunnel = &packet->tunnel;
    tunnel->header.magic = bpf_htons(TUNNEL_MAGIC);
    tunnel->header.kind = kind;
    tunnel->header.flags = flags;
    tunnel->header.backend_port = packet->flow.backend_port;
    tunnel->header.id = 0;
    *(__u64 *)tunnel->header.token = *(const __u64 *)tunnel->peer.token;
    tunnel->backend = packet->flow.backend;
}

// Sets the outer tuple for a packet with the tuple packet->to. The source port differs between flows, so that
// switches and NICs spread them over their paths and queues.
__noinline int address_to_peer(struct packet *packet) {
    const struct config *settings = only_entry(&config);
    if (!packet || !settings)
        return 0;
    const struct flow_key *inner = &packet->to;
    struct flow_key *outer = &packet->tunnel.tuple;
    __u64 hash = mix(inner->source.halves[1] + inner->destination.halves[1],
                     inner->source_port + inner->destination_port);
    outer->source = *own_address(settings, packet->ip.is_v6);
    outer->destination = packet->tunnel.peer.key.address;
    outer->source_port = bpf_htons(FIRST_OUTER_PORT | hash >> 50);
    outer->destination_port = packet->tunnel.peer.port ? packet->tunnel.peer.port : settings->tunnel_port;
    outer->protocol = IPPROTO_UDP;
    return 0;
}

// A length that does not fit its field is a GSO packet's, and the kernel sets it anew for each segment.
static __always_inline __be16 length_field(__u32 length) {
    return length > 0xffff ? 0 : bpf_htons(length);
}

// There is no UDP checksum, because the packet inside has its own, and so that GRO never merges the
// datagrams.
static __always_inline struct udp_header outer_udp(const struct flow_key *tuple, __u32 length) {
    return (struct udp_header){tuple->source_port, tuple->destination_port, length_field(length), 0};
}

// Fills packet->tunnel.outer for `length` bytes of payload, and for the MAC addresses in packet->hop. The
// outer header is not ECN-capable, because a mark on it would be lost.
__noinline int build_outer(struct packet *packet, __u32 length) {
    if (!packet)
        return 0;
    struct tunnel *tunnel = &packet->tunnel;
    const struct flow_key *tuple = &tunnel->tuple;
    __u8 dscp = packet->ip.traffic_class & DSCP_MASK;
    __builtin_memcpy(__builtin_assume_aligned(&tunnel->outer.v4.macs, 2),
                     __builtin_assume_aligned(packet->hop.macs, 2), sizeof(struct macs));
    if (packet->ip.is_v6) {
        struct outer_v6 *outer = &tunnel->outer.v6;
        length += OVERHEAD_V6 - sizeof(outer->ip);
        outer->type = bpf_htons(ETH_P_IPV6);
        *(__be32 *)&outer->ip = bpf_htonl(6U << 28 | dscp << 20 | tuple->source_port);
        outer->ip.payload_len = length_field(length);
        outer->ip.nexthdr = IPPROTO_UDP;
        outer->ip.hop_limit = ANSWER_TTL;
        __builtin_memcpy(&outer->ip.saddr, tuple, 2 * sizeof(struct address));
        outer->udp = outer_udp(tuple, length);
        outer->header = tunnel->header;
        outer->backend = tunnel->backend;
        return 0;
    }
    struct outer_v4 *outer = &tunnel->outer.v4;
    outer->type = bpf_htons(ETH_P_IP);
    outer->ip = (struct iphdr){.version = 4,
                               .ihl = sizeof(outer->ip) / 4,
                               .tos = dscp,
                               .tot_len = length_field(length + OVERHEAD_V4),
                               .frag_off = bpf_htons(IPV4_DONT_FRAGMENT),
                               .ttl = ANSWER_TTL,
                               .protocol = IPPROTO_UDP};
    outer->ip.saddr = tuple->source.words[3];
    outer->ip.daddr = tuple->destination.words[3];
    const __u32 *words = (const __u32 *)&outer->ip;
    outer->ip.check = ~fold((__u64)words[0] + words[1] + words[2] + words[3] + words[4]);
    outer->udp = outer_udp(tuple, length + OVERHEAD_V4 - sizeof(outer->ip));
    outer->header = tunnel->header;
    outer->backend = tunnel->backend.words[3];
    return 0;
}

// Overwrites the start of the frame with the Ethernet and outer headers.
static __always_inline long store_outer(struct __sk_buff *skb, struct packet *packet, __u32 length) {
    build_outer(packet, length);
    const void *start = &packet->tunnel.outer.v4.macs;
    return packet->ip.is_v6 ? bpf_skb_store_bytes(skb, 0, start, ETH_HLEN + OVERHEAD_V6, 0)
                            : bpf_skb_store_bytes(skb, 0, start, ETH_HLEN + OVERHEAD_V4, 0);
}

// Reads the tunnel's header from a UDP datagram, and returns whether it is one.
static __always_inline bool read_tunnel_header(void *context, bool in_xdp, struct packet *packet) {
    struct tunnel_header *header = &packet->tunnel.header;
    return has_l4_header(packet) && l4_length(packet) >= UDP_HEADER_LENGTH + sizeof(*header) &&
           !load_header(context, in_xdp, packet->ip.l4 + UDP_HEADER_LENGTH, header, sizeof(*header)) &&
           header->magic == bpf_htons(TUNNEL_MAGIC);
}
