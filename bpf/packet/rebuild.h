// Replacing the current packet with a new one in the same skb, since a program cannot allocate a packet.
#pragma once

#include "checksum.h"
#include "headers.h"
#include "packet.h"

#define ANSWER_TTL 64

// Reduces the packet to its link header and `length` bytes of undefined content, with no checksum offload
// pending.
static __always_inline long clear_packet(struct __sk_buff *skb, const struct packet *packet, __u32 length) {
    // No helper cancels checksum offload, but the kernel cancels it once more bytes have been cut from the
    // front than there were before the transport header.
    __u32 cut = packet->ip.l4 + sizeof(struct tcp_header);
    return bpf_skb_change_tail(skb, packet->ip.l3 + length + cut, 0) ||
           bpf_skb_adjust_room(skb, -(__s32)cut, BPF_ADJ_ROOM_NET, 0);
}

static __always_inline __u32 plain_header_length(const struct datagram *ip) {
    if (!ip->is_v6)
        return sizeof(struct iphdr);
    return sizeof(struct ipv6hdr) + (ip->is_fragment ? sizeof(struct fragment_header) : 0);
}

static __always_inline long write_ipv4_header(struct __sk_buff *skb, const struct datagram *ip,
                                              __u32 length) {
    struct iphdr header = {
        .version = 4,
        .ihl = sizeof(header) / 4,
        .tos = ip->traffic_class,
        .tot_len = bpf_htons(sizeof(header) + length),
        .id = bpf_htons(ip->fragment_id),
        .frag_off = bpf_htons(ip->fragment_offset / 8 | (ip->more_fragments ? IPV4_MORE_FRAGMENTS : 0)),
        .ttl = ip->ttl,
        .protocol = ip->protocol,
    };
    header.saddr = ip->key.source.words[3];
    header.daddr = ip->key.destination.words[3];
    header.check = ~fold((__u32)bpf_csum_diff(NULL, 0, (__be32 *)&header, sizeof(header), 0));
    return bpf_skb_store_bytes(skb, ip->l3, &header, sizeof(header), 0);
}

static __always_inline long write_ipv6_header(struct __sk_buff *skb, const struct datagram *ip,
                                              __u32 length) {
    struct {
        __be32 version_and_class;
        __be16 payload_length;
        __u8 next;
        __u8 hop_limit;
        struct address source;
        struct address destination;
        struct fragment_header fragment;
    } header = {
        .version_and_class = bpf_htonl(6U << 28 | ip->traffic_class << 20),
        .payload_length = bpf_htons(plain_header_length(ip) - sizeof(struct ipv6hdr) + length),
        .next = ip->is_fragment ? IPPROTO_FRAGMENT : ip->protocol,
        .hop_limit = ip->ttl,
        .source = ip->key.source,
        .destination = ip->key.destination,
        .fragment = {.next = ip->protocol,
                     .offset = bpf_htons(ip->fragment_offset | ip->more_fragments),
                     .id = bpf_htonl(ip->fragment_id)},
    };
    if (ip->is_fragment)
        return bpf_skb_store_bytes(skb, ip->l3, &header, sizeof(header), 0);
    return bpf_skb_store_bytes(skb, ip->l3, &header, sizeof(struct ipv6hdr), 0);
}

// Replaces the packet with the one that packet->ip now describes. Its payload is the first `length` bytes of
// packet->buffer.
__noinline int rebuild(struct __sk_buff *skb, struct packet *packet, __u64 length) {
    if (!packet)
        return -EFAULT;
    const struct datagram *ip = &packet->ip;
    if (clear_packet(skb, packet, plain_header_length(ip) + length) ||
        (ip->is_v6 ? write_ipv6_header(skb, ip, length) : write_ipv4_header(skb, ip, length)))
        return -EFAULT;
    if (!IS_USABLE_LENGTH(length, BUFFER_BYTES))
        return -EFAULT;
    return (int)bpf_skb_store_bytes(skb, ip->l3 + plain_header_length(ip), packet->buffer, length, 0);
}
