// The node's own flows that the kernel translates.
//
// The first packet of such a flow has passed netfilter before any hook sees it, so conntrack already has an
// entry without NAT. The egress hook replaces that entry, and tc translates this one packet. The kernel
// translates all later packets, which the hooks then see with the flow's masquerade tuple.
#pragma once

#include "../conntrack/entries.h"
#include "../flow/masquerade.h"
#include "../flow/state.h"
#include "../packet/parse.h"
#include "../packet/rewrite.h"
#include "../report/counters.h"
#include "../send/tag.h"
#include "../service/firewall.h"
#include "../table/find.h"
#include "../table/pages.h"
#include "entry.h"
#include "forwarded_flows.h"
#include "handover.h"

#define NODE_REQUIRES (REQUIRES(CONNTRACK) | REQUIRES(CLOSED) | REQUIRES(CLOSED_OPEN) | REQUIRES(NO_ENTRY))

static __always_inline void copy_socket_source(struct packet *packet) {
    packet->entry_from.source = packet->entry.client;
    packet->entry_from.source_port = packet->entry.client_port;
}

// Sets packet->entry_from and packet->entry_to. The CNI's masquerade rule may have changed the source before
// the hook saw it, so the socket's own source is taken from conntrack's entry.
__noinline int describe_node_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return 0;
    describe_entry(packet);
    reverse_key(&packet->other_side, &packet->entry_from, SIDE_INGRESS);
    if (use_conntrack(skb, packet, &packet->other_side, ENTRY_READ) == CONNTRACK_REPLY)
        copy_socket_source(packet);
    return 0;
}

// Like enter_conntrack, for a flow from the node. If a UDP flow has its entry already, another packet of the
// flow got here first, and the entry is kept.
__noinline int enter_node_flow(struct __sk_buff *skb, struct packet *packet) {
    struct flow_page *page = packet ? page_of(&packet->handle) : NULL;
    if (!page || !lock_flow(page, &packet->handle))
        return RACED;
    reverse_key(&packet->other_side, &packet->entry_to, SIDE_INGRESS);
    packet->entry.status = 0;
    use_conntrack(skb, packet, &packet->other_side, ENTRY_READ);
    bool is_entered = (packet->flow.protocol == IPPROTO_UDP && packet->entry.has_hooks &&
                       (packet->entry.status & CONNTRACK_STATUS_DST_NAT)) ||
                      make_entry(skb, packet);
    set_way(packet, page, is_entered);
    unlock_flow(page, &packet->handle);
    return is_entered;
}

// Conntrack would mark a SYN-ACK as invalid if the new entry has not seen the SYN. So a clone of the SYN is
// delivered to lo as a broadcast frame, which the kernel tracks but does not forward.
__noinline int show_syn_to_conntrack(struct __sk_buff *skb, struct packet *packet) {
    __u8 next_hop[ETH_ALEN];
    __u64 broadcast = ~0ULL;
    if (!packet)
        return -EINVAL;
    packet->to = packet->entry_from;
    // A packet without a link header cannot be cloned like this. The connection then relies on TCP's
    // retransmission of the SYN.
    if (!packet->device.header_length || bpf_skb_load_bytes(skb, 0, next_hop, ETH_ALEN) ||
        rewrite(skb, packet) || bpf_skb_store_bytes(skb, 0, &broadcast, ETH_ALEN, 0))
        return -EINVAL;
    set_tag(skb, TAG_RECEIVED);
    bpf_clone_redirect(skb, LOOPBACK_IFINDEX, BPF_F_INGRESS);
    set_tag(skb, TAG_NONE);
    if (bpf_skb_store_bytes(skb, 0, next_hop, ETH_ALEN, 0) || !parse(skb, packet, SIDE_EGRESS))
        return -EINVAL;
    set_role(packet, ROLE_FORWARD);
    return 0;
}

// Returns CONTINUE if tc is to send the request, a drop, or RACED.
__noinline int try_enforce_node_way(struct __sk_buff *skb, struct packet *packet, __u32 attempt) {
    if (!packet || (attempt > 0 && find_flow(packet) != FOUND_FLOW))
        return RACED;
    __u64 status = packet->handle.status;
    __u32 requirements = requirements_on_flow(packet, REGION_DEVICE_NODE, NODE_REQUIRES);
    int is_entered = false;
    if (is_closed(status))
        return CONTINUE;
    KEEP_ARGUMENT(skb);
    if (((requirements & REQUIRES(CONNTRACK)) || (packet->flow.flags & FLOW_VIA_CONNTRACK)) &&
        node_can_use_conntrack(&packet->decision)) {
        // The route may have changed since the flow last had an entry.
        enum drop_reason reason = packet->flow.protocol == IPPROTO_UDP && packet->bytes_before
                                      ? masquerade(skb, packet, device_to_backend(skb, packet))
                                      : DROP_NONE;
        if (reason)
            return drop(packet, reason);
        describe_node_entry(skb, packet);
        if (!may_open_flow(packet) && (status & STATE_ANSWERED)) {
            request_entry(packet, &packet->entry_from);
            return drop(packet, DROP_HANDOVER);
        }
        is_entered = may_open_flow(packet) ? enter_node_flow(skb, packet) : false;
    } else if ((packet->flow.flags & FLOW_VIA_CONNTRACK) && !change_flags(packet, FLOW_VIA_CONNTRACK, 0)) {
        return RACED;
    }
    if (is_entered == RACED)
        return RACED;
    // The rules have seen only this packet's frontend, not its backend. Once the entry exists, they see the
    // backend of the next packet.
    bool may_be_stopped = (requirements & REQUIRES(CLOSED)) &&
                          (!(status & STATE_ANSWERED) || (requirements & REQUIRES(CLOSED_OPEN)));
    if (may_be_stopped || (!is_entered && (requirements & REQUIRES(CLOSED_OPEN))))
        return drop(packet, DROP_FIREWALL);
    bool failed = is_entered && is_syn(packet) && show_syn_to_conntrack(skb, packet);
    return failed ? drop(packet, DROP_HANDOVER) : CONTINUE;
}

// Like finish_translated_request, for a flow from the node. Returns the hook's verdict.
__noinline int finish_node_request(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || !has_stale_source(packet))
        return NEXT;
    // Only the old entry knows the socket's source. A packet that was addressed to the backend itself has
    // none with NAT.
    reverse_key(&packet->other_side, &packet->ip.key, SIDE_INGRESS);
    if (use_conntrack(skb, packet, &packet->other_side, ENTRY_READ) != CONNTRACK_REPLY ||
        !(packet->entry.status & CONNTRACK_STATUS_DST_NAT))
        return NEXT;
    describe_entry(packet);
    copy_socket_source(packet);
    enum drop_reason reason = change_source(skb, packet, packet->device.ifindex);
    if (reason == DROP_UPDATE_RACE) // Another CPU is changing the source, and may have made the new entry.
        return NEXT;
    if (!reason)
        tuple_of(&packet->entry_to, &packet->flow, FLOW_HAS_MASQUERADE);
    // The old entry must not outlive the flow's old tuple, or no later request would find the flow. Without
    // an entry, the next request makes one.
    if (reason || enter_node_flow(skb, packet) == RACED)
        use_conntrack(skb, packet, &packet->entry_from, ENTRY_REMOVE);
    if (!reason)
        reason = apply_new_source(skb, packet);
    return reason ? drop(packet, reason) : NEXT;
}

// At the egress hook, makes a flow on PATH_NODE take the way that the firewall now requires. Returns CONTINUE
// if tc is to send the request, or else the hook's verdict.
static __always_inline int enforce_node_way(struct __sk_buff *skb, struct packet *packet) {
    const struct flow *flow = &packet->flow;
    // If a filtering rule has appeared since the flow began, a pod without a hook would evade it.
    if (flow->flags & FLOW_UNHOOKED)
        return analysis_says(ANALYSIS_FILTERS) ? drop(packet, DROP_FIREWALL) : CONTINUE;
    if (flow->flags & FLOW_VIA_CONNTRACK) {
        if (!has_tuple(flow, FLOW_HAS_ORIGINAL, &packet->ip.key, true))
            return needs_another_reset(packet) ? CONTINUE : finish_node_request(skb, packet);
    } else if (!flow->service_id || !may_have_new_requirement(flow, NODE_REQUIRES)) {
        return CONTINUE;
    }
    int verdict = has_l4_header(packet) ? RACED : CONTINUE;
#pragma nounroll
    for (__u32 attempt = 0; attempt < 2 * FIND_ATTEMPTS && verdict == RACED; attempt++)
        verdict = try_enforce_node_way(skb, packet, attempt);
    return verdict == RACED ? drop(packet, DROP_UPDATE_RACE) : verdict;
}
