// Giving a flow the conntrack entry that translates it.
#pragma once

#include "../conntrack/entries.h"
#include "../flow/open.h"
#include "../flow/reserve.h"
#include "../lib/node.h"
#include "../packet/cpu_cache.h"
#include "../send/route.h"
#include "../table/conflict.h"
#include "../table/find.h"
#include "../table/index.h"
#include "../table/pages.h"
#include "../table/port_filter.h"

// Clears and sets flags of the locked packet->flow. This also ends the flow's shortcut.
static __always_inline void replace_flags(struct packet *packet, struct flow_page *page, __u32 clear,
                                          __u32 set) {
    packet->flow.flags = (packet->flow.flags & ~clear) | set;
    add_to_port_filter(&packet->flow, true);
    page->records[index_in_page(&packet->handle)].flow.flags = packet->flow.flags;
    packet->handle.status &= ~(__u64)(STATE_OFFERED | STATE_SHORTCUT);
}

// Like replace_flags, for a flow that is not locked. Returns false if another CPU changed the flow first.
__noinline int change_flags(struct packet *packet, __u32 clear, __u32 set) {
    struct flow_page *page = packet ? page_of(&packet->handle) : NULL;
    if (!page || !lock_flow(page, &packet->handle))
        return false;
    replace_flags(packet, page, clear, set);
    unlock_flow(page, &packet->handle);
    return true;
}

// Sets packet->entry_from and packet->entry_to to the translation that the flow needs.
__noinline int describe_entry(struct packet *packet) {
    if (!packet)
        return 0;
    tuple_of(&packet->entry_from, &packet->flow, FLOW_HAS_ORIGINAL);
    COMPILER_BARRIER();
    tuple_of(&packet->entry_to, &packet->flow, external_tuple(&packet->flow));
    return 0;
}

// Whether conntrack will translate this request to the flow's backend. Leaves the entry in packet->entry.
__noinline int has_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    describe_entry(packet);
    const struct conntrack_entry *entry = &packet->entry;
    const struct flow_key *to = &packet->entry_to;
    packet->entry.status = 0;
    enum conntrack_answer answer = use_conntrack(skb, packet, &packet->entry_from, ENTRY_READ);
    if (!entry->status || !entry->has_hooks || answer == CONNTRACK_REPLY ||
        entry->backend_port != to->destination_port || !same_address(&entry->backend, &to->destination))
        return false;
    // A SYN makes conntrack replace the entry of a closed connection with one that has no NAT, so a closed
    // entry does not count.
    return !may_open_flow(packet) || (answer != CONNTRACK_NOTHING && entry->source_port == to->source_port &&
                                      same_address(&entry->source, &to->source));
}

// Removes any entries that have the flow's tuples, and inserts the flow's own. An answered UDP flow keeps the
// status and the mark of its old entry.
__noinline int make_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    packet->entry.status = packet->entry.mark = 0;
    reverse_key(&packet->candidate_reply, &packet->entry_to, SIDE_INGRESS);
    use_conntrack(skb, packet, &packet->candidate_reply, ENTRY_REMOVE);
    // If NAT had given the tuple to another connection, do not inherit that entry's status and mark.
    if (!same_address(&packet->entry.client, &packet->entry_from.source))
        packet->entry.status = packet->entry.mark = 0;
    use_conntrack(skb, packet, &packet->entry_from, ENTRY_REMOVE);
    if ((packet->flow.flags & (FLOW_VIA_CONNTRACK | FLOW_HAS_INNER)) == FLOW_HAS_INNER) {
        tuple_of(&packet->candidate, &packet->flow, FLOW_HAS_INNER);
        use_conntrack(skb, packet, &packet->candidate, ENTRY_REMOVE);
    }
    if (packet->flow.protocol != IPPROTO_UDP || !(packet->handle.status & STATE_ANSWERED))
        packet->entry.status = packet->entry.mark = 0;
    else if (!(packet->entry.status & CONNTRACK_STATUS_SEEN_REPLY))
        packet->flow.flags |= FLOW_AWAITS_FIREWALL;
    return insert_entry(skb, packet);
}

// The flow must be locked.
static __always_inline void set_way(struct packet *packet, struct flow_page *page, bool via_conntrack) {
    replace_flags(packet, page, FLOW_VIA_CONNTRACK | FLOW_MOVING, via_conntrack ? FLOW_VIA_CONNTRACK : 0);
}

// Makes sure that the flow has its entry. This holds the flow's lock, so that one CPU cannot remove an entry
// that another CPU's packet is about to use. Returns whether the entry exists, or RACED.
__noinline int enter_conntrack(struct __sk_buff *skb, struct packet *packet) {
    struct flow_page *page = packet ? page_of(&packet->handle) : NULL;
    if (!page || !lock_flow(page, &packet->handle))
        return RACED;
    bool is_entered = has_entry(skb, packet) || make_entry(skb, packet);
    if (is_entered)
        set_way(packet, page, true);
    unlock_flow(page, &packet->handle);
    return is_entered;
}

// The device that the flow's requests leave by, or lo if there is no route or that device has no hook.
__noinline int device_to_backend(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return LOOPBACK_IFINDEX;
    tuple_of(&packet->candidate, &packet->flow, FLOW_HAS_INNER);
    bool is_routed = has_route(find_route(skb, packet, &packet->candidate, ANY_LENGTH)) &&
                     cached_link(packet, packet->route.ifindex);
    return is_routed ? (int)packet->route.ifindex : LOOPBACK_IFINDEX;
}

// If the CNI has masqueraded a flow that tc has translated so far, makes that source the flow's own
// masquerade tuple, so that the backend sees no change. Returns false if another CPU changed the flow first.
__noinline int adopt_source(struct __sk_buff *skb, struct packet *packet) {
    struct flow_page *page = packet ? page_of(&packet->handle) : NULL;
    if (!page || (packet->flow.flags & (FLOW_HAS_MASQUERADE | FLOW_VIA_CONNTRACK | FLOW_TUNNELLED)))
        return true;
    tuple_of(&packet->candidate, &packet->flow, FLOW_HAS_INNER);
    packet->entry.status = 0;
    use_conntrack(skb, packet, &packet->candidate, ENTRY_READ);
    if (!(packet->entry.status & CONNTRACK_STATUS_SRC_NAT))
        return true;
    const struct device_link *out = cached_link(packet, device_to_backend(skb, packet));
    if (!out || !lock_flow(page, &packet->handle))
        return false;
    struct flow_record *record = &page->records[index_in_page(&packet->handle)];
    record->directions[DIRECTION_REPLIES].expected = expected_backend_device(out);
    packet->flow.masquerade = packet->entry.source;
    packet->flow.masquerade_port = packet->entry.source_port;
    packet->flow.flags |= FLOW_MASQUERADES;
    if (add_tuple(packet, record, FLOW_HAS_MASQUERADE) &&
        is_candidate_taken(packet, ANY_USE, PRESSURE_NONE)) {
        unlink_tuple(&packet->handle, packet->candidate_hash);
        record->flow.flags = packet->flow.flags &= ~FLOW_HAS_MASQUERADE;
    }
    add_to_port_filter(&packet->flow, true);
    unlock_flow(page, &packet->handle);
    return true;
}

// Whether the flow still needs a masquerade address. A conntrack entry holds that address from the start, so
// it has to be chosen by a route lookup and cannot wait for the egress hook.
static __always_inline bool lacks_source(const struct flow *flow) {
    return (flow->flags & (FLOW_MASQUERADES | FLOW_HAS_MASQUERADE)) == FLOW_MASQUERADES &&
           !is_local_address(&flow->backend);
}
