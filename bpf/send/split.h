// Fragmenting a UDP datagram that veer redirects to a path with a smaller MTU. The node sizes its datagrams
// for the route to the frontend, which may be lo's 64 kB, and the kernel does not fragment redirected
// packets.
//
// One clone for each fragment goes to lo's ingress hook, which cuts it down to that fragment and routes it.
#pragma once

#include "../packet/checksum.h"
#include "../packet/rebuild.h"
#include "../report/counters.h"
#include "redirect.h"
#include "tag.h"

// A fragment with this payload fits IPv6's minimum MTU.
#define PIECE_BYTES 1200
#define MAX_PIECES (MAX_DATAGRAM_BYTES / PIECE_BYTES + 1)

static __always_inline bool may_split(const struct __sk_buff *skb, const struct packet *packet) {
    bool is_sender = packet->flow.path == PATH_NODE;
    return packet->ip.key.protocol == IPPROTO_UDP && packet->shape != SHAPE_ICMP_ERROR && !skb->gso_size &&
           (is_sender || packet->ip.routers_may_fragment) && l4_length(packet) > PIECE_BYTES;
}

// Sends the packet as fragments. It must have been rewritten already.
__noinline int split(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    __u16 checksum = packet->ip.is_fragment ? 0 : missing_checksum(skb, false, packet, &packet->to);
    if (checksum &&
        bpf_skb_store_bytes(skb, packet->ip.l4 + UDP_CHECKSUM_OFFSET, &checksum, sizeof(checksum), 0))
        return drop(packet, DROP_REWRITE_FAILED);
    // Make the packet linear before cloning it. Cutting a clone makes it linear anyway, and a clone that
    // still had its pages would be charged for both. The fragments of a 64 kB datagram would then exceed the
    // 4 MB that a pod on this node may spend on reassembly.
    if (bpf_skb_pull_data(skb, skb->len))
        return drop(packet, DROP_NO_MEMORY);
    int verdict = relay(skb, packet);
    if (verdict == DROP)
        return verdict;
    count_event(EVENT_DATAGRAM_SPLIT);
#pragma nounroll
    for (__u32 piece = 0; piece < MAX_PIECES; piece++) {
        set_tag(skb, TAG_FIRST_PIECE + piece);
        if ((piece + 1) * PIECE_BYTES >= ONCE(packet->ip.length) - (packet->ip.l4 - packet->ip.l3))
            break; // The packet itself becomes the last fragment.
        bpf_clone_redirect(skb, LOOPBACK_IFINDEX, BPF_F_INGRESS);
    }
    return verdict;
}

// Cuts a clone down to fragment number `piece`. Returns a drop reason, or DROP_NONE.
__noinline int cut_piece(struct __sk_buff *skb, struct packet *packet, __u32 piece) {
    if (!packet)
        return DROP_REWRITE_FAILED;
    struct datagram *ip = &packet->ip;
    __u32 start = piece * PIECE_BYTES;
    __u32 total = l4_length(packet);
    if (!ip->is_fragment) {
        // Each clone has to compute the same fragment id by itself, and the sender may not have set one.
        __u16 checksum = 0;
        bpf_skb_load_bytes(skb, ip->l4 + UDP_CHECKSUM_OFFSET, &checksum, sizeof(checksum));
        ip->fragment_id = (ip->is_v6 ? ip->key.source_port << 16 : ip->fragment_id) ^ checksum;
    }
    __u64 length = total - start < PIECE_BYTES ? total - start : PIECE_BYTES;
    if (start >= total || !IS_USABLE_LENGTH(length, PIECE_BYTES) ||
        bpf_skb_load_bytes(skb, ip->l4 + start, packet->buffer, length))
        return DROP_REWRITE_FAILED;
    ip->is_fragment = true;
    ip->fragment_offset += start;
    ip->more_fragments |= start + length < total;
    return rebuild(skb, packet, length) ? DROP_REWRITE_FAILED : DROP_NONE;
}
