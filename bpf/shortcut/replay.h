// Giving an untracked flow its conntrack entry, without the agent, which may be away.
//
// A program can insert an entry, but cannot give it the state and the windows of an open TCP connection. So
// conntrack is shown a handshake that ends where the connection now stands. Its segments arrive by the two
// ends' devices as multicast frames, which the kernel tracks and then does not forward. They claim the
// largest window scale, so conntrack accepts all that the true windows allow.
//
// They go through the CPU's backlog, and until they are through, the flow's real packets are held back there.
#pragma once

#include "../send/segment.h"
#include "untracked.h"

// The first byte of a group address that nobody has joined.
#define UNUSED_MULTICAST 0x03
// Someone may have deleted a flow's entry to end it. After so many seconds, a UDP client that speaks again is
// therefore judged as new. A TCP connection has its entry by then.
#define UNTRACKED_SECONDS 1

// The ends take turns, and the client goes first.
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

__noinline int replay_step(struct __sk_buff *skb, struct packet *packet, __u32 step) {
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
    const struct device_link *device = recent_link(packet, direction_in(record, !is_client)->hop.ifindex);
    return (int)send_segment(skb, packet, device ? device->routed_ifindex : LOOPBACK_IFINDEX, TAG_RECEIVED);
}

// It uses up the frame.
static __always_inline bool replay_handshake(struct __sk_buff *skb, struct packet *packet) {
#pragma nounroll
    for (__u32 step = 0; step < REPLAY_STEPS && step < steps_for(packet->handle.status); step++)
        if (replay_step(skb, packet, step))
            return false;
    return true;
}

// For the locked packet->flow. Whatever conntrack has for its tuple is left from an earlier connection.
__noinline int insert_plain_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    tuple_of(&packet->entry_from, &packet->flow, FLOW_HAS_INNER);
    packet->entry_to = packet->entry_from;
    use_conntrack(skb, packet, &packet->entry_from, ENTRY_REMOVE);
    packet->entry.mark = 0;
    packet->entry.status = packet->handle.status & STATE_ANSWERED ? CONNTRACK_STATUS_SEEN_REPLY : 0;
    return insert_entry(skb, packet);
}

// Inserts the entry of the locked packet->flow, and in TCP uses up the frame. False if conntrack or the
// backlog is full.
__noinline int give_entry(struct __sk_buff *skb, struct packet *packet) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record || !insert_plain_entry(skb, packet) ||
        (packet->flow.protocol == IPPROTO_TCP && !replay_handshake(skb, packet)))
        return false;
    record->flow.flags = packet->flow.flags |= FLOW_REPLAYED;
    count_event(EVENT_FLOW_TRACKED);
    return true;
}

// Makes the locked packet->flow one like any other.
static __always_inline void start_tracking(struct packet *packet, struct flow_page *page) {
    struct flow_record *record = &page->records[row_of(&packet->handle)];
    if (!(packet->handle.status & STATE_ANSWERED))
        record->directions[DIRECTION_REPLIES].seq = 0;
    record->flow.flags = packet->flow.flags &= ~FLOW_REPLAYED;
    packet->handle.status &= ~(__u64)STATE_SHORTCUT;
}

// A request that netfilter is to judge as new makes its own entry.
static __always_inline bool needs_entry(const struct packet *packet) {
    if (packet->flow.flags & FLOW_REPLAYED)
        return false;
    if (!is_request(packet) || !may_open_flow(packet))
        return true;
    return (packet->handle.status & STATE_ANSWERED) &&
           (packet->flow.protocol == IPPROTO_TCP || packet->now - packet->flow.created <= UNTRACKED_SECONDS);
}

// A copy of the packet goes to the end of the backlog, and the frame is free to be used up.
static __always_inline bool hold_back_copy(struct __sk_buff *skb, struct packet *packet) {
    set_tag(skb, TAG_HELD_ONCE);
    if (packet->ip.is_fragment || bpf_clone_redirect(skb, packet->device.ifindex, BPF_F_INGRESS))
        report_drop(packet, DROP_HANDOVER);
    return !clear_packet(skb, packet, sizeof(struct ipv6hdr)) && !ensure_ethernet(skb, packet);
}

// For a packet with TAG_HELD_ONCE. The replay went into the backlog behind it.
static __always_inline int hold_back_again(struct __sk_buff *skb) {
    set_tag(skb, TAG_HELD_TWICE);
    return (int)bpf_redirect(skb->ifindex, BPF_F_INGRESS);
}

// At the ingress hook, for a packet that cannot stay untracked. Returns the hook's verdict, or RACED to have
// the flow found again.
__noinline int track_for_packet(struct __sk_buff *skb, struct packet *packet) {
    struct flow_page *page = packet ? page_of(&packet->handle) : NULL;
    if (!page)
        return DROP;
    bool is_tcp = packet->flow.protocol == IPPROTO_TCP;
    if (is_tcp && (packet->flow.flags & FLOW_REPLAYED) && !packet->was_held_back && !packet->ip.is_fragment) {
        set_tag(skb, TAG_HELD_ONCE);
        return (int)bpf_redirect(packet->device.ifindex, BPF_F_INGRESS);
    }
    if (!lock_flow(page, &packet->handle))
        return RACED;
    int verdict = RACED;
    if (!needs_entry(packet) || (!is_tcp && give_entry(skb, packet))) {
        start_tracking(packet, page);
    } else if (is_tcp && !packet->was_held_back) {
        verdict = DROP; // Its copy lives on.
        if (hold_back_copy(skb, packet))
            give_entry(skb, packet);
    } else {
        verdict = drop(packet, DROP_HANDOVER);
    }
    unlock_flow(page, &packet->handle);
    return verdict;
}

// For a sweep, whose frame it uses up. Returns 1 if there is no room for the flow's entry, and else 0.
__noinline int track_idle_flow(struct __sk_buff *skb, const struct flow_handle *handle) {
    struct packet *packet = agent_workspace();
    struct flow_page *page = handle ? page_of(handle) : NULL;
    if (!packet || !page)
        return 0;
    packet->handle = *handle;
    if (!lock_flow(page, &packet->handle))
        return 0;
    packet->flow = page->records[row_of(&packet->handle)].flow;
    packet->ip.is_v6 = !is_v4(&packet->flow.client);
    packet->recent.known = 0;
    bool had_entry = packet->flow.flags & FLOW_REPLAYED;
    bool has_entry = had_entry || give_entry(skb, packet);
    // A TCP connection is left to its next packet or the next sweep, when the replay is through.
    if (had_entry || (has_entry && packet->flow.protocol == IPPROTO_UDP))
        start_tracking(packet, page);
    unlock_flow(page, &packet->handle);
    return !has_entry;
}
