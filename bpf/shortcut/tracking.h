// Giving an untracked flow its conntrack entry, without the agent, which may be away.
//
// While a replay is under way, the flow has FLOW_REPLAYED, and its real packets go round their CPU's backlog.
#pragma once

#include "../conntrack/entries.h"
#include "../packet/rebuild.h"
#include "../report/counters.h"
#include "../send/redirect.h"
#include "../send/segment.h"
#include "../send/tag.h"
#include "../service/firewall.h"
#include "../table/conflict.h"
#include "../table/find.h"
#include "../table/index.h"
#include "../table/pages.h"
#include "replay.h"

// For the locked packet->flow. Whatever conntrack has for its tuple is left from an earlier connection.
__noinline int clear_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return 0;
    tuple_of(&packet->entry_from, &packet->flow, FLOW_HAS_INNER);
    packet->entry_to = packet->entry_from;
    return use_conntrack(skb, packet, &packet->entry_from, ENTRY_REMOVE);
}

enum entry_kind {
    ENTRY_CURRENT_STATE,
    ENTRY_FOR_NEW, // It has seen no reply, so that the rules judge the request in hand as new.
    ENTRY_ROUTED,  // Conntrack makes it for a routed replay.
};

static __always_inline bool needs_replay(const struct packet *packet, enum entry_kind kind) {
    return kind == ENTRY_ROUTED || packet->flow.protocol == IPPROTO_TCP;
}

// Makes the locked packet->flow one like any other.
static __always_inline void start_tracking(struct packet *packet, struct flow_record *record) {
    if (!(packet->handle.status & STATE_ANSWERED))
        record->directions[DIRECTION_REPLIES].seq = 0;
    record->flow.flags = packet->flow.flags &= ~FLOW_REPLAYED;
    packet->handle.status &= ~(__u64)STATE_SHORTCUT;
    count_event(EVENT_FLOW_TRACKED);
}

// The requests' hop is of no more use, so its stamp holds the tick in which the replay began.
static __always_inline void note_replay(struct packet *packet, struct flow_record *record) {
    record->directions[DIRECTION_REQUESTS].hop.stamp = packet->tick;
    record->flow.flags = packet->flow.flags |= FLOW_REPLAYED;
}

// A packet that overtook the replay could leave conntrack with numbers that neither end will send again. But
// the replay's end misses a flow that a resize has moved, so nothing waits beyond the next tick.
static __always_inline bool awaits_replay(const struct packet *packet, const struct flow_record *record) {
    __s32 age = (__s32)(packet->tick - ONCE(record->directions[DIRECTION_REQUESTS].hop.stamp));
    return (packet->flow.flags & FLOW_REPLAYED) && age <= 1; // Another CPU's clock may be a tick ahead.
}

// At the egress hook, for the node's own reset or ICMP error. A new rule may have rejected a replay, and the
// flow's ends would believe the answer.
__noinline int answers_replay(struct packet *packet) {
    if (!packet)
        return false;
    packet->handle.slot = NO_SLOT;
    const struct flow_key *key = &packet->ip.key;
    const struct flow_record *record =
        find_conflict(packet, key, hash_tuple(key), ANY_USE) ? record_of(&packet->conflict) : NULL;
    return record && (ONCE(record->flow.flags) & FLOW_REPLAYED);
}

// For the locked packet->flow. A replay uses up the frame. False if conntrack or the backlog is full.
__noinline int add_tracking_entry(struct __sk_buff *skb, struct packet *packet, enum entry_kind kind) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record)
        return false;
    record->flow.flags = packet->flow.flags &= ~FLOW_REPLAYED;
    clear_entry(skb, packet);
    bool has_seen_reply = (packet->handle.status & STATE_ANSWERED) && kind != ENTRY_FOR_NEW;
    packet->entry.status = has_seen_reply ? CONNTRACK_STATUS_SEEN_REPLY : 0;
    packet->entry.mark = 0;
    if (kind != ENTRY_ROUTED && !insert_entry(skb, packet))
        return false;
    if (!needs_replay(packet, kind))
        start_tracking(packet, record);
    else if (replay_flow(skb, packet, kind == ENTRY_ROUTED))
        note_replay(packet, record);
    else
        return false;
    return true;
}

// A rule may have come since that stops a routed replay, or translates it.
__noinline int has_plain_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    tuple_of(&packet->entry_from, &packet->flow, FLOW_HAS_INNER);
    return use_conntrack(skb, packet, &packet->entry_from, ENTRY_READ) == CONNTRACK_REQUEST &&
           !(packet->entry.status & (CONNTRACK_STATUS_SRC_NAT | CONNTRACK_STATUS_DST_NAT));
}

// Locks the flow at the place in packet->handle, and copies it. `status` is what that place had.
static __always_inline bool lock_and_copy_flow(struct packet *packet, struct flow_page *page, __u64 status) {
    packet->handle.status = status;
    if (!lock_flow(page, &packet->handle))
        return false;
    packet->flow = page->records[index_in_page(&packet->handle)].flow;
    packet->ip.is_v6 = !is_v4(&packet->flow.client);
    return true;
}

// At lo's ingress hook, for the segment that follows a replay.
__noinline int finish_replay(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    if (!packet)
        return DROP;
    packet->handle = (struct flow_handle){.table = packet->ack, .slot = packet->seq};
    struct flow_page *page = page_of(&packet->handle);
    __u64 status = page ? ONCE(page->statuses[index_in_page(&packet->handle)]) : 0;
    if (!page || phase_of(status) == PHASE_FREE || !is_untracked(status))
        return DROP;
    if (!lock_and_copy_flow(packet, page, status)) {
        keep_on_cpu(skb, tag);
        return (int)bpf_redirect(LOOPBACK_IFINDEX, BPF_F_INGRESS);
    }
    if (packet->flow.flags & FLOW_REPLAYED) {
        if (tag == TAG_ROUTED_END && !has_plain_entry(skb, packet))
            add_tracking_entry(skb, packet, ENTRY_CURRENT_STATE);
        else
            start_tracking(packet, &page->records[index_in_page(&packet->handle)]);
    }
    unlock_flow(page, &packet->handle);
    return DROP;
}

// An answered UDP flow has had no entry that a ban could have deleted, so its request is new too.
static __always_inline bool must_be_filtered_as_new(const struct packet *packet) {
    return is_request(packet) && may_open_flow(packet) &&
           (packet->flow.protocol == IPPROTO_UDP || !(packet->handle.status & STATE_ANSWERED));
}

// Otherwise the CNI might masquerade it to another port than veer did. Where there are labels, no witness
// that it masquerades makes a verdict.
static __always_inline bool may_make_own_entry(const struct packet *packet, bool has_labels) {
    return has_labels || !(packet->flow.flags & FLOW_HAS_MASQUERADE);
}

// A copy of the packet goes to the end of the backlog, and the frame is free to be used up.
static __always_inline bool requeue_copy(struct __sk_buff *skb, struct packet *packet) {
    keep_on_cpu(skb, TAG_WAITED);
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
    if (awaits_replay(packet, &page->records[index_in_page(&packet->handle)])) {
        keep_on_cpu(skb, TAG_WAITED);
        return packet->ip.is_fragment ? drop(packet, DROP_HANDOVER)
                                      : (int)bpf_redirect(packet->device.ifindex, BPF_F_INGRESS);
    }
    if (!lock_flow(page, &packet->handle))
        return RACED;
    bool has_labels = analysis_says(ANALYSIS_LABELS);
    enum entry_kind kind = has_labels && !packet->ip.is_fragment ? ENTRY_ROUTED : ENTRY_CURRENT_STATE;
    if (must_be_filtered_as_new(packet))
        kind = ENTRY_FOR_NEW;
    int verdict = RACED;
    if ((packet->flow.flags & FLOW_REPLAYED) ||
        (kind == ENTRY_FOR_NEW && may_make_own_entry(packet, has_labels))) {
        start_tracking(packet, &page->records[index_in_page(&packet->handle)]);
    } else if (needs_replay(packet, kind) && !packet->has_waited) {
        verdict = DROP; // Its copy lives on.
        if (requeue_copy(skb, packet))
            add_tracking_entry(skb, packet, kind);
    } else if (packet->has_waited || !add_tracking_entry(skb, packet, kind)) {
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
    if (!lock_and_copy_flow(packet, page, handle->status))
        return 0;
    packet->cpu_cache.known = 0;
    bool has_entry =
        (packet->flow.flags & FLOW_REPLAYED) ||
        add_tracking_entry(skb, packet, analysis_says(ANALYSIS_LABELS) ? ENTRY_ROUTED : ENTRY_CURRENT_STATE);
    unlock_flow(page, &packet->handle);
    return !has_entry;
}
