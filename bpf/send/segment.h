// Building a synthetic TCP segment, and delivering a clone of it to a device.
#pragma once

#include "../packet/checksum.h"
#include "../packet/rebuild.h"
#include "tag.h"

// The TCP options for the largest window scale and for SACK permitted, each padded to a word.
#define WIDEST_SCALE_OPTION 0x0103030e
#define SACK_PERMITTED_OPTION 0x01010402

struct synthetic_segment {
    struct tcp_header tcp;
    __be32 options[2];
};

// Replaces the frame with a segment that has the tuple packet->to, and packet->seq, ack and tcp_flags. The
// segment has the largest window, and is addressed to packet->hop.macs. For a UDP tuple, the result is a
// datagram of the same length.
__noinline int make_segment(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return -EINVAL;
    struct datagram *ip = &packet->quote;
    __builtin_memset(ip, 0, sizeof(*ip));
    ip->key = packet->to;
    ip->l3 = ETH_HLEN;
    ip->ttl = ANSWER_TTL;
    ip->protocol = ip->key.protocol;
    ip->is_v6 = !is_v4(&ip->key.source);
    struct synthetic_segment *segment = (struct synthetic_segment *)packet->buffer;
    bool has_options = packet->tcp_flags & TCP_SYN;
    __u32 length = has_options ? sizeof(*segment) : sizeof(segment->tcp);
    segment->tcp = (struct tcp_header){
        .source_port = ip->key.source_port,
        .destination_port = ip->key.destination_port,
        .seq = bpf_htonl(packet->seq),
        .ack = bpf_htonl(packet->tcp_flags & TCP_ACK ? packet->ack : 0),
        .words = length / 4 << 4,
        .flags = packet->tcp_flags,
        .window = packet->tcp_flags & TCP_RST ? 0 : 0xffff,
    };
    segment->options[0] = has_options ? bpf_htonl(WIDEST_SCALE_OPTION) : 0;
    segment->options[1] = has_options ? bpf_htonl(SACK_PERMITTED_OPTION) : 0;
    __u16 *checksum = &segment->tcp.checksum;
    if (ip->protocol == IPPROTO_UDP) {
        segment->tcp.seq = bpf_htonl(length << 16); // UDP has its length and checksum at this offset.
        checksum = &((struct udp_header *)segment)->checksum;
    }
    __u16 pseudo = pseudo_header_sum(&ip->key, ip->protocol, length);
    __u16 sum = ~fold((__u32)bpf_csum_diff(NULL, 0, (__be32 *)segment, sizeof(*segment), pseudo));
    *checksum = sum ? sum : 0xffff;

    __u32 l4 = ETH_HLEN + plain_header_length(ip);
    __be16 type = bpf_htons(ip->is_v6 ? ETH_P_IPV6 : ETH_P_IP);
    return set_length(skb, l4 + length) ||
           bpf_skb_store_bytes(skb, 0, packet->hop.macs, sizeof(struct macs), 0) ||
           bpf_skb_store_bytes(skb, offsetof(struct ethhdr, h_proto), &type, sizeof(type), 0) ||
           write_ip_header(skb, ip, length) ||
           (has_options ? bpf_skb_store_bytes(skb, l4, segment, sizeof(*segment), 0)
                        : bpf_skb_store_bytes(skb, l4, segment, sizeof(segment->tcp), 0));
}

// Tags a packet, and clears its hash so that RPS leaves it on this CPU. It then arrives after everything that
// this CPU has queued before it.
static __always_inline void keep_on_cpu(struct __sk_buff *skb, enum tag tag) {
    set_tag(skb, tag);
    bpf_set_hash(skb, 0);
}

// Makes the packet arrive again, behind everything that this CPU has queued.
static __always_inline int requeue(struct __sk_buff *skb, const struct packet *packet) {
    keep_on_cpu(skb, TAG_WAITED);
    return (int)bpf_redirect(packet->device.ifindex, BPF_F_INGRESS);
}

// Returns 0 once the clone is in this CPU's backlog.
static __always_inline long send_segment(struct __sk_buff *skb, struct packet *packet, __u32 ifindex,
                                         enum tag tag) {
    if (make_segment(skb, packet))
        return -EFAULT;
    keep_on_cpu(skb, tag);
    return bpf_clone_redirect(skb, ifindex, BPF_F_INGRESS);
}
