// Replaying the start of an untracked flow to conntrack, so that the flow gets an ordinary entry.
//
// A program can insert an entry, but cannot set the state and the windows of an open TCP connection. So
// conntrack is shown a synthetic handshake that ends at the connection's present sequence numbers. The
// segments arrive by the devices of the two ends as multicast frames, which the kernel tracks but does not
// forward. They announce the largest window scale, so conntrack accepts everything that the real windows
// allow.
//
// An inserted entry has no space for conntrack labels. If the rules set labels, the segments are routed
// instead, so that conntrack makes the entry and the rules label it. The egress hook then drops them.
//
// All segments go through this CPU's backlog, in order. One more segment follows them, and tells lo's ingress
// hook that the replay is over.
#pragma once

#include "../flow/state.h"
#include "../packet/cpu_cache.h"
#include "../send/segment.h"
#include "../send/tag.h"
#include "../table/find.h"
#include "../table/pages.h"

// The first byte of a multicast MAC address that nobody has joined.
#define UNUSED_MULTICAST 0x03

// The two ends alternate, starting with the client. UDP has only the first two steps.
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

// The sequence number after everything that one end has sent before that step. A FIN takes up the last
// number.
static __always_inline __u32 sent_by(struct flow_record *record, __u64 status, bool is_client, __u32 step) {
    __u32 end = direction_in(record, is_client)->seq;
    __u32 acknowledged = direction_in(record, !is_client)->ack;
    if (is_client && (__s32)(acknowledged - end) > 0) // The client's `seq` is still that of its SYN.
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

// Sends the segment that ends a replay. Its seq and ack fields carry the flow's slot and table.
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

// Replays the flow with the tuple packet->entry_from. This overwrites the frame. Returns false if the backlog
// is full.
static __always_inline bool replay_flow(struct __sk_buff *skb, struct packet *packet, bool is_routed) {
#pragma nounroll
    for (__u32 step = 0; step < REPLAY_STEPS && step < steps_for(packet->handle.status); step++)
        if (replay_step(skb, packet, step, is_routed))
            return false;
    return !send_replay_end(skb, packet, is_routed);
}
