// Showing a tunnelled flow's requests to the entry node's firewall.
//
// Once in each tick, a request is checked: it goes through the stack as it would under kube-proxy, and the
// egress hook turns it back into the client's packet and tunnels it. That caches the hop to the peer, which
// lets the other requests of the tick skip the check. Replies never meet these rules, since they may not pass
// this node.
//
// Conntrack cannot follow a TCP connection of which it sees so little. But a new entry accepts any first
// acknowledgement, so each check replaces the entry, and passes on whether the connection is established.
// Being confirmed already, the entry also keeps the CNI from masquerading the request. Deleting it has the
// usual effect: the next request is filtered as new.
#pragma once

#include "../conntrack/entries.h"
#include "../flow/state.h"
#include "../service/forwarding.h"
#include "../via_conntrack/entry.h"
#include "../via_conntrack/forwarded_flows.h"

// These flags would be invalid in a new entry, so the check carries them in the packet's tag instead.
#define CLOSING_FLAGS (TCP_FIN | TCP_RST)
#define CARRIED_FLAGS (CLOSING_FLAGS | TCP_ACK)
#define CLOSED_ENTRY_SECONDS 10

// Gives the locked flow an entry for the current request. With `translates`, conntrack is to translate the
// request, and otherwise tc has. Returns whether the entry is in force. Another CPU's request that is on its
// way to conntrack may miss its entry meanwhile, and is then dropped by finish_check.
__noinline int renew_entry(struct __sk_buff *skb, struct packet *packet, bool translates) {
    if (!packet)
        return false;
    struct conntrack_entry *entry = &packet->entry;
    describe_entry(packet);
    if (!translates)
        packet->entry_from = packet->entry_to;
    reverse_key(&packet->candidate_reply, &packet->entry_to, SIDE_INGRESS);
    entry->status = entry->mark = 0;
    if (packet->flow.protocol == IPPROTO_UDP && packet->bytes_before &&
        use_conntrack(skb, packet, &packet->candidate_reply, ENTRY_READ) == CONNTRACK_REPLY &&
        translates == (entry->has_hooks && (entry->status & CONNTRACK_STATUS_DST_NAT)))
        return true;
    use_conntrack(skb, packet, &packet->candidate_reply, ENTRY_REMOVE);
    use_conntrack(skb, packet, &packet->entry_from, ENTRY_REMOVE);
    if (!(packet->handle.status & STATE_ANSWERED))
        entry->status = entry->mark = 0;
    return insert_entry(skb, packet);
}

// Makes the flow's entry last as long as the flow. With `is_answered`, the entry counts as established from
// now.
__noinline int keep_entry(struct __sk_buff *skb, struct packet *packet, bool is_answered) {
    const struct flow_config *settings = only_entry(&flow_config);
    if (!packet || !settings)
        return 0;
    __u64 status = packet->handle.status;
    enum flow_phase phase =
        status & STATE_ESTABLISHED ? phase_of_connection(status, false) : phase_of(status);
    __u32 seconds = is_closed(status) ? CLOSED_ENTRY_SECONDS : settings->timeouts[phase & STATUS_PHASE_MASK];
    tuple_of(&packet->candidate, &packet->flow, FLOW_HAS_INNER);
    reverse_key(&packet->candidate_reply, &packet->candidate, SIDE_INGRESS);
    return prolong_entry(skb, &packet->candidate_reply, seconds, is_answered);
}

__noinline int replace_tcp_flags(struct __sk_buff *skb, struct packet *packet, __u32 flags) {
    if (!packet)
        return -EFAULT;
    __u32 l4 = packet->ip.l4;
    __u8 byte = (packet->tcp_flags & ~CARRIED_FLAGS) | (flags & CARRIED_FLAGS);
    long error =
        bpf_l4_csum_replace(skb, l4 + TCP_CHECKSUM_OFFSET, bpf_htons(packet->tcp_flags), bpf_htons(byte),
                            2) ||
        bpf_skb_store_bytes(skb, l4 + offsetof(struct tcp_header, flags), &byte, sizeof(byte), 0) ||
        bpf_skb_load_bytes(skb, l4 + TCP_CHECKSUM_OFFSET, &packet->l4_checksum, sizeof(packet->l4_checksum));
    packet->tcp_flags = byte;
    return (int)error;
}

// Without the lock, one CPU could find no entry while another replaces it, and would take the flow for new.
static __always_inline bool lock_for_check(struct packet *packet) {
#pragma nounroll
    for (int attempt = 0; attempt < FIND_ATTEMPTS; attempt++) {
        struct flow_page *page = page_of(&packet->handle);
        if (page && lock_flow(page, &packet->handle))
            return true;
        if (find_flow(packet) != FOUND_FLOW || packet->flow.path != PATH_TUNNEL)
            break;
    }
    return false;
}

// Prepares a request for its check. If conntrack is to translate it, packet->to is set to its own tuple.
// Returns CONTINUE or a drop.
__noinline int prepare_check(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    bool by_conntrack = packet->fate == FATE_PASSED;
    if (has_l4_header(packet)) {
        struct flow_page *page = lock_for_check(packet) ? page_of(&packet->handle) : NULL;
        if (!page)
            return drop(packet, DROP_UPDATE_RACE);
        by_conntrack = conntrack_translates(&packet->flow.client, packet->flow.protocol) &&
                       renew_entry(skb, packet, true);
        if (!by_conntrack)
            renew_entry(skb, packet, false);
        unlock_flow(page, &packet->handle);
    }
    if (by_conntrack)
        packet->to = packet->ip.key;
    else if (requirements_on_flow(packet, region_device(&packet->device), REQUIRES(CONNTRACK)) ||
             (!HAS_CONNTRACK && analysis_says(ANALYSIS_FILTERS)))
        return drop(packet, DROP_FIREWALL);
    return CONTINUE;
}

// Passes a prepared request to the stack.
__noinline int start_check(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP;
    __u32 flags = packet->tcp_flags & CLOSING_FLAGS ? packet->tcp_flags & CARRIED_FLAGS : 0;
    if ((flags && replace_tcp_flags(skb, packet, TCP_ACK)) || rewrite(skb, packet) ||
        (is_bridge_port(&packet->device) && address_frame_to(skb, &packet->device)))
        return drop(packet, DROP_REWRITE_FAILED);
    set_tag(skb, TAG_CHECKED + flags);
    return NEXT;
}

// At the egress hook, handles the node's own answer to a request that was being checked.
static __always_inline int pass_rejection(struct __sk_buff *skb, struct packet *packet) {
    // A reset in mid-connection may be the kernel's answer to a request that lost its entry in a race.
    if ((packet->tcp_flags & (TCP_RST | TCP_ACK)) == TCP_RST)
        return drop(packet, DROP_FIREWALL);
    if (packet->flow.flags & FLOW_KEEPS_REPLIES)
        return drop(NULL, DROP_PROBE_REPLY);
    set_role(packet, ROLE_REVERSE);
    return rewrite(skb, packet) ? drop(packet, DROP_REWRITE_FAILED) : NEXT;
}

// At the egress hook, for any packet of a flow on PATH_TUNNEL. Returns CONTINUE for a request that has passed
// its check and is as the client sent it again, and otherwise the hook's verdict.
__noinline int finish_check(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    if (!packet)
        return DROP;
    if (!is_request(packet))
        return pass_rejection(skb, packet);
    __u32 flags = tag - TAG_CHECKED;
    if (flags > CARRIED_FLAGS || !has_tuple(&packet->flow, FLOW_HAS_INNER, &packet->ip.key, true))
        return drop(packet, DROP_UPDATE_RACE);
    if (has_l4_header(packet))
        keep_entry(skb, packet, packet->handle.status & STATE_ANSWERED);
    tuple_of(&packet->to, &packet->flow, FLOW_HAS_ORIGINAL);
    bool failed =
        (flags && has_l4_header(packet) && replace_tcp_flags(skb, packet, flags)) || rewrite(skb, packet);
    return failed ? drop(packet, DROP_REWRITE_FAILED) : CONTINUE;
}
