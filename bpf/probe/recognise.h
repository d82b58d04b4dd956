// Recognising a probe's packets anywhere in the kernel: before and after NAT, inside a tunnel's header, and
// quoted in an ICMP error.
//
// A request is known by its mark. Its source at each place where it is seen is remembered, and a packet to
// such a source is a reply.
#pragma once

#include "../layout/probe.h"
#include "../layout/tunnel.h"
#include "../lib/map.h"

#include <bpf/bpf_endian.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <stdbool.h>

#define PROTOCOL_ICMPV6 58
#define SYN 0x02
#define RST 0x04
#define ACK 0x10
#define UDP_BYTES 8
#define ICMP_BYTES 8
#define TUNNEL_BYTES 8
#define VXLAN_HAS_ID 0x08
#define LARGEST_SYN_BYTES 65536

struct request_source {
    struct address address;
    __be16 port;
    __u16 protocol;
    __u32 spare;
};

MAP(HASH, struct request_source, __u32, 4 * PROBE_ATTEMPTS, BPF_F_NO_PREALLOC)
attempts_by_source SEC(".maps");

// One IP packet in kernel memory.
struct headers {
    struct flow_key key; // An echo has its id as both ports.
    const __u8 *transport;
    const __u8 *end;
    union {
        __u8 bytes[16];
        __be16 halves[8];
        __be32 words[4];
    } start; // Of the transport header.
    bool is_v6;
};

static __always_inline bool is_icmp(const struct headers *ip) {
    return ip->key.protocol == IPPROTO_ICMP || ip->key.protocol == PROTOCOL_ICMPV6;
}

static __always_inline bool has_icmp_type(const struct headers *ip, __u8 v4, __u8 v6) {
    return is_icmp(ip) && ip->start.bytes[0] == (ip->key.protocol == IPPROTO_ICMP ? v4 : v6);
}

static __always_inline bool is_echo_request(const struct headers *ip) {
    return has_icmp_type(ip, 8, 128);
}

static __always_inline bool is_echo_reply(const struct headers *ip) {
    return has_icmp_type(ip, 0, 129);
}

// Destination unreachable, time exceeded, or IPv6's packet too big.
static __always_inline bool is_icmp_error(const struct headers *ip) {
    return has_icmp_type(ip, 3, 1) || has_icmp_type(ip, 11, 3) || has_icmp_type(ip, 3, 2);
}

// `limit` is the end of the buffer's linear part. Returns false for anything but the first piece of an IP
// packet.
static __noinline bool read_headers(struct headers *ip, const __u8 *start, const __u8 *limit) {
    union {
        struct iphdr v4;
        struct ipv6hdr v6;
    } header;
    if (bpf_probe_read_kernel(&header, sizeof(header), start))
        return false;
    ip->key = (struct flow_key){};
    ip->is_v6 = header.v4.version == 6;
    if (header.v4.version == 4 && !(header.v4.frag_off & bpf_htons(0x1fff))) {
        ip->key.source.words[2] = ip->key.destination.words[2] = bpf_htonl(0xffff);
        ip->key.source.words[3] = header.v4.saddr;
        ip->key.destination.words[3] = header.v4.daddr;
        ip->key.protocol = header.v4.protocol;
        ip->transport = start + header.v4.ihl * 4L;
        ip->end = start + bpf_ntohs(header.v4.tot_len);
    } else if (header.v4.version == 6) {
        __builtin_memcpy(&ip->key, &header.v6.saddr, 2 * sizeof(struct address));
        ip->key.protocol = header.v6.nexthdr;
        ip->transport = start + sizeof(header.v6);
        ip->end = ip->transport + bpf_ntohs(header.v6.payload_len);
    } else {
        return false;
    }
    if (ip->transport + UDP_BYTES > limit ||
        bpf_probe_read_kernel(&ip->start, sizeof(ip->start), ip->transport))
        return false;
    if (ip->key.protocol == IPPROTO_FRAGMENT && !(ip->start.halves[1] & bpf_htons(0xfff8))) {
        ip->key.protocol = ip->start.bytes[0];
        ip->transport += 8;
        bpf_probe_read_kernel(&ip->start, sizeof(ip->start), ip->transport);
    }
    ip->key.source_port = ip->start.halves[is_icmp(ip) ? 2 : 0];
    ip->key.destination_port = ip->start.halves[is_icmp(ip) ? 2 : 1];
    return true;
}

static __always_inline struct request_source end_of(const struct headers *ip, bool is_source) {
    return (struct request_source){
        .address = is_source ? ip->key.source : ip->key.destination,
        .port = is_source ? ip->key.source_port : ip->key.destination_port,
        .protocol = ip->key.protocol,
    };
}

static __always_inline bool find_attempt(const struct headers *ip, bool by_source, __u32 *attempt) {
    struct request_source source = end_of(ip, by_source);
    const __u32 *found = bpf_map_lookup_elem(&attempts_by_source, &source);
    if (found)
        *attempt = *found;
    return found != NULL;
}

static __always_inline bool read_mark(const struct headers *ip, __u32 *mark) {
    if (ip->key.protocol == IPPROTO_TCP) {
        *mark = bpf_ntohl(ip->start.words[1]);
        return (ip->start.bytes[13] & (SYN | ACK | RST)) == SYN;
    }
    if (is_echo_request(ip)) { // The id has the low half, so that it differs between attempts.
        *mark = bpf_ntohs(ip->start.halves[2]) | (__u32)bpf_ntohs(ip->start.halves[3]) << 16;
        return true;
    }
    __be32 tail[2] = {};
    if (ip->key.protocol != IPPROTO_UDP || bpf_probe_read_kernel(tail, sizeof(tail), ip->end - sizeof(tail)))
        return false;
    *mark = bpf_ntohl(tail[1]);
    return tail[0] == bpf_htonl(PROBE_MAGIC);
}

// Says what the packet is to the probe with this ticket, and if anything, sets `attempt`.
static __noinline enum probe_packet recognise(const struct headers *ip, const __u8 *limit, __u32 ticket,
                                              __u32 *attempt) {
    if (is_icmp_error(ip)) {
        struct headers quoted;
        return read_headers(&quoted, ip->transport + ICMP_BYTES, limit) &&
                       find_attempt(&quoted, true, attempt)
                   ? PROBE_PACKET_ERROR
                   : PROBE_PACKET_NONE;
    }
    // Replies come first, because one may repeat the request's mark.
    if (ip->key.protocol == IPPROTO_TCP && (ip->start.bytes[13] & ACK)) {
        __u8 flags = ip->start.bytes[13];
        if (!(flags & (SYN | RST)) || !find_attempt(ip, false, attempt) ||
            bpf_ntohl(ip->start.words[2]) - (ticket + *attempt) > LARGEST_SYN_BYTES)
            return PROBE_PACKET_NONE;
        return flags & RST ? PROBE_PACKET_RESET : PROBE_PACKET_REPLY;
    }
    if ((ip->key.protocol == IPPROTO_UDP || is_echo_reply(ip)) && find_attempt(ip, false, attempt))
        return PROBE_PACKET_REPLY;
    __u32 mark = 0;
    if (!read_mark(ip, &mark) || mark - ticket >= PROBE_ATTEMPTS)
        return PROBE_PACKET_NONE;
    *attempt = mark - ticket;
    return PROBE_PACKET_REQUEST;
}

static __always_inline void remember_request(const struct headers *ip, __u32 attempt) {
    struct request_source source = end_of(ip, true);
    bpf_map_update_elem(&attempts_by_source, &source, &attempt, BPF_ANY);
}

// If `ip` is a datagram of veer's own tunnel that starts with a packet, returns its kind and sets `inner`. A
// packet that went in two pieces is known by its front. A probe's replies never cause a notice.
static __always_inline enum tunnel_kind open_own_tunnel(const struct headers *ip, const __u8 **inner) {
    const struct tunnel_header *header = (const struct tunnel_header *)&ip->start.bytes[UDP_BYTES];
    if (ip->key.protocol != IPPROTO_UDP || header->magic != bpf_htons(TUNNEL_MAGIC) ||
        header->kind == TUNNEL_KIND_NOTICE || header->kind >= TUNNEL_KIND_HELLO ||
        (header->flags & TUNNEL_FLAG_HAS_FRONT))
        return TUNNEL_KIND_NONE;
    *inner =
        ip->transport + UDP_BYTES + sizeof(*header) + (ip->is_v6 ? sizeof(struct address) : sizeof(__be32));
    return header->kind;
}

// Sets `inner` to where the packet inside `ip` would start. An overlay may use any UDP port, so the tunnel's
// header is known by its look. A wrong guess only finds no probe's packet there.
static __always_inline enum probe_tunnel open_tunnel(const struct headers *ip, const __u8 **inner) {
    *inner = ip->transport;
    if (ip->key.protocol == IPPROTO_IPIP || ip->key.protocol == IPPROTO_IPV6)
        return PROBE_TUNNEL_IPIP;
    if (ip->key.protocol != IPPROTO_UDP)
        return PROBE_TUNNEL_NONE;
    if (open_own_tunnel(ip, inner))
        return PROBE_TUNNEL_VEER;
    *inner += UDP_BYTES + TUNNEL_BYTES + ETH_HLEN;
    __u8 first = ip->start.bytes[UDP_BYTES];
    if (ip->start.halves[UDP_BYTES / 2 + 1] != bpf_htons(ETH_P_TEB))
        return first & VXLAN_HAS_ID ? PROBE_TUNNEL_VXLAN : PROBE_TUNNEL_NONE;
    *inner += (first & 0x3f) * 4L; // Geneve's options.
    return PROBE_TUNNEL_GENEVE;
}
