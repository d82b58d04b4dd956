// The tc egress hook, where packets leave the node. It gives replies their frontend's address back,
// masquerades requests, and translates the node's own requests. It also serves pods whose veth has no hook
// yet. The entry point is `egress`, at the end.
#pragma once

#include "../flow/direct.h"
#include "../flow/forward.h"
#include "../flow/masquerade.h"
#include "../flow/rebind.h"
#include "../flow/state.h"
#include "../lib/node.h"
#include "../packet/cpu_cache.h"
#include "../packet/parse.h"
#include "../packet/rewrite.h"
#include "../report/counters.h"
#include "../send/redirect.h"
#include "../send/refuse.h"
#include "../send/reorder.h"
#include "../send/tag.h"
#include "../shortcut/busy.h"
#include "../shortcut/sample.h"
#include "../shortcut/tracking.h"
#include "../steps/existing_flow.h"
#include "../steps/new_flow.h"
#include "../steps/ping.h"
#include "../steps/probe.h"
#include "../steps/unhooked.h"
#include "../steps/yield.h"
#include "../table/find.h"
#include "../table/handshake.h"
#include "../table/pages.h"
#include "../table/port_filter.h"
#include "../steps/socket_handshake.h"
#include "../tunnel/entry.h"
#include "../tunnel/receive.h"
#include "../tunnel/replies.h"
#include "../via_conntrack/forwarded_flows.h"
#include "../via_conntrack/node_flows.h"
#include "../via_conntrack/pickup.h"

// Whether netfilter has masqueraded a forwarded packet, which then has a tuple that no ingress hook saw.
static __always_inline bool was_masqueraded(const struct __sk_buff *skb, const struct packet *packet) {
    return skb->ingress_ifindex && is_local_address(&packet->ip.key.source);
}

static __always_inline int handle_new_outbound(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    int verdict = UNLIKELY(packet->shape == SHAPE_PORTLESS) ? answer_ping(skb, packet, tag) : NEXT;
    if (may_open_flow(packet) && tag != TAG_UNMATCHED && tag != TAG_TRANSLATED) {
        verdict = skb->ingress_ifindex ? undo_first_pass(skb, packet) : NO_FIRST_PASS;
        if (verdict == CONTINUE)
            return start_second_pass(skb, packet);
        if (verdict == NO_FIRST_PASS)
            verdict = open_service_flow(skb, packet);
        if (verdict == LEAVE)
            return NEXT;
    }
    if (verdict == NEXT && packet->device.kind == DEVICE_UPLINK && tag != TAG_TRANSLATED)
        verdict = reject_unmatched(skb, packet);
    if (verdict == NEXT && may_open_flow(packet))
        verdict = remap_source_port(skb, packet);
    if (!HAS_CONNTRACK && verdict == NEXT && may_open_flow(packet) && was_masqueraded(skb, packet))
        note_direct_packet(packet);
    if (verdict == NEXT && is_syn(packet) && !skb->ingress_ifindex)
        note_socket_syn(skb, packet);
    return verdict;
}

// Finds or opens the packet's flow. Returns CONTINUE if the packet is to be translated, REFUSE, or the hook's
// verdict.
static __always_inline int classify_outbound(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    int verdict = NEXT;
    if (has_ports(packet) && (tag == TAG_SAMPLE || may_have_flow(&packet->ip.key))) {
        verdict = follow_flow(skb, packet, SIDE_EGRESS);
        if (verdict == NEXT && !skb->ingress_ifindex && rebind_flow(skb, packet))
            verdict = follow_flow(skb, packet, SIDE_EGRESS);
    }
    if (verdict == NEXT && tag == TAG_SAMPLE)
        record_masqueraded_sample(skb, packet);
    // The request's flow ended during its check, and the backend's node would not know the request as it is
    // now.
    if (verdict == NEXT && UNLIKELY(tag - TAG_CHECKED <= CARRIED_FLAGS) && HAS_CONNTRACK)
        return drop(packet, DROP_UPDATE_RACE);
    if (verdict == NEXT)
        verdict = handle_new_outbound(skb, packet, tag == TAG_SAMPLE ? TAG_TRANSLATED : tag);
    return verdict == CONTINUE && packet->flow.path == PATH_NODE
               ? excuse_backend(packet, enforce_node_way(skb, packet))
               : verdict;
}

static __always_inline bool leaves_by_another_uplink(const struct packet *packet) {
    const struct flow *flow = &packet->flow;
    return packet->role == ROLE_REVERSE && packet->device.kind == DEVICE_UPLINK && flow->service_id &&
           flow->return_ifindex && flow->return_ifindex != packet->device.routed_ifindex;
}

// Whether a bridge switched the packet from another port. A routed packet would come from the bridge itself.
static __always_inline bool was_switched(const struct __sk_buff *skb, struct packet *packet) {
    __u32 came_by = ONCE(skb->ingress_ifindex);
    if (!is_bridge_port(&packet->device) || !came_by)
        return false;
    const struct device_link *origin = cached_link(packet, came_by);
    return !origin || is_bridge_port(origin);
}

static __always_inline int pass_from_conntrack(struct __sk_buff *skb, struct packet *packet) {
    enum drop_reason reason = DROP_NONE;
    if (is_request(packet))
        reason = finish_translated_request(skb, packet);
    else if (keeps_addresses(packet))
        return NEXT;
    else if (!was_switched(skb, packet))
        reason = handle_untranslated_reply(skb, packet);
    else if (packet->ip.is_fragment) // The ingress hook lets the bridge switch UDP fragments.
        reason = rewrite(skb, packet);
    else // No ingress hook readdressed the reply to the bridge, so send it there now.
        return inject(skb, packet, packet->device.routed_ifindex, TAG_TRANSLATED);
    return reason ? drop(packet, reason) : NEXT;
}

static __always_inline void learn_shortcuts(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    if (packet->flow.flags & FLOW_SAMPLE)
        record_sample_packet(skb, packet, tag);
    if (has_busy_shortcut(packet->handle.status))
        cache_next_hop(skb, packet);
    else if (should_offer_shortcut(packet))
        offer_shortcut(packet);
}

// Rewrites a packet that has a flow, and returns the hook's verdict.
static __always_inline int translate_outbound(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    if (needs_another_reset(packet))
        return refuse(skb, packet, DROP_DRAIN_DEADLINE);
    if (is_kept_reply(packet))
        return drop_for_probe(DROP_PROBE_REPLY);
    if (packet->flow.path == PATH_NODE)
        return forward(skb, packet);
    if (UNLIKELY(packet->flow.path == PATH_TUNNEL))
        return tunnel_checked_request(skb, packet, tag);
    int verdict = leaves_by_another_uplink(packet) ? steer_reply(skb, packet) : CONTINUE;
    // Keep the tag, so that the other uplink's hook records where the packet really leaves.
    if (verdict != CONTINUE && tag == TAG_SAMPLE)
        set_tag(skb, TAG_SAMPLE);
    if (verdict != CONTINUE)
        return verdict;

    if (may_be_picked_up(packet))
        undo_pickup(skb, packet);
    bool via_conntrack = packet->flow.flags & FLOW_VIA_CONNTRACK;
    if (!via_conntrack)
        learn_shortcuts(skb, packet, tag);
    if (is_reply_to_tunnel(packet) && (!via_conntrack || keeps_addresses(packet)) &&
        (verdict = return_reply(skb, packet)) != CONTINUE)
        return verdict;
    if (via_conntrack)
        return pass_from_conntrack(skb, packet);

    enum drop_reason reason = masquerade(skb, packet, packet->device.ifindex);
    if (!reason)
        reason = rewrite(skb, packet);
    return reason ? drop(packet, reason) : NEXT;
}

SEC("tc")
int egress(struct __sk_buff *skb) {
    if (!is_in_service())
        return NEXT;
    if (skb->tc_index == TAG_RECEIVED && skb->ifindex == LOOPBACK_IFINDEX)
        return NEXT; // Keep the tag, which is meant for lo's ingress hook.
    enum tag tag = take_tag(skb);
    if (UNLIKELY(tag == TAG_REPLAY))
        return DROP;
    struct packet *packet = only_entry(&workspace);
    if (tag == TAG_SENT || !packet || !parse_quickly(skb, packet, SIDE_EGRESS))
        return NEXT;
    yield_if_due(skb, packet);
    if (UNLIKELY((packet->tcp_flags & TCP_RST) || packet->shape == SHAPE_ICMP_ERROR) &&
        !skb->ingress_ifindex && HAS_CONNTRACK && answers_replay(packet))
        return DROP;
    const struct flow_key *key = &packet->ip.key;
    int verdict =
        UNLIKELY(is_tunnel_port(key->protocol, key->destination_port)) ? guard_tunnel(skb, packet) : CONTINUE;
    if (verdict == CONTINUE && packet->ip.is_fragment)
        verdict = handle_fragment(skb, packet, tag);
    if (verdict != CONTINUE)
        return verdict;

    verdict = classify_outbound(skb, packet, tag);
    if (packet->shape == SHAPE_FIRST_FRAGMENT)
        verdict = finish_first_fragment(skb, packet, verdict);
    if (verdict == REFUSE)
        return refuse(skb, packet, packet->decision.reason);
    return verdict == CONTINUE ? excuse_backend(packet, translate_outbound(skb, packet, tag)) : verdict;
}
