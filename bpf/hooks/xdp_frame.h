// What the XDP hook does to a frame: parsing it, and sending it to a hop that tc has cached.
#pragma once

#include "../flow/masquerade.h"
#include "../packet/checksum.h"
#include "../packet/cpu_cache.h"
#include "../packet/headers.h"
#include "../packet/rewrite.h"
#include "../report/counters.h"
#include "../send/next_hop.h"

static __always_inline bool parse_frame_at(struct xdp_md *frame, struct packet *packet, __u32 l3,
                                           bool is_v6) {
    struct datagram *ip = &packet->ip;
    ip->l3 = l3;
    if (!(is_v6 ? read_ipv6(frame, true, ip) : read_ipv4(frame, true, ip)) || ip->is_fragment ||
        !fits_in_frame(ip, bpf_xdp_get_buff_len(frame)))
        return false;
    start_packet(packet, SIDE_INGRESS);
    return read_transport(frame, true, packet);
}

static __always_inline bool parse_frame(struct xdp_md *frame, struct packet *packet) {
    if (!begin_on_device(packet, frame->ingress_ifindex))
        return false;
    const struct ethhdr *ethernet = (void *)(long)frame->data;
    if ((const void *)(ethernet + 1) > (void *)(long)frame->data_end)
        return false;
    bool is_v6 = ethernet->h_proto == bpf_htons(ETH_P_IPV6);
    if (!is_v6 && ethernet->h_proto != bpf_htons(ETH_P_IP))
        return false;
    const __u16 *mac = (const __u16 *)ethernet->h_dest;
    const __u16 *ours = (const __u16 *)packet->device.mac;
    if (mac[0] != ours[0] || mac[1] != ours[1] || mac[2] != ours[2])
        return false;
    return parse_frame_at(frame, packet, ETH_HLEN, is_v6);
}

// XDP uses only a hop that tc has cached in this tick. It could look the route up itself, but would never
// tell the kernel that the neighbour is in use, so a stale neighbour entry would stay.
static __always_inline bool can_send_frame(struct packet *packet, const struct flow_direction *own) {
    const struct next_hop *hop = &packet->hop;
    if (read_hop(packet, &own->hop) != 0 || hop->into_pod || packet->ip.length > hop->length ||
        needs_another_source(packet, hop->ifindex))
        return false;
    const struct device_link *out = cached_link(packet, hop->ifindex);
    __u16 wanted = packet->device.flags & DEVICE_FLAG_XDP_NATIVE
                       ? DEVICE_FLAG_XDP_TARGET
                       : DEVICE_FLAG_XDP_NATIVE | DEVICE_FLAG_XDP_GENERIC;
    return out && (out->flags & wanted);
}

__noinline int missing_frame_checksum(struct xdp_md *frame, struct packet *packet) {
    return packet ? missing_checksum(frame, true, packet, &packet->ip.key) : 0;
}

// The transport checksum after the rewrite.
static __always_inline __u16 checksum_for_frame(struct xdp_md *frame, struct packet *packet) {
    __u16 checksum = packet->l4_checksum;
    const struct flow_key *from = &packet->ip.key;
    const struct flow_key *to = &packet->to;
    bool is_udp = from->protocol == IPPROTO_UDP;
    if (is_udp && !checksum)
        return 0;
    bool may_miss = (packet->device.flags & DEVICE_FLAG_VETH) &&
                    checksum == pseudo_header_sum(from, from->protocol, l4_length(packet));
    __u16 missing = may_miss ? missing_frame_checksum(frame, packet) : 0;
    // Generic XDP keeps the skb, with its request for checksum offload. A native XDP frame has lost that
    // request, and needs the full checksum.
    if (missing && !(packet->device.flags & DEVICE_FLAG_XDP_NATIVE))
        return pseudo_header_sum(to, to->protocol, l4_length(packet));
    checksum = updated_checksum(missing ? missing : checksum,
                                fold((__u64)address_change(from, to) + port_change(from, to)));
    return is_udp && !checksum ? 0xffff : checksum;
}

// `length` must be an even constant.
static __always_inline long store_header(struct xdp_md *frame, __u32 offset, void *from, __u32 length) {
    void *header = header_at(frame, true, offset, length);
    if (!header)
        return bpf_xdp_store_bytes(frame, offset, from, length);
    __builtin_memcpy(__builtin_assume_aligned(header, 2), __builtin_assume_aligned(from, 2), length);
    return 0;
}

static __always_inline long rewrite_frame(struct xdp_md *frame, struct packet *packet) {
    const struct datagram *ip = &packet->ip;
    struct flow_key *to = &packet->to;
    __u16 checksum = checksum_for_frame(frame, packet);
    long error = store_header(frame, ip->l4 + checksum_offset(ip->protocol), &checksum, sizeof(checksum)) |
                 store_header(frame, ip->l4, &to->source_port, 4);
    if (ip->is_v6) {
        __u8 hop_limit = ip->ttl - 1;
        error |=
            bpf_xdp_store_bytes(frame, ETH_HLEN + IPV6_HOP_LIMIT_OFFSET, &hop_limit, 1) |
            store_header(frame, ETH_HLEN + offsetof(struct ipv6hdr, saddr), to, 2 * sizeof(struct address));
    } else {
        struct ipv4_tail tail = ipv4_tail(ip, to, address_change(&ip->key, to), 1);
        error |= store_header(frame, ETH_HLEN + offsetof(struct iphdr, ttl), &tail, sizeof(tail));
    }
    return error | store_header(frame, 0, packet->hop.macs, sizeof(struct macs));
}

static __always_inline int send_frame(const struct packet *packet) {
    count_event(EVENT_XDP_FORWARDED);
    __u32 out = packet->hop.ifindex;
    return out == packet->device.ifindex ? XDP_TX : (int)bpf_redirect(out, 0);
}

__noinline int forward_frame(struct xdp_md *frame, struct packet *packet) {
    if (!packet)
        return XDP_PASS;
    if (rewrite_frame(frame, packet)) {
        report_drop(packet, DROP_REWRITE_FAILED);
        return XDP_DROP;
    }
    return send_frame(packet);
}
