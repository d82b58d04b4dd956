// The tc ingress hook, where packets enter the node: from a pod, from an uplink, or from the node itself
// through lo. The entry point is `ingress`, at the end. It parses the packet, finds or opens its flow, and
// translates it.
#pragma once

#include "../flow/direct.h"
#include "../flow/forward.h"
#include "../flow/rebind.h"
#include "../flow/state.h"
#include "../lib/node.h"
#include "../packet/parse.h"
#include "../packet/rewrite.h"
#include "../report/counters.h"
#include "../send/redirect.h"
#include "../send/refuse.h"
#include "../send/reorder.h"
#include "../send/route.h"
#include "../send/tag.h"
#include "../service/firewall.h"
#include "../shortcut/busy.h"
#include "../shortcut/hop.h"
#include "../shortcut/sample.h"
#include "../shortcut/tracking.h"
#include "../shortcut/untracked.h"
#include "../steps/existing_flow.h"
#include "../steps/new_flow.h"
#include "../steps/ping.h"
#include "../steps/probe.h"
#include "../steps/resume.h"
#include "../steps/tunnel_arrival.h"
#include "../steps/yield.h"
#include "../table/conflict.h"
#include "../table/find.h"
#include "../table/handshake.h"
#include "../table/index.h"
#include "../table/pages.h"
#include "../table/port_filter.h"
#include "../steps/socket_handshake.h"
#include "../tunnel/entry.h"
#include "../tunnel/receive.h"
#include "../tunnel/replies.h"
#include "../via_conntrack/forwarded_flows.h"

// A bridge port also sees frames for the bridge's other ports.
static __always_inline bool is_for_this_node(struct __sk_buff *skb, const struct packet *packet) {
    const struct device_link *device = &packet->device;
    if (device->kind == DEVICE_POD || skb->pkt_type == PACKET_HOST)
        return device->kind != DEVICE_LOOPBACK;
    __u16 mac[3];
    const __u16 *ours = (const __u16 *)device->mac;
    return is_bridge_port(device) && !bpf_skb_load_bytes(skb, 0, mac, sizeof(mac)) && mac[0] == ours[0] &&
           mac[1] == ours[1] && mac[2] == ours[2];
}

// Whether the packet is a reply that will be translated where it leaves.
static __always_inline bool is_reply_through_stack(struct packet *packet) {
    packet->other_side = packet->ip.key;
    packet->other_side.side = SIDE_EGRESS;
    packet->handle.slot = NO_SLOT;
    return may_have_flow(&packet->other_side) &&
           find_conflict(packet, &packet->other_side, hash_tuple(&packet->other_side), ROLE_REVERSE);
}

// Whether a pod has sent a FIN or RST with the forged source of a flow's backend. The egress hook cannot see
// who sent a packet, and would close that flow.
static __always_inline bool is_forged_close(struct __sk_buff *skb, struct packet *packet) {
    return packet->device.kind == DEVICE_POD && (packet->tcp_flags & (TCP_FIN | TCP_RST)) &&
           is_reply_through_stack(packet) && !source_is_behind_device(skb, packet);
}

// Routing a fragment that the bridge would have switched separates it from any fragments that came before the
// first. TCP and SCTP retransmit what is lost, and need conntrack to see their packets. Neither is true of
// UDP, so its fragments stay switched.
static __always_inline bool stays_switched(const struct packet *packet) {
    return packet->ip.is_fragment && packet->ip.key.protocol == IPPROTO_UDP;
}

// A request to a backend on the same bridge is routed. Its reply would be switched, and conntrack would see
// only half of the connection. Addressing the reply to the bridge gets it routed too.
static __always_inline bool route_switched_reply(struct __sk_buff *skb, struct packet *packet) {
    return is_reply_through_stack(packet) &&
           (stays_switched(packet) || !address_frame_to(skb, &packet->device));
}

static __always_inline int handle_new_inbound(struct __sk_buff *skb, struct packet *packet) {
    if (UNLIKELY(packet->shape == SHAPE_PORTLESS) && !packet->tunnel_kind && is_for_this_node(skb, packet))
        return admit_ping(skb, packet);
    int verdict = NEXT;
    if (UNLIKELY(packet->tunnel_kind))
        verdict = prepare_for_tunnel(skb, packet);
    else if (may_open_flow(packet) && is_for_this_node(skb, packet))
        verdict = prepare_for_service(skb, packet);
    else if (!may_resume(packet) || !is_for_this_node(skb, packet) ||
             (verdict = prepare_to_resume(skb, packet)) == NEXT)
        return NEXT;
    if (verdict == CONTINUE)
        verdict = open_or_drop(skb, packet, false);
    // Another CPU opened the flow first, as untracked, so this packet has not been checked against the cached
    // verdict.
    if (verdict == CONTINUE && is_untracked(packet->handle.status) && !packet->first_state)
        verdict = follow_flow(skb, packet, SIDE_INGRESS);
    if (UNLIKELY(packet->tunnel_kind) && verdict == NEXT)
        return drop(packet, DROP_UPDATE_RACE);
    // A packet that is left to another tool's DNAT gets no tag. If that DNAT does not match after all, the
    // egress hook serves the packet as if no hook had seen it.
    if (verdict == LEAVE && !(packet->decision.requirements & REQUIRES(DIVERTED)))
        set_tag(skb, TAG_TRANSLATED);
    if (verdict != NEXT)
        return verdict == LEAVE ? NEXT : verdict;
    set_tag(skb, TAG_UNMATCHED);
    return remap_source_port(skb, packet);
}

// Finds or opens the packet's flow. Returns CONTINUE if the packet is to be translated, REFUSE, or the hook's
// verdict.
static __always_inline int classify_inbound(struct __sk_buff *skb, struct packet *packet) {
    int verdict = NEXT;
    if (has_ports(packet)) {
        if (is_forged_close(skb, packet))
            return drop(packet, DROP_FORGED_SOURCE);
        if (may_have_flow(&packet->ip.key))
            verdict = follow_flow(skb, packet, SIDE_INGRESS);
        if (verdict == NEXT && is_bridge_port(&packet->device) && !packet->tunnel_kind &&
            route_switched_reply(skb, packet))
            return NEXT;
    }
    if (verdict == NEXT)
        verdict = handle_new_inbound(skb, packet);
    if (verdict == NEXT && has_l4_header(packet) && packet->device.kind != DEVICE_LOOPBACK)
        note_direct_packet(packet);
    if (verdict == NEXT)
        count_socket_reply(skb, packet);
    if (verdict == CONTINUE && UNLIKELY(packet->flow.path == PATH_TUNNEL))
        return excuse_backend(packet, plan_at_entry(skb, packet));
    if (verdict == CONTINUE && UNLIKELY(packet->tunnel_kind))
        ask_for_notice(packet);
    return verdict == CONTINUE && !is_untracked(packet->handle.status)
               ? excuse_backend(packet, enforce_way(skb, packet))
               : verdict;
}

// Conntrack will translate the packet, so its tuple is left unchanged.
static __always_inline int pass_to_conntrack(struct __sk_buff *skb, struct packet *packet) {
    const struct device_link *device = &packet->device;
    set_tag(skb, TAG_TRANSLATED);
    if (!is_bridge_port(device))
        return NEXT;
    // Bridge netfilter would translate a hairpin packet on the bridge, which never sends a frame back out of
    // the port that it came by.
    if (packet->flow.flags & FLOW_HAIRPIN)
        return inject(skb, packet, device->routed_ifindex, TAG_TRANSLATED);
    bool is_switched = stays_switched(packet) && !is_request(packet);
    return !is_switched && address_frame_to(skb, device) ? drop(packet, DROP_REWRITE_FAILED) : NEXT;
}

// Rewrites a packet that has a flow, sends it on by the flow's path, and returns the hook's verdict.
static __always_inline int translate_inbound(struct __sk_buff *skb, struct packet *packet) {
    const struct flow *flow = &packet->flow;
    const struct device_link *device = &packet->device;
    if (needs_another_reset(packet))
        return refuse(skb, packet, DROP_DRAIN_DEADLINE);
    if (is_kept_reply(packet))
        return drop_for_probe(DROP_PROBE_REPLY);
    if (flow->flags & FLOW_VIA_CONNTRACK)
        return pass_to_conntrack(skb, packet);
    if (UNLIKELY(flow->path == PATH_TUNNEL))
        return cross_entry(skb, packet);
    if (flow->path == PATH_BYPASS)
        return forward(skb, packet);
    if (packet->handle.status & STATE_SHORTCUT) {
        int verdict =
            is_untracked(packet->handle.status) ? prepare_untracked(skb, packet) : prepare_busy(skb, packet);
        if (verdict == SHORTCUT && is_reply_to_tunnel(packet) &&
            (verdict = return_reply(skb, packet)) == CONTINUE)
            verdict = SHORTCUT;
        if (verdict != CONTINUE)
            return verdict == SHORTCUT ? send_by_shortcut(skb, packet) : verdict;
    }
    if (should_offer_shortcut(packet))
        offer_shortcut(packet);

    __u32 ifindex = flow->path == PATH_NODE ? return_device(skb, packet) : 0;
    if (flow->flags & FLOW_HAS_SOCKET)
        address_reply_to_socket(skb, packet, ifindex);
    enum drop_reason reason = rewrite(skb, packet);
    if (reason)
        return drop(packet, reason);
    if (flow->path == PATH_HAIRPIN)
        return reflect(skb, packet);
    if (flow->path == PATH_NODE && (ifindex != device->routed_ifindex || device->kind == DEVICE_LOOPBACK))
        return receive_on(skb, packet, ifindex);

    if (flow->path == PATH_STACK && flow->service_id && is_bridge_port(device) &&
        !(stays_switched(packet) && keeps_addresses(packet)) && address_frame_to(skb, device))
        return drop(packet, DROP_REWRITE_FAILED);
    set_tag(skb, (flow->flags & FLOW_SAMPLE) && is_sample_packet(packet) ? TAG_SAMPLE : TAG_TRANSLATED);
    return flow->path == PATH_NODE ? pass_answer_to_node(device) : NEXT;
}

// A pod can forge any tag, so TAG_REPLAY is honoured only for a packet that is not for the node itself. The
// egress hook drops such a packet because of the tag.
__noinline int pass_replay(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || (parse(skb, packet, SIDE_INGRESS) && is_local_address(&packet->ip.key.destination)))
        return false;
    set_tag(skb, TAG_REPLAY);
    return true;
}

SEC("tc")
int ingress(struct __sk_buff *skb) {
    if (!is_in_service())
        return NEXT;
    enum tag tag = take_tag(skb);
    struct packet *packet = only_entry(&workspace);
    if (!packet || (UNLIKELY(tag == TAG_REPLAY) && pass_replay(skb, packet)) ||
        !parse_quickly(skb, packet, SIDE_INGRESS))
        return NEXT;
    yield_if_due(skb, packet);
    packet->has_waited = tag == TAG_WAITED;
    if (UNLIKELY(packet->has_waited))
        bpf_set_hash_invalid(skb);
    if (tag == TAG_RECEIVED && packet->device.kind != DEVICE_POD)
        return pass_answer_to_node(&packet->device);
    if (UNLIKELY(tag == TAG_REPLAY_END || tag == TAG_ROUTED_END) && packet->device.kind == DEVICE_LOOPBACK)
        return finish_replay(skb, packet, tag);
    if (UNLIKELY(tag == TAG_COPY) && packet->device.kind != DEVICE_POD)
        return tunnel_copy(skb, packet);
    if (tag >= TAG_RELAY && packet->device.kind == DEVICE_LOOPBACK)
        return finish_relay(skb, packet, tag);
    if (UNLIKELY(tag == TAG_DECLINED)) {
        packet->passage = PASSAGE_DECLINED;
        packet->tunnel.header.backend_port = 0;
    }
    const struct flow_key *key = &packet->ip.key;
    int verdict = UNLIKELY(is_tunnel_port(key->protocol, key->destination_port))
                      ? leave_tunnel(skb, packet, tag)
                      : CONTINUE;
    if (verdict == CONTINUE && packet->ip.is_fragment)
        verdict = handle_fragment(skb, packet, tag);
    if (verdict != CONTINUE)
        return verdict;

    verdict = classify_inbound(skb, packet);
    if (packet->shape == SHAPE_FIRST_FRAGMENT)
        verdict = finish_first_fragment(skb, packet, verdict);
    if (verdict == CONTINUE)
        verdict = excuse_backend(packet, translate_inbound(skb, packet));
    else if (verdict == REFUSE)
        verdict = refuse(skb, packet, packet->decision.reason);
    if (UNLIKELY(verdict == ANSWER || verdict == DECLINE))
        return verdict == ANSWER ? answer_through_tunnel(skb, packet) : decline(skb, packet);
    return verdict;
}
