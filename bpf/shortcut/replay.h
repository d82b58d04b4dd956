// Showing conntrack how an untracked flow began, so that it has an entry like any other's.
//
// A program can insert an entry, but cannot give it the state and the windows of an open TCP connection. So
// conntrack is shown a handshake that ends where the connection now stands. Its segments arrive by the two
// ends' devices as multicast frames, which the kernel tracks and then does not forward. They claim the
// largest window scale, so conntrack accepts all that the true windows allow.
//
// An inserted entry has no room for labels. Where the rules set any, the segments are routed instead, so that
// conntrack makes the entry and the rules label it, and the egress hook drops them.
//
// All this goes through the CPU's backlog. One more segment follows it there, and tells lo's hook of the end.
#pragma once

#include "../flow/state.h"
#include "../packet/cpu_cache.h"
#include "../send/segment.h"
#include "../send/tag.h"
#include "../table/find.h"
#include "../table/pages.h"

// The first byte of a group address that nobody has joined.
#define UNUSED_MULTICAST 0x03

// The ends take turns, and the client goes first. UDP has only the first two.
enum replay_step {
    STEP_SYN,
    STEP_SYN_ACK,
    STEP_ACK,
    STEP_BACKEND_END,
    STEP_CLIENT_END,
    STEP_LAST_ACK,
    REPLAY_STEPS,
};

static __always_inline bool was_reset(__u64 status) {
    return is_closed(status) && phase_of(status) != PHASE_TIME_WAIT;
}

static __always_inline __u32 steps_for(__u64 status) {
    if (is_closed(status) || (status & STATE_BOTH_FINS))
        return REPLAY_STEPS;
    if (status & STATE_ESTABLISHED)
        return STEP_BACKEND_END + 1;
    return status & STATE_ANSWERED ? STEP_SYN_ACK + 1 : STEP_SYN + 1;
}

// The number behind all that an end has sent by that step. Its FIN takes up the last.
static __always_inline __u32 sent_by(struct flow_record *record, __u64 status, bool is_client, __u32 step) {
    __u32 end = direction_in(record, is_client)->seq;
    __u32 acknowledged = direction_in(record, !is_client)->ack;
    if (is_client && (__s32)(acknowledged - end) > 0) // It is still that of the SYN.
        end = acknowledged;
    bool has_fin = status & (is_client ? STATE_CLIENT_FIN : STATE_BACKEND_FIN);
    return end - (has_fin && step <= (is_client ? STEP_CLIENT_END : STEP_BACKEND_END));
}

__noinline int replay_step(struct __sk_buff *skb, struct packet *packet, __u32 step, bool is_routed) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record)
        return -EINVAL;
    __u64 status = packet->handle.status;
    bool is_client = step % 2 == 0;
    packet->seq = sent_by(record, status, is_client, step) - (step <= STEP_SYN_ACK);
    packet->ack = sent_by(record, status, !is_client, step);
    packet->tcp_flags = (step <= STEP_SYN_ACK ? TCP_SYN : 0) | (step > STEP_SYN ? TCP_ACK : 0);
    if ((step == STEP_BACKEND_END && (status & STATE_BACKEND_FIN)) ||
        (step == STEP_CLIENT_END && (status & STATE_CLIENT_FIN)))
        packet->tcp_flags |= TCP_FIN;
    if (step == STEP_LAST_ACK && was_reset(status))
        packet->tcp_flags |= TCP_RST;
    if (is_client)
        packet->to = packet->entry_from;
    else
        reverse_key(&packet->to, &packet->entry_from, SIDE_INGRESS);
    packet->hop = (struct next_hop){.macs = {UNUSED_MULTICAST}};
    const struct device_link *device = cached_link(packet, direction_in(record, !is_client)->hop.ifindex);
    if (device && is_routed)
        __builtin_memcpy(__builtin_assume_aligned(packet->hop.macs, 2),
                         __builtin_assume_aligned(device->mac, 2), ETH_ALEN);
    return (int)send_segment(skb, packet, device ? device->routed_ifindex : LOOPBACK_IFINDEX, TAG_REPLAY);
}

// A TCP segment whose numbers name the flow's place.
__noinline int send_replay_end(struct __sk_buff *skb, struct packet *packet, bool is_routed) {
    if (!packet)
        return -EINVAL;
    packet->to.protocol = IPPROTO_TCP;
    packet->tcp_flags = TCP_ACK;
    packet->seq = packet->handle.slot;
    packet->ack = packet->handle.table;
    packet->hop = (struct next_hop){.macs = {UNUSED_MULTICAST}};
    return (int)send_segment(skb, packet, LOOPBACK_IFINDEX, is_routed ? TAG_ROUTED_END : TAG_REPLAY_END);
}

// For packet->entry_from. It uses up the frame. False if the backlog is full.
static __always_inline bool replay_flow(struct __sk_buff *skb, struct packet *packet, bool is_routed) {
#pragma nounroll
    for (__u32 step = 0; step < REPLAY_STEPS && step < steps_for(packet->handle.status); step++)
        if (replay_step(skb, packet, step, is_routed))
            return false;
    return !send_replay_end(skb, packet, is_routed);
}
