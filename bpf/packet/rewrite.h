// Rewriting the packet's tuple to packet->to. Transport checksums are updated through the kernel's helpers,
// because only they know whether the field is a full checksum or is waiting for offload.
#pragma once

#include "checksum.h"
#include "packet.h"
#include "sctp.h"

#define IPV6_HOP_LIMIT_OFFSET 7

// The end of an IPv4 header. It covers all that a translation changes, so one write is enough.
struct ipv4_tail {
    __u8 ttl;
    __u8 protocol;
    __u16 checksum;
    __be32 source;
    __be32 destination;
};

static __always_inline struct ipv4_tail ipv4_tail(const struct datagram *ip, const struct flow_key *to,
                                                  __u16 change, __u8 hops) {
    __u8 ttl = ip->ttl - hops;
    return (struct ipv4_tail){
        .ttl = ttl,
        .protocol = ip->protocol,
        .checksum = updated_checksum(ip->header_checksum, change_of(ip->ttl, (__u64)ttl + change)),
        .source = to->source.words[3],
        .destination = to->destination.words[3],
    };
}

static __always_inline long write_addresses(struct __sk_buff *skb, const struct datagram *ip,
                                            const struct flow_key *to, __u16 change, __u8 hops, __u64 flags) {
    if (!ip->is_v6) {
        struct ipv4_tail tail = ipv4_tail(ip, to, change, hops);
        return bpf_skb_store_bytes(skb, ip->l3 + offsetof(struct iphdr, ttl), &tail, sizeof(tail), 0);
    }
    __u8 hop_limit = ip->ttl - hops;
    if (hops && bpf_skb_store_bytes(skb, ip->l3 + IPV6_HOP_LIMIT_OFFSET, &hop_limit, 1, flags))
        return -EFAULT;
    // In IPv4, the header checksum cancels out the change in the NIC's sum of the whole packet. IPv6 has no
    // header checksum, so the caller passes `flags` that make the kernel update that sum.
    return bpf_skb_store_bytes(skb, ip->l3 + offsetof(struct ipv6hdr, saddr), to, 2 * sizeof(struct address),
                               flags);
}

static __always_inline __u8 ttl_decrement(const struct packet *packet) {
    return packet->flow.path == PATH_BYPASS;
}

// Rewrites the packet that an ICMP error quotes. Returns what the edits add to the ICMP checksum, or a
// negative error.
static __always_inline long rewrite_quote(struct __sk_buff *skb, struct packet *packet) {
    const struct datagram *quote = &packet->quote;
    struct flow_key to;
    reverse_key(&to, &packet->to, 0);
    __u16 addresses = address_change(&quote->key, &to);
    __u16 ports = port_change(&quote->key, &to);
    if (write_addresses(skb, quote, &to, addresses, 0, 0) ||
        bpf_skb_store_bytes(skb, quote->l4, &to.source_port, 4, 0))
        return -EFAULT;
    __u64 change = (__u64)ports + (quote->is_v6 ? addresses : 0);

    __u16 old;
    __u32 offset = quote->l4 + checksum_offset(quote->protocol);
    if (quote->protocol != IPPROTO_SCTP && offset + sizeof(old) <= packet->ip.l3 + packet->ip.length &&
        !bpf_skb_load_bytes(skb, offset, &old, sizeof(old)) && old) {
        __u16 updated = updated_checksum(old, fold((__u64)addresses + ports));
        if (!updated && quote->protocol == IPPROTO_UDP) // In UDP, zero would mean no checksum.
            updated = 0xffff;
        if (bpf_skb_store_bytes(skb, offset, &updated, sizeof(updated), 0))
            return -EFAULT;
        change += change_of(old, updated);
    }
    return fold(change);
}

__noinline int rewrite_icmp_error(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return -EFAULT;
    long inside = rewrite_quote(skb, packet);
    if (inside < 0)
        return -EFAULT;

    // As under netfilter, the error keeps its sender's address unless the flow's source is translated at this
    // hook.
    struct flow_key to = packet->to;
    if (same_address(&to.source, &packet->ip.key.source))
        to.source = packet->error_sender;
    __u16 addresses = change_of(address_sum(&packet->error_sender) + address_sum(&packet->ip.key.destination),
                                address_sum(&to.source) + address_sum(&to.destination));
    __u32 checksum = packet->ip.l4 + offsetof(struct icmp_header, checksum);
    return write_addresses(skb, &packet->ip, &to, addresses, ttl_decrement(packet), BPF_F_RECOMPUTE_CSUM) ||
           bpf_l4_csum_replace(skb, checksum, 0, inside, 0) ||
           (packet->ip.is_v6 && bpf_l4_csum_replace(skb, checksum, 0, addresses, BPF_F_PSEUDO_HDR));
}

// A UDP GSO packet from the node's own socket holds only the pseudo-header's sum, even if its device has no
// offload. The helpers would mistake that for a full checksum.
static __always_inline bool is_own_udp_gso(const struct __sk_buff *skb, const struct packet *packet) {
    return packet->ip.protocol == IPPROTO_UDP && skb->gso_size && packet->flow.path == PATH_NODE &&
           packet->ip.key.side == SIDE_EGRESS;
}

// The headers of a frame with no IP options. The padding aligns the IP header.
struct plain_headers {
    __u16 padding;
    struct macs macs;
    __be16 type;
    __u32 ip_start[2];
    struct ipv4_tail ip;
    union {
        struct tcp_header tcp;
        struct udp_header udp;
    };
};

// Whether rewrite_plain_ipv4 can handle the packet. The addresses' sum must really change, because the
// helper's handling of that change is what reveals whether the checksum is full or waiting for offload.
static __always_inline bool is_plain_ipv4(const struct __sk_buff *skb, const struct packet *packet,
                                          __u16 addresses) {
    const struct datagram *ip = &packet->ip;
    return has_l4_header(packet) && ip->l4 == ip->l3 + sizeof(struct iphdr) && !is_no_change(addresses) &&
           ip->protocol != IPPROTO_SCTP && !is_own_udp_gso(skb, packet);
}

// Rewrites addresses and ports with a single store, because helper calls are costly. With `readdresses`, the
// store also covers the Ethernet header, which gets packet->hop.macs.
static __always_inline long rewrite_plain_ipv4(struct __sk_buff *skb, struct packet *packet, __u16 addresses,
                                               bool is_udp, bool readdresses) {
    const struct datagram *ip = &packet->ip;
    const struct flow_key *to = &packet->to;
    struct plain_headers *headers = (struct plain_headers *)packet->buffer;
    __u32 length = is_udp ? sizeof(headers->udp) : sizeof(headers->tcp);
    if (bpf_l4_csum_replace(skb, ip->l4 + (is_udp ? UDP_CHECKSUM_OFFSET : TCP_CHECKSUM_OFFSET), 0, addresses,
                            BPF_F_PSEUDO_HDR | (is_udp ? BPF_F_MARK_MANGLED_0 : 0)) ||
        (readdresses ? load_header(skb, false, ETH_HLEN, headers->ip_start, sizeof(struct iphdr) + length)
                     : load_header(skb, false, ip->l4, &headers->tcp, length)))
        return -EFAULT;

    // The helper subtracts the change from a full checksum, and adds it to one that waits for offload. Only a
    // full checksum covers the ports, so only that kind is updated for them.
    __u16 *checksum = is_udp ? &headers->udp.checksum : &headers->tcp.checksum;
    if (is_no_change(change_of(packet->l4_checksum, (__u64)*checksum + addresses))) {
        *checksum = updated_checksum(*checksum, port_change(&ip->key, to));
        if (is_udp && !*checksum)
            *checksum = 0xffff;
    }
    headers->ip = ipv4_tail(ip, to, addresses, ttl_decrement(packet));
    headers->tcp.source_port = to->source_port;
    headers->tcp.destination_port = to->destination_port;
    if (!readdresses)
        return bpf_skb_store_bytes(skb, ip->l4 - sizeof(headers->ip), &headers->ip,
                                   sizeof(headers->ip) + length, 0);
    __builtin_memcpy(__builtin_assume_aligned(&headers->macs, 2),
                     __builtin_assume_aligned(packet->hop.macs, 2), sizeof(headers->macs));
    headers->type = bpf_htons(ETH_P_IP);
    return bpf_skb_store_bytes(skb, 0, &headers->macs, ETH_HLEN + sizeof(struct iphdr) + length, 0);
}

// Rewrites the packet to packet->to. Returns a drop reason, or DROP_NONE.
__noinline int rewrite(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP_REWRITE_FAILED;
    if (packet->shape == SHAPE_ICMP_ERROR)
        return rewrite_icmp_error(skb, packet) ? DROP_REWRITE_FAILED : DROP_NONE;

    const struct datagram *ip = &packet->ip;
    const struct flow_key *to = &packet->to;
    __u16 addresses = address_change(&ip->key, to);
    if (is_plain_ipv4(skb, packet, addresses)) {
        long error = ip->protocol == IPPROTO_UDP ? rewrite_plain_ipv4(skb, packet, addresses, true, false)
                                                 : rewrite_plain_ipv4(skb, packet, addresses, false, false);
        return error ? DROP_REWRITE_FAILED : DROP_NONE;
    }
    if (write_addresses(skb, ip, to, addresses, ttl_decrement(packet), BPF_F_RECOMPUTE_CSUM))
        return DROP_REWRITE_FAILED;
    if (!has_l4_header(packet))
        return DROP_NONE;

    bool ports_change = both_ports(&ip->key) != both_ports(to);
    if (ip->protocol == IPPROTO_SCTP) {
        if (ports_change && ip->more_fragments)
            return DROP_SCTP_FRAGMENT;
        bool failed =
            ports_change && (update_sctp_crc(skb, packet) ||
                             bpf_skb_store_bytes(skb, ip->l4, &to->source_port, 4, BPF_F_RECOMPUTE_CSUM));
        return failed ? DROP_REWRITE_FAILED : DROP_NONE;
    }

    __u32 checksum = ip->l4 + checksum_offset(ip->protocol);
    if (is_own_udp_gso(skb, packet)) {
        __u16 pseudo = pseudo_header_sum(to, IPPROTO_UDP, l4_length(packet));
        bool failed = bpf_skb_store_bytes(skb, checksum, &pseudo, sizeof(pseudo), 0) ||
                      bpf_skb_store_bytes(skb, ip->l4, &to->source_port, 4, 0);
        return failed ? DROP_REWRITE_FAILED : DROP_NONE;
    }
    __u64 keep_absent = ip->protocol == IPPROTO_UDP ? BPF_F_MARK_MANGLED_0 : 0;
    bool failed =
        bpf_l4_csum_replace(skb, checksum, 0, addresses, BPF_F_PSEUDO_HDR | keep_absent) ||
        (ports_change && (bpf_l4_csum_replace(skb, checksum, 0, port_change(&ip->key, to), keep_absent) ||
                          bpf_skb_store_bytes(skb, ip->l4, &to->source_port, 4, 0)));
    return failed ? DROP_REWRITE_FAILED : DROP_NONE;
}
