// Reading IP and transport headers, for tc and XDP alike.
#pragma once

#include "packet.h"

#define IPV4_DONT_FRAGMENT 0x4000
#define IPV4_MORE_FRAGMENTS 0x2000
#define IPV4_OFFSET_MASK 0x1fff

#define UDP_HEADER_LENGTH 8
#define SCTP_HEADER_LENGTH 12

enum sctp_chunk {
    SCTP_INIT = 1,
    SCTP_INIT_ACK = 2,
    SCTP_ABORT = 6,
    SCTP_SHUTDOWN_COMPLETE = 14,
};

static __always_inline bool describe_ipv4(const struct iphdr *header, struct datagram *ip) {
    if (header->version != 4 || header->ihl < 5)
        return false;
    __u16 fragment = bpf_ntohs(header->frag_off);
    set_v4(&ip->key.source, header->saddr);
    set_v4(&ip->key.destination, header->daddr);
    ip->protocol = header->protocol;
    ip->l4 = ip->l3 + header->ihl * 4;
    ip->length = bpf_ntohs(header->tot_len);
    ip->fragment_id = bpf_ntohs(header->id);
    ip->fragment_offset = (fragment & IPV4_OFFSET_MASK) * 8;
    ip->header_checksum = header->check;
    ip->is_v6 = false;
    ip->is_fragment = (fragment & (IPV4_MORE_FRAGMENTS | IPV4_OFFSET_MASK)) != 0;
    ip->more_fragments = (fragment / IPV4_MORE_FRAGMENTS) & 1;
    ip->routers_may_fragment = ((fragment ^ IPV4_DONT_FRAGMENT) / IPV4_DONT_FRAGMENT) & 1;
    ip->ttl = header->ttl;
    ip->traffic_class = header->tos;
    return true;
}

static __always_inline bool read_ipv4(void *context, bool in_xdp, struct datagram *ip) {
    struct iphdr header;
    return !load_header(context, in_xdp, ip->l3, &header, sizeof(header)) && describe_ipv4(&header, ip);
}

// Describes the fixed header only. parse.h handles extension headers.
static __always_inline bool describe_ipv6(const struct ipv6hdr *header, struct datagram *ip) {
    if (header->version != 6)
        return false;
    __builtin_memcpy(&ip->key, __builtin_assume_aligned(&header->saddr, 4), 2 * sizeof(struct address));
    ip->protocol = header->nexthdr;
    ip->l4 = ip->l3 + sizeof(*header);
    ip->length = sizeof(*header) + bpf_ntohs(header->payload_len);
    ip->fragment_offset = 0;
    ip->is_v6 = true;
    ip->is_fragment = false;
    ip->more_fragments = false;
    ip->routers_may_fragment = false;
    ip->ttl = header->hop_limit;
    ip->traffic_class = header->priority << 4 | header->flow_lbl[0] >> 4;
    // A v4-mapped address in an IPv6 packet could match an IPv4 flow, so such a packet is not parsed.
    return !is_v4(&ip->key.source) && !is_v4(&ip->key.destination);
}

static __always_inline bool read_ipv6(void *context, bool in_xdp, struct datagram *ip) {
    struct ipv6hdr header __attribute__((aligned(8)));
    return !load_header(context, in_xdp, ip->l3, &header, sizeof(header)) && describe_ipv6(&header, ip);
}

static __always_inline void describe_tcp(const struct tcp_header *header, struct packet *packet) {
    packet->seq = bpf_ntohl(header->seq);
    packet->ack = bpf_ntohl(header->ack);
    packet->tcp_flags = header->flags;
    packet->l4_checksum = header->checksum;
    packet->l4_header_length = (header->words >> 4) * 4;
}

static __always_inline void describe_udp(const struct udp_header *header, struct packet *packet) {
    packet->l4_checksum = header->checksum;
    packet->l4_header_length = UDP_HEADER_LENGTH;
}

static __always_inline void describe_sctp(struct packet *packet, __u32 tag, __u8 chunk, __u32 initiate_tag) {
    packet->l4_header_length = SCTP_HEADER_LENGTH;
    packet->seq = tag;
    packet->ack = tag;
    packet->tcp_flags = TCP_ACK;
    if (chunk == SCTP_INIT || chunk == SCTP_INIT_ACK) {
        packet->seq = initiate_tag - 1; // The peer's use of the tag then looks like an ACK of this SYN.
        packet->tcp_flags = chunk == SCTP_INIT ? TCP_SYN : TCP_SYN | TCP_ACK;
    } else if (chunk == SCTP_ABORT || chunk == SCTP_SHUTDOWN_COMPLETE) {
        packet->tcp_flags = TCP_RST;
    }
}

// Returns false for an unsupported protocol or a truncated header.
static __always_inline bool read_transport(void *context, bool in_xdp, struct packet *packet) {
    struct datagram *ip = &packet->ip;
    struct tcp_header header = {};
    __u32 available = l4_length(packet);
    if (ip->protocol == IPPROTO_TCP) {
        if (available < sizeof(header) || load_header(context, in_xdp, ip->l4, &header, sizeof(header)))
            return false;
        describe_tcp(&header, packet);
    } else if (ip->protocol == IPPROTO_UDP) {
        if (available < UDP_HEADER_LENGTH || load_header(context, in_xdp, ip->l4, &header, UDP_HEADER_LENGTH))
            return false;
        describe_udp((const struct udp_header *)&header, packet);
    } else if (ip->protocol == IPPROTO_SCTP && !in_xdp) {
        __be32 initiate_tag = 0;
        if (available < SCTP_HEADER_LENGTH + 4 ||
            bpf_skb_load_bytes(context, ip->l4, &header, SCTP_HEADER_LENGTH + 4))
            return false;
        // Only INIT and INIT ACK chunks have an initiate tag. A failed load leaves zero.
        bpf_skb_load_bytes(context, ip->l4 + SCTP_HEADER_LENGTH + 4, &initiate_tag, sizeof(initiate_tag));
        describe_sctp(packet, bpf_ntohl(header.seq), header.words, bpf_ntohl(initiate_tag));
    } else {
        return false;
    }
    ip->key.source_port = header.source_port;
    ip->key.destination_port = header.destination_port;
    return true;
}

static __always_inline bool fits_in_frame(const struct datagram *ip, __u32 frame_length) {
    return ip->length >= ip->l4 - ip->l3 && ip->l3 + ip->length <= frame_length;
}

static __always_inline void start_packet(struct packet *packet, enum side side) {
    packet->ip.key.protocol = packet->ip.protocol;
    packet->ip.key.side = side;
    packet->tcp_flags = 0;
    packet->is_icmp_error = false;
    packet->is_retry = false;
    packet->has_released = false;
    packet->is_rejected = false;
    packet->tunnel_kind = TUNNEL_KIND_NONE;
    packet->passage = PASSAGE_NONE;
    packet->service_id = 0;
    packet->shape = SHAPE_WHOLE;
}
