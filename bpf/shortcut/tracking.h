// Giving an untracked flow its conntrack entry. The programs do this themselves, because the agent may be
// down.
//
// During a replay the flow has FLOW_REPLAYED, and its real packets are requeued in their CPU's backlog until
// the replay is over.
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

// Removes any entry for the tuple of the locked packet->flow. Such an entry is left from an earlier
// connection.
__noinline int clear_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return 0;
    tuple_of(&packet->entry_from, &packet->flow, FLOW_HAS_INNER);
    packet->entry_to = packet->entry_from;
    return use_conntrack(skb, packet, &packet->entry_from, ENTRY_REMOVE);
}

enum entry_kind {
    ENTRY_CURRENT_STATE,
    ENTRY_FOR_NEW, // The entry has seen no reply, so the rules treat the current request as new.
    ENTRY_ROUTED,  // Conntrack makes the entry itself, from a routed replay.
};

static __always_inline bool needs_replay(const struct packet *packet, enum entry_kind kind) {
    return kind == ENTRY_ROUTED || packet->flow.protocol == IPPROTO_TCP;
}

// Turns the locked, untracked packet->flow into an ordinary flow.
static __always_inline void start_tracking(struct packet *packet, struct flow_record *record) {
    if (!(packet->handle.status & STATE_ANSWERED))
        record->directions[DIRECTION_REPLIES].seq = 0;
    record->flow.flags = packet->flow.flags &= ~FLOW_REPLAYED;
    packet->handle.status &= ~(__u64)STATE_SHORTCUT;
    count_event(EVENT_FLOW_TRACKED);
}

// The requests' cached hop is no longer needed, so its stamp stores the tick in which the replay began.
static __always_inline void note_replay(struct packet *packet, struct flow_record *record) {
    record->directions[DIRECTION_REQUESTS].hop.stamp = packet->tick;
    record->flow.flags = packet->flow.flags |= FLOW_REPLAYED;
}

// Packets wait for the replay, because one that got ahead could leave conntrack with sequence numbers that
// neither end will send again. The wait ends after the next tick at the latest, because the replay's last
// segment does not find a flow that a resize has moved.
static __always_inline bool awaits_replay(const struct packet *packet, const struct flow_record *record) {
    __s32 age = (__s32)(packet->tick - ONCE(record->directions[DIRECTION_REQUESTS].hop.stamp));
    // The age is signed, because another CPU's clock may be a tick ahead.
    return (packet->flow.flags & FLOW_REPLAYED) && age <= 1;
}

// At the egress hook, whether a reset or ICMP error from the node is about a flow that is being replayed. A
// new rule may have rejected the replay, and the flow's real ends would act on that rejection.
__noinline int answers_replay(struct packet *packet) {
    if (!packet)
        return false;
    packet->handle.slot = NO_SLOT;
    const struct flow_key *key = &packet->ip.key;
    const struct flow_record *record =
        find_conflict(packet, key, hash_tuple(key), ANY_USE) ? record_of(&packet->conflict) : NULL;
    return record && (ONCE(record->flow.flags) & FLOW_REPLAYED);
}

// Inserts the entry of the locked packet->flow, and starts a replay if it needs one. A replay overwrites the
// frame. Returns false if conntrack or the backlog is full.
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

// Whether a routed replay left an entry without NAT. A new rule may have dropped or translated the replay.
__noinline int has_plain_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    tuple_of(&packet->entry_from, &packet->flow, FLOW_HAS_INNER);
    return use_conntrack(skb, packet, &packet->entry_from, ENTRY_READ) == CONNTRACK_REQUEST &&
           !(packet->entry.status & (CONNTRACK_STATUS_SRC_NAT | CONNTRACK_STATUS_DST_NAT));
}

// Locks the flow in the slot of packet->handle, and copies it to packet->flow. `status` is the status last
// read from that slot.
static __always_inline bool lock_and_copy_flow(struct packet *packet, struct flow_page *page, __u64 status) {
    packet->handle.status = status;
    if (!lock_flow(page, &packet->handle))
        return false;
    packet->flow = page->records[index_in_page(&packet->handle)].flow;
    packet->ip.is_v6 = !is_v4(&packet->flow.client);
    return true;
}

// At lo's ingress hook, handles the segment that ends a replay. If the flow cannot be locked, the segment is
// requeued.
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

// Any UDP request counts as new, even in an answered flow. The flow has had no entry that an operator could
// have deleted to enforce a ban.
static __always_inline bool must_be_filtered_as_new(const struct packet *packet) {
    return is_request(packet) && may_open_flow(packet) &&
           (packet->flow.protocol == IPPROTO_UDP || !(packet->handle.status & STATE_ANSWERED));
}

// Whether conntrack may make the entry itself from this request. It may not for a masqueraded flow, because
// the CNI might then choose another port than veer did. That cannot happen where there are labels: there, a
// sample flow that the CNI masquerades yields no verdict.
static __always_inline bool may_make_own_entry(const struct packet *packet, bool has_labels) {
    return has_labels || !(packet->flow.flags & FLOW_HAS_MASQUERADE);
}

// Queues a clone of the packet at the end of the backlog, so that the frame itself may be overwritten. The
// replay is queued behind the clone, which is requeued until the replay is over.
static __always_inline bool requeue_copy(struct __sk_buff *skb, struct packet *packet) {
    keep_on_cpu(skb, TAG_WAITED);
    if (packet->ip.is_fragment || bpf_clone_redirect(skb, packet->device.ifindex, BPF_F_INGRESS))
        report_drop(packet, DROP_HANDOVER);
    return !clear_packet(skb, packet, sizeof(struct ipv6hdr)) && !ensure_ethernet(skb, packet);
}

// At the ingress hook, starts tracking the flow of a packet that cannot stay untracked. Returns the hook's
// verdict, or RACED if the caller must look the flow up again.
__noinline int track_for_packet(struct __sk_buff *skb, struct packet *packet) {
    struct flow_page *page = packet ? page_of(&packet->handle) : NULL;
    if (!page)
        return DROP;
    if (awaits_replay(packet, &page->records[index_in_page(&packet->handle)]))
        return packet->ip.is_fragment ? drop(packet, DROP_HANDOVER) : requeue(skb, packet);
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
        verdict = DROP; // The packet goes on as its clone.
        if (requeue_copy(skb, packet))
            add_tracking_entry(skb, packet, kind);
    } else if (packet->has_waited || !add_tracking_entry(skb, packet, kind)) {
        verdict = drop(packet, DROP_HANDOVER);
    }
    unlock_flow(page, &packet->handle);
    return verdict;
}

// Starts tracking a flow for the sweep, whose frame this overwrites. Returns 1 if there is no capacity for
// the entry, and otherwise 0.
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
