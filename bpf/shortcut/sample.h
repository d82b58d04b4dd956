// The sample flow, whose trip through netfilter yields a cached verdict.
//
// Its first request, its first reply and the next request must each come in by one end's device and reach the
// other end's device with an unchanged tuple. The ingress hook tags the packet that the verdict is waiting
// for, and the egress hook records that the packet got through.
#pragma once

#include "../conntrack/entries.h"
#include "../lib/node.h"
#include "../packet/cpu_cache.h"
#include "../send/tag.h"
#include "../service/firewall.h"
#include "../table/find.h"
#include "../table/pages.h"
#include "hop.h"
#include "verdict.h"

// The incomplete verdict whose sample flow is packet->flow, or null.
static __always_inline struct verdict *find_own_verdict(struct packet *packet, __u32 *version) {
    const struct flow_record *record = record_of(&packet->handle);
    struct verdict_set *set =
        record ? verdicts_for(packet, record->directions[DIRECTION_REQUESTS].expected & ~EXPECTED_POD) : NULL;
    struct verdict *verdict = set ? find_verdict(set, packet, version) : NULL;
    bool is_own =
        verdict && verdict->sample_port == packet->flow.inner_port && verdict->stage != STAGE_ACCEPTED;
    return is_own ? verdict : NULL;
}

static __always_inline bool is_awaited(const struct packet *packet, const struct verdict *verdict) {
    if (is_request(packet) == (verdict->stage == STAGE_FIRST_REPLY))
        return false;
    __u8 flags = packet->tcp_flags & (TCP_SYN | TCP_ACK | TCP_FIN | TCP_RST);
    if (packet->flow.protocol == IPPROTO_UDP)
        return true;
    if (verdict->stage == STAGE_LATER_REQUEST)
        return flags == TCP_ACK && (packet->handle.status & STATE_ESTABLISHED);
    return flags == (is_request(packet) ? TCP_SYN : TCP_SYN | TCP_ACK);
}

// The client's device if `is_client`, and otherwise the device that the requests leave by.
static __always_inline __u32 device_of_end(const struct verdict *verdict, bool is_client) {
    return is_client ? verdict->key.ifindex : verdict->hops[DIRECTION_REQUESTS].ifindex;
}

static __always_inline void end_sample(struct packet *packet) {
    struct flow_page *page = page_of(&packet->handle);
    if (!page || !lock_flow(page, &packet->handle))
        return;
    page->records[index_in_page(&packet->handle)].flow.flags = packet->flow.flags &= ~FLOW_SAMPLE;
    unlock_flow(page, &packet->handle);
}

// At the ingress hook, for a packet of a sample flow. Returns whether the verdict is waiting for this packet.
// If the verdict is complete or gone, the flow stops being a sample.
__noinline int is_sample_packet(struct packet *packet) {
    if (!packet)
        return false;
    __u32 version = 0;
    const struct verdict *verdict = find_own_verdict(packet, &version);
    if (!verdict) {
        end_sample(packet);
        return false;
    }
    return is_plain(packet) && is_awaited(packet, verdict) &&
           packet->device.ifindex == device_of_end(verdict, is_request(packet));
}

// The rules must have treated the request as a new connection, and must have left nothing in its conntrack
// entry that later flows would lack. They may masquerade it to the address that veer would use, unless labels
// would make a replay routed. The request must have an entry: otherwise the entry that a later flow gets
// might not be the one that the rules look for.
static __always_inline bool was_filtered_as_new(struct __sk_buff *skb, struct packet *packet) {
    const struct conntrack_entry *entry = &packet->entry;
    if (use_conntrack(skb, packet, &packet->ip.key, ENTRY_READ) != CONNTRACK_REQUEST ||
        (entry->status & (CONNTRACK_STATUS_EXPECTED | CONNTRACK_STATUS_SEEN_REPLY)) || entry->mark ||
        entry->has_ipsec)
        return false;
    if (!(entry->status & CONNTRACK_STATUS_SRC_NAT))
        return true;
    const struct address *source = source_on(packet, packet->device.ifindex);
    return (packet->flow.flags & (FLOW_MASQUERADES | FLOW_HAIRPIN)) == FLOW_MASQUERADES && source &&
           same_address(source, &entry->source) && !analysis_says(ANALYSIS_LABELS);
}

// Whether the packet came in by the expected device. For a bridge, ingress_ifindex names only the bridge, so
// only the tag proves the port.
static __always_inline bool came_as_awaited(const struct __sk_buff *skb, struct packet *packet,
                                            const struct verdict *verdict, enum tag tag) {
    const struct device_link *origin = cached_link(packet, device_of_end(verdict, is_request(packet)));
    return origin && origin->routed_ifindex == skb->ingress_ifindex &&
           !(origin->flags & DEVICE_FLAG_SHAPED) &&
           (tag == TAG_SAMPLE || !(is_request(packet) || is_bridge_port(origin)));
}

// A verdict stores only the first request's mark, so the marks of the other packets must not matter.
static __always_inline bool passed_as_awaited(struct __sk_buff *skb, struct packet *packet,
                                              const struct verdict *verdict) {
    if (!is_plain(packet) || !is_awaited(packet, verdict))
        return false;
    if (verdict->stage == STAGE_FIRST_REQUEST)
        return was_filtered_as_new(skb, packet);
    return packet->device.ifindex == device_of_end(verdict, !is_request(packet)) &&
           !mark_matters(skb, packet);
}

// At the egress hook, advances the verdict if this packet of its sample flow is the one that it waits for.
__noinline int record_sample_packet(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    __u32 version = 0;
    struct verdict *verdict = packet ? find_own_verdict(packet, &version) : NULL;
    if (!verdict || !came_as_awaited(skb, packet, verdict, tag) || !passed_as_awaited(skb, packet, verdict) ||
        !observe_hop(skb, packet) || !lock_verdict(verdict, version))
        return 0;
    if (packet->route.ifindex == packet->device.routed_ifindex &&
        packet->route.mtu_result > packet->hop.length)
        packet->hop.length = packet->route.mtu_result;
    if (verdict->stage == STAGE_FIRST_REQUEST) {
        verdict->hops[DIRECTION_REQUESTS] = packet->hop;
        verdict->mark = mark_matters(skb, packet) ? skb->mark : 0;
    } else if (verdict->stage == STAGE_FIRST_REPLY) {
        verdict->hops[DIRECTION_REPLIES] = packet->hop;
    }
    if (++verdict->stage == usable_stage(&packet->flow))
        count_event(EVENT_VERDICT_CACHED);
    unlock_verdict(verdict, version);
    return 0;
}

// At the egress hook, for a packet that has TAG_SAMPLE but matches no flow. The CNI may have masqueraded it,
// as flannel does with a node port's request to another node, so its flow is looked up by the source in its
// conntrack entry.
__noinline int record_masqueraded_sample(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return 0;
    struct flow_key *key = &packet->ip.key;
    reverse_key(&packet->other_side, key, SIDE_INGRESS);
    if (use_conntrack(skb, packet, &packet->other_side, ENTRY_READ) != CONNTRACK_REPLY)
        return 0;
    key->source = packet->entry.client;
    key->source_port = packet->entry.client_port;
    if (find_flow(packet) == FOUND_FLOW && packet->role == ROLE_SNAT)
        record_sample_packet(skb, packet, TAG_SAMPLE);
    reverse_key(key, &packet->other_side, SIDE_EGRESS);
    packet->service_id = 0;
    return 0;
}
