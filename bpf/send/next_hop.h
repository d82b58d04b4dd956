// A flow's cached next hop.
//
// Packets write the hop without the flow's lock, so two CPUs may write at once, and a late write may even
// land after the slot has gone to another flow. The stamp guards against both: it is the tick of the write,
// plus a checksum of the hop and of the flow. A reader subtracts the checksum of its own copy from the stamp,
// and gets a recent tick only if the copy is intact and belongs to this flow. This needs no memory ordering.
#pragma once

#include "../packet/packet.h"

static __always_inline __u32 checksum_of(const struct next_hop *hop, const struct flow *flow) {
    const __u64 *words = (const __u64 *)hop;
    __u64 owner = flow->client.halves[1] + (flow->backend.halves[1] >> 24) +
                  ((__u64)flow->created << 16 | flow->client_port);
    return (mix(words[0], owner >> 32) + mix(words[1], (__u32)owner) * 3 + mix((__u32)words[2], 0)) >> 32;
}

// Copies a hop to packet->hop, and returns its age in ticks, or -1 if it is not valid.
static __always_inline __s32 read_hop(struct packet *packet, const struct next_hop *live) {
    packet->hop = *live;
    COMPILER_BARRIER();
    __u32 age = packet->tick - (packet->hop.stamp - checksum_of(&packet->hop, &packet->flow));
    __u32 oldest = (packet->now - packet->flow.created + 1) * MOST_TICKS_IN_SECOND;
    return packet->hop.ifindex && age <= oldest ? (__s32)age : -1;
}

static __always_inline void stamp_hop(struct next_hop *hop, const struct flow *flow, __u32 tick) {
    hop->stamp = tick + checksum_of(hop, flow);
}

static __always_inline void write_hop(const struct packet *packet, struct next_hop *live,
                                      struct next_hop hop) {
    stamp_hop(&hop, &packet->flow, packet->tick);
    *live = hop;
}

static __always_inline struct next_hop hop_to(const __u8 *destination, const __u8 *source, __u32 ifindex) {
    struct next_hop hop = {.ifindex = ifindex};
    __builtin_memcpy(hop.macs, destination, ETH_ALEN);
    __builtin_memcpy(hop.macs + ETH_ALEN, source, ETH_ALEN);
    return hop;
}

// The next hop of a successful lookup in packet->route.
static __always_inline struct next_hop routed_hop(const struct packet *packet) {
    struct next_hop hop = hop_to(packet->route.dmac, packet->route.smac, packet->route.ifindex);
    hop.length = packet->route.mtu_result;
    return hop;
}

// Caches in `live` a hop that leads straight into the pod that sent this packet.
static __always_inline void cache_hop_to_sender(struct __sk_buff *skb, const struct packet *packet,
                                                struct next_hop *live) {
    struct macs macs;
    if (packet->device.peer_netns < 0 || bpf_skb_load_bytes(skb, 0, &macs, sizeof(macs)))
        return;
    struct next_hop hop = hop_to(macs.source, packet->device.mac, packet->device.ifindex);
    hop.into_pod = true;
    write_hop(packet, live, hop);
}
