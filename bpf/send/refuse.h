// Refusing a packet: it is turned into a TCP reset or an ICMP error that comes from its destination.
#pragma once

#include "../packet/checksum.h"
#include "../packet/parse.h"
#include "../packet/rebuild.h"
#include "../report/counters.h"
#include "redirect.h"

#define ICMPV6_TOO_BIG 2
#define ICMPV6_TIME_EXCEEDED 3

#define ANSWER_BYTES 256
#define QUOTE_BYTES (ANSWER_BYTES - sizeof(struct icmp_header))

static __always_inline __u32 build_reset(struct packet *packet) {
    struct tcp_header *reset = (struct tcp_header *)packet->buffer;
    reset->source_port = packet->ip.key.destination_port;
    reset->destination_port = packet->ip.key.source_port;
    reset->words = sizeof(*reset) / 4 << 4;
    if (packet->tcp_flags & TCP_ACK) {
        reset->seq = bpf_htonl(packet->ack);
        reset->flags = TCP_RST;
    } else {
        __u32 taken = l4_length(packet) - packet->l4_header_length + !!(packet->tcp_flags & TCP_SYN) +
                      !!(packet->tcp_flags & TCP_FIN);
        reset->ack = bpf_htonl(packet->seq + taken);
        reset->flags = TCP_RST | TCP_ACK;
    }
    return sizeof(*reset);
}

// Builds the error in packet->buffer. Returns its length, or 0 on failure.
static __always_inline __u32 build_icmp_error(struct __sk_buff *skb, struct packet *packet,
                                              enum drop_reason reason) {
    struct icmp_header *error = (struct icmp_header *)packet->buffer;
    bool is_v6 = packet->ip.is_v6;
    if (reason == DROP_TOO_BIG) {
        error->type = is_v6 ? ICMPV6_TOO_BIG : ICMP_UNREACHABLE;
        error->code = is_v6 ? 0 : ICMP_FRAGMENTATION_NEEDED;
        error->mtu = bpf_htonl(packet->route.mtu_result);
    } else if (reason == DROP_TTL_EXPIRED) {
        error->type = is_v6 ? ICMPV6_TIME_EXCEEDED : ICMP_TIME_EXCEEDED;
    } else {
        error->type = is_v6 ? ICMPV6_UNREACHABLE : ICMP_UNREACHABLE;
        error->code = is_v6 ? ICMPV6_PORT_UNREACHABLE : ICMP_PORT_UNREACHABLE;
    }
    __u64 quoted = packet->ip.length < QUOTE_BYTES ? packet->ip.length : QUOTE_BYTES;
    if (!IS_USABLE_LENGTH(quoted, QUOTE_BYTES) || bpf_skb_load_bytes(skb, packet->ip.l3, error + 1, quoted))
        return 0;
    packet->ip.protocol = is_v6 ? PROTOCOL_ICMPV6 : IPPROTO_ICMP;
    return sizeof(*error) + quoted;
}

static __always_inline bool has_unicast_source(const struct packet *packet) {
    const struct address *source = &packet->ip.key.source;
    __u8 first_byte = bpf_ntohl(source->words[packet->ip.is_v6 ? 0 : 3]) >> 24;
    return packet->ip.is_v6 ? first_byte != 0xff && (source->halves[0] || source->halves[1])
                            : first_byte != 0 && (first_byte & 0xf0) != 0xe0 && first_byte != 0xff;
}

static __always_inline bool may_answer(const struct packet *packet) {
    return has_unicast_source(packet) && !packet->is_icmp_error && !packet->ip.fragment_offset &&
           !(packet->tcp_flags & TCP_RST);
}

static __always_inline void reverse_datagram(struct datagram *ip) {
    struct address sender = ip->key.source;
    ip->key.source = ip->key.destination;
    ip->key.destination = sender;
    ip->ttl = ANSWER_TTL;
    ip->traffic_class = 0;
    ip->is_fragment = false;
    ip->more_fragments = false;
}

// Drops the packet and tells its sender. The packet must not have been rewritten yet.
__noinline int refuse(struct __sk_buff *skb, struct packet *packet, enum drop_reason reason) {
    if (!packet || !may_answer(packet))
        return drop(packet, reason);
    report_rejected(packet, TRACE_REFUSED, reason);
    struct datagram *ip = &packet->ip;
    bool resets = ip->protocol == IPPROTO_TCP && has_l4_header(packet) && reason != DROP_TOO_BIG &&
                  reason != DROP_TTL_EXPIRED;
    __builtin_memset(packet->buffer, 0, ANSWER_BYTES);
    __u32 length = resets ? build_reset(packet) : build_icmp_error(skb, packet, reason);
    reverse_datagram(ip);

    __u32 pseudo = ip->protocol == IPPROTO_ICMP ? 0 : pseudo_header_sum(&ip->key, ip->protocol, length);
    __u16 checksum = ~fold((__u32)bpf_csum_diff(NULL, 0, (__be32 *)packet->buffer, ANSWER_BYTES, pseudo));
    if (resets)
        ((struct tcp_header *)packet->buffer)->checksum = checksum;
    else
        ((struct icmp_header *)packet->buffer)->checksum = checksum;
    if (!length || rebuild(skb, packet, length))
        return DROP;
    if (packet->tunnel_kind)
        return ANSWER;
    return ip->key.side == SIDE_INGRESS ? reflect(skb, packet)
                                        : receive_on(skb, packet, packet->device.routed_ifindex);
}
