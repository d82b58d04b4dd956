// Speeding up a busy TCP or UDP flow without taking it from netfilter.
//
// A packet that reaches its egress hook has been admitted: routed, filtered and not masqueraded. For the rest
// of that second, packets like it go from the ingress hook straight to where it went. Then one takes the long
// way again, so a policy that changes its mind is obeyed within a second. SYN, FIN and RST always take the
// long way.
//
// Conntrack would call what follows a gap invalid. So a flow is first offered to the agent, which tells
// conntrack to accept gaps in that one TCP connection, as nftables does for its flowtables, and then grants
// the shortcut.
#pragma once

#include "forward.h"

#define BUSY_BYTES (64ULL * 1024)
#define OFFER_EVERY_BYTES (1024ULL * 1024)

static __always_inline __u8 dscp_of(const struct packet *packet) {
    return packet->ip.traffic_class >> 2;
}

// True once a second and once a megabyte, until the agent has answered.
static __always_inline bool deserves_shortcut(const struct packet *packet) {
    const struct flow_entry *flow = &packet->flow;
    if (flow->bytes < BUSY_BYTES || (flow->flags & ENTRY_OFFERED))
        return false;
    bool is_due = flow->last_seen != packet->now ||
                  flow->bytes % OFFER_EVERY_BYTES + packet->ip.length >= OFFER_EVERY_BYTES;
    return is_due && flow->path == PATH_STACK && flow->service_id && flow->to.protocol != IPPROTO_SCTP &&
           configured(CONFIG_SHORTCUTS);
}

__noinline int offer_shortcut(const struct packet *packet) {
    struct shortcut_offer *offer = packet ? bpf_ringbuf_reserve(&shortcut_offers, sizeof(*offer), 0) : NULL;
    if (!offer)
        return 0;
    if (packet->flow.role == ROLE_HEAD) {
        offer->head = packet->ip.key;
        offer->tracked = packet->flow.to;
    } else {
        partner_key(&offer->head, &packet->flow);
        reverse_key(&offer->tracked, &packet->ip.key, SIDE_EGRESS);
    }
    offer->id = packet->flow.id;
    offer->granted = false;
    bpf_ringbuf_submit(offer, 0);
    return 0;
}

// Replies may take the shortcut only from the device that the requests leave by.
static __always_inline void expect_replies_here(struct packet *packet) {
    partner_key(&packet->spare_key, &packet->flow);
    struct flow_entry *partner = flow_get_own(&packet->spare_key, packet->flow.id);
    if (partner)
        partner->from_ifindex = packet->device.ifindex;
}

// At the egress hook. A packet that netfilter marked may need that mark further on, so it admits nothing.
__noinline int note_admission(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || packet->shape != SHAPE_WHOLE || skb->mark || !packet->device.header_length ||
        !configured(CONFIG_SHORTCUTS))
        return 0;
    const struct device_link *device = &packet->device;
    __u32 length = wire_length(skb, packet);
    const struct admission *before = &packet->flow.admission;
    bool is_flooded = before->second == packet->now && before->ifindex != device->ifindex;
    if (before->second == packet->now && length <= before->length && !is_flooded)
        return 0;
    struct macs macs;
    struct flow_entry *live = flow_get_own(&packet->ip.key, packet->flow.id);
    if (!live || bpf_skb_load_bytes(skb, 0, &macs, sizeof(macs)))
        return 0;
    if (is_flooded) { // A bridge sent it to every port, so none of them is known to be the right one.
        live->admission.length = 0;
        return 0;
    }
    __builtin_memcpy(live->macs, &macs, sizeof(macs));
    live->admission.ifindex = device->ifindex;
    live->admission.length = length;
    live->admission.dscp = dscp_of(packet);
    live->admission.into_pod =
        device->kind == DEVICE_POD && device->peer_netns >= 0 && !(device->flags & DEVICE_FLAG_SHAPED);
    COMPILER_BARRIER();
    live->admission.second = packet->now;
    if (packet->flow.flags & ENTRY_UNCHANGING)
        expect_replies_here(packet);
    return 0;
}

// Makes packet->flow do both hooks' rewriting, and the kernel's step of the TTL.
static __always_inline void join_entries(struct packet *packet) {
    struct flow_entry *flow = &packet->flow;
    *flow = packet->reply;
    if (flow->role == ROLE_SNAT)
        flow->to.source_port = snat_port(flow->status);
    flow->path = PATH_BYPASS;
    flow->to_ifindex = flow->admission.ifindex;
}

// Conntrack's idea of the sequence numbers is stale, and it may find a reset invalid. A copy goes ahead, so
// that the peer hears of it in any case; the packet itself is left translated for the stack.
__noinline int send_reset_ahead(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    struct flow_key for_stack = packet->flow.to;
    struct macs macs;
    join_entries(packet);
    bool failed = bpf_skb_load_bytes(skb, 0, &macs, sizeof(macs)) || rewrite(skb, packet) ||
                  bpf_skb_store_bytes(skb, 0, packet->flow.macs, sizeof(macs), 0);
    // Now, because a tunnel sends the copy through another hook, which uses the same workspace.
    __builtin_memcpy(macs.destination, packet->device.mac, ETH_ALEN);
    set_tag(skb, TAG_SENT);
    if (!failed)
        bpf_clone_redirect(skb, packet->flow.to_ifindex, 0);

    packet->flow.to = for_stack;
    packet->flow.path = PATH_STACK;
    set_tag(skb, TAG_TRANSLATED);
    failed = failed || bpf_skb_store_bytes(skb, 0, &macs, sizeof(macs), 0) ||
             !parse(skb, packet, SIDE_INGRESS) || rewrite(skb, packet);
    return failed ? drop(packet, DROP_REWRITE_FAILED) : NEXT;
}

// Sends the other end's next packet the long way, so that conntrack sees a FIN acknowledged.
static __always_inline void withdraw_opposite_admission(struct packet *packet) {
    partner_key(&packet->spare_key, &packet->flow);
    struct flow_entry *opposite = flow_get_own(&packet->spare_key, packet->flow.id);
    if (opposite)
        opposite->admission.second = 0;
}

// At the ingress hook. CONTINUE for a packet that has to take the long way.
__noinline int take_shortcut(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return CONTINUE;
    if (packet->tcp_flags & TCP_FIN)
        withdraw_opposite_admission(packet);
    if (packet->shape != SHAPE_WHOLE || (packet->tcp_flags & (TCP_SYN | TCP_FIN)) || packet->ip.ttl <= 2 ||
        packet->flow.from_ifindex != packet->device.ifindex || !packet->device.header_length ||
        (packet->device.flags & DEVICE_FLAG_SHAPED))
        return CONTINUE;
    const struct flow_entry *outbound = &packet->reply;
    struct flow_entry *live = flow_read(&packet->flow.to, &packet->reply);
    if (!live || outbound->id != packet->flow.id || !outbound->admission.ifindex)
        return CONTINUE;
    if (packet->tcp_flags & TCP_RST)
        return send_reset_ahead(skb, packet);
    if (!is_admitted(packet, outbound, wire_length(skb, packet)) ||
        outbound->admission.dscp != dscp_of(packet))
        return CONTINUE;

    join_entries(packet);
    track(packet, live);
    count_event(EVENT_SHORTCUT_TAKEN);
    if (rewrite(skb, packet))
        return drop(packet, DROP_REWRITE_FAILED);
    return packet->flow.admission.into_pod ? send_into_pod(skb, packet) : send_as_admitted(skb, packet);
}
