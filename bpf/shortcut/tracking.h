// Giving an untracked flow its conntrack entry, without the agent, which may be away.
//
// While a replay is under way, the flow has FLOW_REPLAYED, and its real packets go round their CPU's backlog.
#pragma once

#include "replay.h"

// Someone may have deleted a flow's entry to end it. After so many seconds, a UDP client that speaks again is
// therefore judged as new. A TCP connection has its entry by then.
#define UNTRACKED_SECONDS 1

// For the locked packet->flow. Whatever conntrack has for its tuple is left from an earlier connection.
__noinline int clear_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return 0;
    tuple_of(&packet->entry_from, &packet->flow, FLOW_HAS_INNER);
    packet->entry_to = packet->entry_from;
    use_conntrack(skb, packet, &packet->entry_from, ENTRY_REMOVE);
    packet->entry.mark = 0;
    packet->entry.status = packet->handle.status & STATE_ANSWERED ? CONNTRACK_STATUS_SEEN_REPLY : 0;
    return 0;
}

static __always_inline bool needs_replay(const struct packet *packet, bool is_routed) {
    return is_routed || packet->flow.protocol == IPPROTO_TCP;
}

// Makes the locked packet->flow one like any other.
static __always_inline void start_tracking(struct packet *packet, struct flow_record *record) {
    if (!(packet->handle.status & STATE_ANSWERED))
        record->directions[DIRECTION_REPLIES].seq = 0;
    record->flow.flags = packet->flow.flags &= ~FLOW_REPLAYED;
    packet->handle.status &= ~(__u64)STATE_SHORTCUT;
    count_event(EVENT_FLOW_TRACKED);
}

// For the locked packet->flow. A replay uses up the frame. False if conntrack or the backlog is full.
__noinline int give_entry(struct __sk_buff *skb, struct packet *packet, bool is_routed) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record)
        return false;
    record->flow.flags = packet->flow.flags &= ~FLOW_REPLAYED;
    clear_entry(skb, packet);
    if (!is_routed && !insert_entry(skb, packet))
        return false;
    if (!needs_replay(packet, is_routed))
        start_tracking(packet, record);
    else if (replay_flow(skb, packet, is_routed))
        record->flow.flags = packet->flow.flags |= FLOW_REPLAYED;
    else
        return false;
    return true;
}

// A rule may have come since that stops a routed replay, or translates it.
__noinline int has_plain_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    tuple_of(&packet->entry_from, &packet->flow, FLOW_HAS_INNER);
    packet->entry.status = 0;
    return use_conntrack(skb, packet, &packet->entry_from, ENTRY_READ) != CONNTRACK_REPLY &&
           packet->entry.status &&
           !(packet->entry.status & (CONNTRACK_STATUS_SRC_NAT | CONNTRACK_STATUS_DST_NAT));
}

// At lo's ingress hook, for the segment that follows a replay.
__noinline int finish_replay(struct __sk_buff *skb, struct packet *packet, bool was_routed) {
    struct flow_page *page = packet && find_flow(packet) == FOUND_FLOW ? page_of(&packet->handle) : NULL;
    if (!page || !(packet->flow.flags & FLOW_REPLAYED) || !lock_flow(page, &packet->handle))
        return DROP;
    if (was_routed && !has_plain_entry(skb, packet))
        give_entry(skb, packet, false);
    else
        start_tracking(packet, &page->records[row_of(&packet->handle)]);
    unlock_flow(page, &packet->handle);
    return DROP;
}

static __always_inline bool is_judged_as_new(const struct packet *packet) {
    if (!is_request(packet) || !may_open_flow(packet))
        return false;
    return !(packet->handle.status & STATE_ANSWERED) ||
           (packet->flow.protocol == IPPROTO_UDP && packet->now - packet->flow.created > UNTRACKED_SECONDS);
}

// Tags the packet for another turn in the backlog. RPS leaves one without a hash on its CPU.
static __always_inline void prepare_to_wait(struct __sk_buff *skb, const struct packet *packet) {
    set_tag(skb, TAG_FIRST_WAIT + packet->waits);
    bpf_set_hash(skb, 0);
}

// A copy of the packet goes to the end of the backlog, and the frame is free to be used up.
static __always_inline bool hold_back_copy(struct __sk_buff *skb, struct packet *packet) {
    prepare_to_wait(skb, packet);
    if (packet->ip.is_fragment || bpf_clone_redirect(skb, packet->device.ifindex, BPF_F_INGRESS))
        report_drop(packet, DROP_HANDOVER);
    return !clear_packet(skb, packet, sizeof(struct ipv6hdr)) && !ensure_ethernet(skb, packet);
}

// At the ingress hook, for a packet that cannot stay untracked. Returns the hook's verdict, or RACED to have
// the flow found again.
__noinline int track_for_packet(struct __sk_buff *skb, struct packet *packet) {
    struct flow_page *page = packet ? page_of(&packet->handle) : NULL;
    if (!page)
        return DROP;
    if ((packet->flow.flags & FLOW_REPLAYED) && packet->waits < MOST_WAITS && !packet->ip.is_fragment) {
        prepare_to_wait(skb, packet);
        return (int)bpf_redirect(packet->device.ifindex, BPF_F_INGRESS);
    }
    if (!lock_flow(page, &packet->handle))
        return RACED;
    bool is_new = is_judged_as_new(packet);
    if (is_new && packet->flow.protocol == IPPROTO_UDP)
        packet->handle.status = with_phase(packet->handle.status & ~(__u64)STATE_ANSWERED, PHASE_UDP_UNANSWERED);
    bool is_routed = reading_says(READING_LABELS) && !packet->ip.is_fragment;
    int verdict = RACED;
    // A new request makes its own entry, unless the CNI might then masquerade it to another port than veer did.
    if ((packet->flow.flags & FLOW_REPLAYED) || (is_new && !(packet->flow.flags & FLOW_HAS_MASQUERADE))) {
        start_tracking(packet, &page->records[row_of(&packet->handle)]);
    } else if (needs_replay(packet, is_routed) && !packet->waits) {
        verdict = DROP; // Its copy lives on.
        if (hold_back_copy(skb, packet))
            give_entry(skb, packet, is_routed);
    } else if (packet->waits || !give_entry(skb, packet, false)) {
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
    bool has_entry = true;
    if (packet->flow.flags & FLOW_REPLAYED) // The end of that replay has found the flow locked.
        start_tracking(packet, &page->records[row_of(&packet->handle)]);
    else
        has_entry = give_entry(skb, packet, reading_says(READING_LABELS));
    unlock_flow(page, &packet->handle);
    return !has_entry;
}
