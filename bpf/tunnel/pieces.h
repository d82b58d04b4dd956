// Carrying a packet that is too long for the tunnel, so that neither end has to heed "too big".
//
// The packet goes in two datagrams: first a short front, which the peer stores, and then the rest, to which
// the peer joins it. That restores the packet exactly, whatever its protocol and whether or not it may be
// fragmented. IP fragments would not do: only the kernel can reassemble them, and no hook sees the result.
//
// A program cannot allocate a packet. So each piece is made at the start of the frame, and a clone of the
// frame goes to lo's ingress hook, which trims it to that piece and routes it.
#pragma once

#include "../flow/forward.h"
#include "../send/tag.h"
#include "header.h"

// Cutting this much from the front of a frame ends its checksum offload (see clear_packet).
#define SHORTEST_FRONT 128
// The kernel's limit for one UDP GSO packet.
#define MOST_UDP_SEGMENTS 128
#define FRONT_BUSY 2 // No owner is even.

// TCP's GSO packets stay whole, with shorter segments if need be. UDP's are always sent as single datagrams:
// a virtual link would deliver one whole, and once unwrapped, the kernel would still segment it as a
// tunnel's.
static __always_inline bool needs_pieces_for_peer(const struct __sk_buff *skb, const struct packet *packet) {
    return skb->gso_size ? packet->ip.protocol == IPPROTO_UDP : packet->ip.length > packet->hop.length;
}

static __always_inline bool exceeds_tunnel(const struct __sk_buff *skb, const struct packet *packet) {
    return needs_pieces_for_peer(skb, packet) &&
           wire_length(skb, packet) > packet->hop.length + (__u32)TUNNEL_FRONT_BYTES;
}

// Makes a piece of the `length` bytes that follow the outer headers' room, and sends it unless it is the
// last.
__noinline int send_piece(struct __sk_buff *skb, struct packet *packet, __u32 length) {
    if (!packet || store_outer(skb, packet, length))
        return -EFAULT;
    skb->cb[4] = ETH_HLEN + overhead_of(packet) + length;
    set_tag(skb, TAG_TRIM);
    bool is_last = !packet->tunnel.unsent_bytes && packet->tunnel.header.kind != TUNNEL_KIND_FRONT;
    return is_last ? 0 : (int)bpf_clone_redirect(skb, LOOPBACK_IFINDEX, BPF_F_INGRESS);
}

// Puts `room` bytes before the packet, by cutting its first `front` bytes and putting them back. That also
// ends the frame's checksum offload, which would sum a piece as if it were the packet.
__noinline int remake_front(struct __sk_buff *skb, struct packet *packet, __u64 front, __u32 room) {
    return !packet || !IS_USABLE_LENGTH(front, TUNNEL_FRONT_BYTES) ||
           bpf_skb_load_bytes(skb, ETH_HLEN, packet->buffer, front) || resize_front(skb, -(__s32)front) ||
           resize_front(skb, (__s32)(room + front)) || !IS_USABLE_LENGTH(front, TUNNEL_FRONT_BYTES) ||
           bpf_skb_store_bytes(skb, ETH_HLEN + room, packet->buffer, front, 0);
}

__noinline int complete_checksum(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || packet->shape != SHAPE_WHOLE)
        return 0;
    __u16 checksum = missing_checksum(skb, false, packet, &packet->to);
    __u32 offset = packet->ip.l4 + checksum_offset(packet->ip.protocol);
    return checksum && bpf_skb_store_bytes(skb, offset, &checksum, sizeof(checksum), 0);
}

// Sends the packet that packet->ip describes, which may be followed by more in the frame. Returns how many
// bytes are left in its place, or a negative error.
__noinline int send_datagram(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || complete_checksum(skb, packet))
        return -EFAULT;
    struct tunnel_header *header = &packet->tunnel.header;
    __u32 length = packet->ip.length;
    __u32 overhead = overhead_of(packet);
    header->flags &= ~TUNNEL_FLAG_HAS_FRONT;
    if (length <= packet->hop.length)
        return resize_front(skb, (__s32)overhead) || send_piece(skb, packet, length)
                   ? -EFAULT
                   : (int)(overhead + length);
    // An odd front would shift the bytes of a sum that the peer's NIC has made.
    __u32 excess = (length - packet->hop.length + 1) & -2;
    __u32 front = excess > SHORTEST_FRONT ? excess : SHORTEST_FRONT;
    __u8 kind = header->kind;
    header->kind = TUNNEL_KIND_FRONT;
    header->id = bpf_get_prandom_u32();
    if (remake_front(skb, packet, front, overhead) || send_piece(skb, packet, front))
        return -EFAULT;
    header->kind = kind;
    header->flags |= TUNNEL_FLAG_HAS_FRONT;
    return resize_front(skb, -(__s32)front) || send_piece(skb, packet, length - front)
               ? -EFAULT
               : (int)(overhead + length - front);
}

// Sends the next datagram of a UDP GSO packet, whose remaining payload follows `spent` bytes that are no
// longer needed. Returns as send_datagram does.
__noinline int send_udp_segment(struct __sk_buff *skb, struct packet *packet, __u32 spent,
                                __u32 segment_bytes) {
    if (!packet)
        return -EFAULT;
    struct datagram *ip = &packet->ip;
    __u32 length = UDP_HEADER_LENGTH + at_most(packet->tunnel.unsent_bytes, segment_bytes);
    packet->tunnel.unsent_bytes -= length - UDP_HEADER_LENGTH;
    ip->key = packet->to;
    ip->l4 = ETH_HLEN + plain_header_length(ip);
    ip->length = plain_header_length(ip) + length;
    struct udp_header udp = {ip->key.source_port, ip->key.destination_port, bpf_htons(length),
                             pseudo_header_sum(&ip->key, IPPROTO_UDP, length)};
    if (resize_front(skb, (__s32)(plain_header_length(ip) + sizeof(udp) - spent)) ||
        write_ip_header(skb, ip, length) || bpf_skb_store_bytes(skb, ip->l4, &udp, sizeof(udp), 0))
        return -EFAULT;
    ip->fragment_id++;
    return send_datagram(skb, packet);
}

// Sends a packet for which needs_pieces_for_peer holds. The frame itself becomes the last piece.
__noinline int send_in_pieces(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    count_event(EVENT_TUNNEL_SPLIT);
    packet->hop = (struct next_hop){.length = packet->hop.length};
    __u32 segment_bytes = skb->gso_size;
    packet->tunnel.unsent_bytes = segment_bytes ? l4_length(packet) - UDP_HEADER_LENGTH : 0;
    int spent = (int)(packet->ip.l4 - ETH_HLEN + UDP_HEADER_LENGTH);
    if (!segment_bytes)
        spent = send_datagram(skb, packet);
    else if ((skb->len < 2 * SHORTEST_FRONT && bpf_skb_change_tail(skb, 2 * SHORTEST_FRONT, 0)) ||
             remake_front(skb, packet, SHORTEST_FRONT, 0))
        spent = -EFAULT;
#pragma nounroll
    for (int segment = 0; segment < MOST_UDP_SEGMENTS && spent >= 0 && packet->tunnel.unsent_bytes; segment++)
        spent = send_udp_segment(skb, packet, spent, segment_bytes);
    return spent < 0 ? drop(packet, DROP_REWRITE_FAILED) : (int)bpf_redirect(LOOPBACK_IFINDEX, BPF_F_INGRESS);
}

// Both pieces have the same outer tuple and id.
static __always_inline __u64 owner_of_front(const struct packet *packet) {
    const struct flow_key *outer = &packet->ip.key;
    return mix(mix(outer->source.halves[1], outer->source_port), packet->tunnel.header.id) | 1;
}

// A slot's `owner` is its lock, and is taken and released with fully ordered atomics. The two pieces follow
// each other closely, so a later front simply replaces one that is waiting.
static __always_inline struct tunnel_front *slot_of_front(__u64 owner) {
    __u32 index = (owner >> 32) % TUNNEL_FRONTS;
    return bpf_map_lookup_elem(&tunnel_fronts, &index);
}

static __always_inline bool lock_front(struct tunnel_front *front, __u64 owner) {
    return owner != FRONT_BUSY && __sync_val_compare_and_swap(&front->owner, owner, FRONT_BUSY) == owner;
}

// Stores the payload of a peer's TUNNEL_KIND_FRONT. If that fails, the rest is dropped and counted.
__noinline int store_front(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return 0;
    __u64 owner = owner_of_front(packet);
    struct tunnel_front *front = slot_of_front(owner);
    if (!front || !lock_front(front, ONCE(front->owner)))
        return 0;
    __u64 length = packet->ip.length - overhead_of(packet);
    bool is_stored = IS_USABLE_LENGTH(length, TUNNEL_FRONT_BYTES) &&
                     !bpf_skb_load_bytes(skb, packet->ip.l3 + overhead_of(packet), front->bytes, length);
    front->length = length;
    front->second = packet->now;
    __sync_lock_test_and_set(&front->owner, is_stored ? owner : 0);
    return 0;
}

// Inserts the stored front behind the outer headers, which no longer ask for it afterwards. Returns whether
// it did.
__noinline int join_front(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    __u64 owner = owner_of_front(packet);
    struct tunnel_front *front = slot_of_front(owner);
    if (!front || !lock_front(front, owner))
        return false;
    union outer *outer = &packet->tunnel.outer;
    __u32 l3 = packet->ip.l3;
    __u64 overhead = overhead_of(packet);
    __u64 length = front->length;
    bool is_joined = (__s32)(packet->now - front->second) <= 1 && IS_USABLE_LENGTH(overhead, OVERHEAD_V6) &&
                     !bpf_skb_load_bytes(skb, l3, &outer->v6.ip, overhead);
    if (packet->ip.is_v6)
        outer->v6.header.flags &= ~TUNNEL_FLAG_HAS_FRONT;
    else
        outer->v4.header.flags &= ~TUNNEL_FLAG_HAS_FRONT;
    is_joined = is_joined && !resize_front(skb, (__s32)length) && IS_USABLE_LENGTH(overhead, OVERHEAD_V6) &&
                !bpf_skb_store_bytes(skb, l3, &outer->v6.ip, overhead, BPF_F_RECOMPUTE_CSUM) &&
                IS_USABLE_LENGTH(length, TUNNEL_FRONT_BYTES) &&
                !bpf_skb_store_bytes(skb, l3 + overhead, front->bytes, length, BPF_F_RECOMPUTE_CSUM);
    __sync_lock_test_and_set(&front->owner, 0);
    return is_joined;
}
