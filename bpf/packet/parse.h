// Parsing an skb into the workspace: its device, headers and flow key.
#pragma once

#include "../lib/node.h"
#include "cpu_cache.h"
#include "fragments.h"
#include "headers.h"
#include "packet.h"

#include <linux/if_packet.h>

#define MAX_EXTENSION_HEADERS 8
#define VLAN_ID_MASK 0xfff

#define ICMP_UNREACHABLE 3
#define ICMP_TIME_EXCEEDED 11
#define ICMP_PARAMETER_PROBLEM 12
#define ICMP_PORT_UNREACHABLE 3
#define ICMP_FRAGMENTATION_NEEDED 4
#define ICMPV6_UNREACHABLE 1
#define ICMPV6_LAST_ERROR 4
#define ICMPV6_PORT_UNREACHABLE 4

static __always_inline bool is_extension_header(__u8 protocol) {
    return protocol == IPPROTO_HOPOPTS || protocol == IPPROTO_ROUTING || protocol == IPPROTO_FRAGMENT ||
           protocol == IPPROTO_DSTOPTS;
}

// Skips one extension header. Returns false if the transport header cannot be reached, or if this is not the
// packet's final destination.
__noinline int skip_extension_header(struct __sk_buff *skb, struct datagram *ip) {
    struct fragment_header header;
    if (!ip || ip->fragment_offset || bpf_skb_load_bytes(skb, ip->l4, &header, sizeof(header)))
        return false;
    __u16 offset = bpf_ntohs(header.offset);
    if (ip->protocol == IPPROTO_FRAGMENT) {
        ip->is_fragment = true;
        ip->fragment_id = bpf_ntohl(header.id);
        ip->fragment_offset = offset & ~7;
        ip->more_fragments = offset & 1;
        ip->l4 += sizeof(header);
    } else {
        // In a routing header, the low byte of this field is the number of segments left.
        if (ip->protocol == IPPROTO_ROUTING && (offset & 0xff))
            return false;
        ip->l4 += (header.reserved + 1) * 8;
    }
    ip->protocol = header.next;
    return true;
}

static __always_inline bool read_datagram(struct __sk_buff *skb, struct datagram *ip, bool is_v6) {
    if (!is_v6)
        return read_ipv4(skb, false, ip);
    if (!read_ipv6(skb, false, ip))
        return false;
#pragma nounroll
    for (int count = 0; count < MAX_EXTENSION_HEADERS; count++)
        if (!is_extension_header(ip->protocol) || !skip_extension_header(skb, ip))
            break;
    return true;
}

static __always_inline enum handshake result_of_error(const struct icmp_header *header, bool is_v6) {
    if (header->type != (is_v6 ? ICMPV6_UNREACHABLE : ICMP_UNREACHABLE) ||
        (!is_v6 && header->code == ICMP_FRAGMENTATION_NEEDED))
        return HANDSHAKE_NONE;
    bool is_closed_port = header->code == (is_v6 ? ICMPV6_PORT_UNREACHABLE : ICMP_PORT_UNREACHABLE);
    return is_closed_port ? HANDSHAKE_REFUSED : HANDSHAKE_UNANSWERED;
}

// An ICMP error belongs to the flow of the packet that it quotes, and is translated like a reply to that
// packet.
__noinline int read_icmp_error(struct __sk_buff *skb, struct packet *packet) {
    struct icmp_header header;
    if (!packet)
        return false;
    struct datagram *ip = &packet->ip;
    struct datagram *quote = &packet->quote;
    if (ip->protocol != (ip->is_v6 ? PROTOCOL_ICMPV6 : IPPROTO_ICMP) || ip->is_fragment ||
        bpf_skb_load_bytes(skb, ip->l4, &header, sizeof(header)))
        return false;
    packet->is_icmp_error = ip->is_v6
                                ? header.type <= ICMPV6_LAST_ERROR
                                : header.type == ICMP_UNREACHABLE || header.type == ICMP_TIME_EXCEEDED ||
                                      header.type == ICMP_PARAMETER_PROBLEM;
    quote->l3 = ip->l4 + sizeof(header);
    if (!packet->is_icmp_error || !read_datagram(skb, quote, ip->is_v6) || quote->fragment_offset ||
        !same_address(&quote->key.source, &ip->key.destination) || quote->l4 + 4 > ip->l3 + ip->length ||
        bpf_skb_load_bytes(skb, quote->l4, &quote->key.source_port, 4))
        return false;
    quote->key.protocol = quote->protocol;
    packet->error_sender = ip->key.source;
    packet->icmp_result = result_of_error(&header, ip->is_v6);
    reverse_key(&ip->key, &quote->key, ip->key.side);
    return true;
}

// Whether a later fragment could be part of a flow's datagram.
static __always_inline bool may_have_ports(const struct datagram *ip) {
    return ip->protocol == IPPROTO_UDP || ip->protocol == IPPROTO_TCP || ip->protocol == IPPROTO_SCTP ||
           is_extension_header(ip->protocol);
}

// A VLAN tag with the id 0 carries only a priority, and the kernel treats the frame as untagged.
static __always_inline bool is_vlan_frame(const struct __sk_buff *skb) {
    return skb->vlan_present && (skb->vlan_tci & VLAN_ID_MASK);
}

// A macvlan's frames also cross the hooks of its parent device, which must ignore them. If the macvlan is the
// node's, its own hooks handle the frames. If it is in another namespace, they are not the node's traffic.
static __always_inline bool is_macvlan_frame(struct __sk_buff *skb, const struct packet *packet,
                                             enum side side) {
    const struct device_link *device = &packet->device;
    if (device->kind != DEVICE_UPLINK || !device->header_length)
        return false;
    if (side == SIDE_INGRESS)
        return skb->pkt_type == PACKET_OTHERHOST && !is_bridge_port(device);
    const struct macs *macs = header_at(skb, false, 0, sizeof(*macs));
    if (!macs)
        return false;
    const __u16 *sender = (const __u16 *)macs->source;
    const __u16 *ours = (const __u16 *)device->mac;
    if (sender[0] == ours[0] && sender[1] == ours[1] && sender[2] == ours[2])
        return false;
    // A different source MAC address is not proof enough: the device's address may have changed while the
    // agent was down.
    return (device->flags & DEVICE_FLAG_HAS_MACVLANS) ||
           (!skb->ingress_ifindex && !is_local_address(&packet->ip.key.source));
}

static __always_inline bool check_length(const struct __sk_buff *skb, struct datagram *ip) {
    if (skb->gso_size) // A GSO packet's length may be too large for the header's field.
        ip->length = skb->len - ip->l3;
    return fits_in_frame(ip, skb->len);
}

// Returns false for packets that veer never touches: anything but well-formed IP that is the node's own
// traffic, on a known device.
__noinline int parse(struct __sk_buff *skb, struct packet *packet, enum side side) {
    bool is_v6 = skb->protocol == bpf_htons(ETH_P_IPV6);
    // A VLAN's frame is handled on the VLAN device.
    if (!packet || (!is_v6 && skb->protocol != bpf_htons(ETH_P_IP)) || is_vlan_frame(skb) ||
        !begin_on_device(packet, skb->ifindex))
        return false;

    struct datagram *ip = &packet->ip;
    ip->l3 = packet->device.header_length;
    if (!read_datagram(skb, ip, is_v6) || is_macvlan_frame(skb, packet, side) || !check_length(skb, ip))
        return false;

    start_packet(packet, side);
    if (ip->is_fragment)
        identify_datagram(packet);
    if (ip->fragment_offset) {
        if (!find_first_fragment(packet))
            packet->shape = may_have_ports(ip) ? SHAPE_STRAY_FRAGMENT : SHAPE_PORTLESS;
    } else if (!read_transport(skb, false, packet)) {
        packet->shape = read_icmp_error(skb, packet) ? SHAPE_ICMP_ERROR : SHAPE_PORTLESS;
    } else if (ip->more_fragments) {
        packet->shape = SHAPE_FIRST_FRAGMENT;
    }
    return true;
}

// An inline version of `parse` for the common case: unfragmented TCP or UDP, directly behind an IP header
// without options, in an untagged Ethernet frame. Returns false for any other packet.
static __always_inline bool parse_common_case(struct __sk_buff *skb, struct packet *packet, enum side side) {
    struct datagram *ip = &packet->ip;
    if (UNLIKELY(skb->vlan_present || !begin_on_device(packet, skb->ifindex) ||
                 !packet->device.header_length))
        return false;
    ip->l3 = ETH_HLEN;
    bool is_v6 = skb->protocol == bpf_htons(ETH_P_IPV6);
    const __u8 *header = (void *)(long)skb->data + ETH_HLEN;
    const void *end = (void *)(long)skb->data_end;
    const struct tcp_header *l4 = (const void *)(header + sizeof(struct iphdr));
    if (is_v6) {
        l4 = (const void *)(header + sizeof(struct ipv6hdr));
        if (UNLIKELY((const void *)(l4 + 1) > end || !describe_ipv6((const void *)header, ip)))
            return false;
    } else if (UNLIKELY(skb->protocol != bpf_htons(ETH_P_IP) || (const void *)(l4 + 1) > end ||
                        !describe_ipv4((const void *)header, ip) || ip->is_fragment ||
                        ip->l4 != ETH_HLEN + sizeof(struct iphdr))) {
        return false;
    }
    start_packet(packet, side);
    if (ip->protocol == IPPROTO_TCP)
        describe_tcp(l4, packet);
    else if (ip->protocol == IPPROTO_UDP)
        describe_udp((const void *)l4, packet);
    else
        return false;
    ip->key.source_port = l4->source_port;
    ip->key.destination_port = l4->destination_port;
    return check_length(skb, ip) && l4_length(packet) >= sizeof(*l4) && !is_macvlan_frame(skb, packet, side);
}

static __always_inline bool parse_quickly(struct __sk_buff *skb, struct packet *packet, enum side side) {
    return !UNLIKELY(!parse_common_case(skb, packet, side)) || parse(skb, packet, side);
}
