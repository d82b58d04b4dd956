// Replacing the current packet with a new one in the same skb, since a program cannot allocate a packet.
#pragma once

#include "checksum.h"
#include "headers.h"
#include "packet.h"

#define ANSWER_TTL 64

#define ENOTSUPP 524 // The kernel's own number, which its helpers return.
// One call moves the link header by at most this much, and the steps cover the longest GSO packet.
#define RESIZE_STEP_BYTES 0xfff
#define RESIZE_STEPS 17

// Inserts bytes behind the link header, or with a negative `change`, removes them there.
__noinline int resize_front(struct __sk_buff *skb, __s32 change) {
#pragma nounroll
    for (int step = 0; step < RESIZE_STEPS && change < -RESIZE_STEP_BYTES; step++) {
        if (bpf_skb_adjust_room(skb, -RESIZE_STEP_BYTES, BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_FIXED_GSO))
            return -EFAULT;
        change += RESIZE_STEP_BYTES;
    }
    return change ? (int)bpf_skb_adjust_room(skb, change, BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_FIXED_GSO) : 0;
}

// Gives the frame that length, and undefined content behind its link header. A packet that came through the
// tunnel over a veth still counts as encapsulated, and the kernel then changes it only at the front.
static __always_inline long set_length(struct __sk_buff *skb, __u32 length) {
    long error = bpf_skb_change_tail(skb, length, 0);
    if (error != -ENOTSUPP)
        return error;
    return resize_front(skb, (__s32)(ETH_HLEN + sizeof(struct ipv6hdr) - skb->len)) ||
           resize_front(skb, (__s32)(length - skb->len));
}

// Reduces the packet to its link header and `length` bytes of undefined content, with no checksum offload
// pending.
static __always_inline long clear_packet(struct __sk_buff *skb, const struct packet *packet, __u32 length) {
    // No helper cancels checksum offload, but the kernel cancels it once more bytes have been cut from the
    // front than there were before the transport header.
    __u32 cut = packet->ip.l4 + sizeof(struct tcp_header);
    return set_length(skb, packet->ip.l3 + length + cut) ||
           bpf_skb_adjust_room(skb, -(__s32)cut, BPF_ADJ_ROOM_NET, BPF_F_ADJ_ROOM_FIXED_GSO);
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

static __always_inline long write_ip_header(struct __sk_buff *skb, const struct datagram *ip, __u32 length) {
    return ip->is_v6 ? write_ipv6_header(skb, ip, length) : write_ipv4_header(skb, ip, length);
}

// Replaces the packet with the one that packet->ip now describes. Its payload is the first `length` bytes of
// packet->buffer.
__noinline int rebuild(struct __sk_buff *skb, struct packet *packet, __u64 length) {
    if (!packet)
        return -EFAULT;
    const struct datagram *ip = &packet->ip;
    if (clear_packet(skb, packet, plain_header_length(ip) + length) || write_ip_header(skb, ip, length))
        return -EFAULT;
    if (!IS_USABLE_LENGTH(length, BUFFER_BYTES))
        return -EFAULT;
    return (int)bpf_skb_store_bytes(skb, ip->l3 + plain_header_length(ip), packet->buffer, length, 0);
}
