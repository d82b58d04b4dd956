// Serving a pod whose veth has no hook yet, for example while the agent is down. The egress hook of the
// device where its packet leaves does the work.
//
// By then the packet has been routed and filtered with the frontend as its destination, and perhaps
// masqueraded. The hook undoes this first pass, opens a flow through conntrack, and makes the packet arrive
// by the pod's veth again. The firewall then filters it as it would under kube-proxy, and the rest of the
// flow needs no hook.
#pragma once

#include "../conntrack/entries.h"
#include "../lib/node.h"
#include "../packet/cpu_cache.h"
#include "../packet/rewrite.h"
#include "../report/counters.h"
#include "../send/redirect.h"
#include "../send/route.h"
#include "../send/tag.h"
#include "../service/firewall.h"
#include "../service/frontend.h"
#include "../via_conntrack/forwarded_flows.h"
#include "existing_flow.h"
#include "new_flow.h"

#define NO_FIRST_PASS (-7)

// Sets up the workspace as the missing ingress hook would have seen the packet.
static __always_inline void act_as_ingress_hook(struct packet *packet, const struct device_link *origin) {
    __u8 header_length = packet->device.header_length;
    packet->ip.key = packet->to;
    packet->ip.key.side = SIDE_INGRESS;
    packet->device = *origin;
    packet->device.header_length = header_length;
}

// For a forwarded packet that no ingress hook has seen. Returns CONTINUE once the packet is as its sender
// made it, NO_FIRST_PASS if conntrack cannot serve it, or a verdict.
__noinline int undo_first_pass(struct __sk_buff *skb, struct packet *packet) {
    struct device_link origin = {};
    if (!packet)
        return NEXT;
    if (!read_link(skb->ingress_ifindex, &origin))
        origin = (struct device_link){.ifindex = skb->ingress_ifindex,
                                      .routed_ifindex = skb->ingress_ifindex,
                                      .kind = DEVICE_POD,
                                      .flags = DEVICE_FLAG_POD_SOURCE};
    else if (origin.kind == DEVICE_UPLINK && is_bridge_port(&origin))
        return NEXT; // The bridge is switching a frame that is not for this node.
    origin.kind = origin.kind == DEVICE_UPLINK ? DEVICE_UPLINK : DEVICE_POD;
    origin.flags |= DEVICE_FLAG_UNHOOKED;
    origin.peer_netns = -1;

    struct decision *decision = &packet->decision;
    build_query(packet, origin.kind == DEVICE_POD ? ARRIVAL_POD : ARRIVAL_UPLINK);
    if (configured(CONFIG_DRAINING) || !find_frontend(decision))
        return NEXT;
    reverse_key(&packet->other_side, &packet->ip.key, SIDE_INGRESS);
    packet->entry.status = 0;
    enum conntrack_answer answer = use_conntrack(skb, packet, &packet->other_side, ENTRY_READ);
    // Another DNAT chose this destination, which only happens to be a frontend.
    if (packet->entry.status & CONNTRACK_STATUS_DST_NAT)
        return NEXT;
    if (answer != CONNTRACK_REPLY || !packet->entry.has_hooks ||
        !conntrack_translates(&packet->ip.key.source, packet->ip.key.protocol)) {
        // The caller takes the packet for a pod's, which an uplink's must not gain by.
        return is_outside_client_barred(decision) ? drop(packet, DROP_SOURCE_RANGE) : NO_FIRST_PASS;
    }

    packet->to = packet->ip.key;
    packet->to.source = decision->query.client = packet->entry.client;
    packet->to.source_port = packet->entry.client_port;
    decision->query.device_flags = origin.flags;
    enum outcome outcome = apply_policy(decision);
    packet->service_id = decision->frontend.service_id;
    if (outcome != OUTCOME_TRANSLATE)
        return outcome == OUTCOME_PASS ? NEXT : reject(packet);

    use_conntrack(skb, packet, &packet->other_side, ENTRY_REMOVE);
    packet->flow.path = PATH_STACK;
    if (rewrite(skb, packet))
        return drop(packet, DROP_REWRITE_FAILED);
    act_as_ingress_hook(packet, &origin);
    return CONTINUE;
}

// Makes the packet arrive again by the device that its client is routed to. A packet that did not come by
// that device is dropped as forged.
__noinline int arrive_again(struct __sk_buff *skb, struct packet *packet) {
    // A fragment is dropped, because the rest of its datagram has gone on unchanged. The next datagram finds
    // the conntrack entry.
    if (!packet || !(packet->flow.flags & FLOW_VIA_CONNTRACK) || packet->ip.is_fragment)
        return drop(packet, DROP_NO_HOOK);
    __u32 leaves_by = skb->ifindex;
    reverse_key(&packet->reverse_path, &packet->ip.key, SIDE_EGRESS);
    int answer = find_route(skb, packet, &packet->reverse_path, ANY_LENGTH);
    __u32 ifindex = packet->route.ifindex;
    const struct device_link *out = cached_link(packet, leaves_by);
    bool was_switched = out && is_bridge_port(out) && out->routed_ifindex == ifindex;
    if (!has_route(answer) || (ifindex != packet->device.routed_ifindex && !was_switched))
        return drop(packet, DROP_FORGED_SOURCE);
    skb->mark = 0;
    count_event(EVENT_SERVED_WITHOUT_HOOK);
    if (cached_link(packet, ifindex))
        return inject(skb, packet, ifindex, TAG_TRANSLATED);
    if (ensure_ethernet(skb, packet))
        return drop(packet, DROP_REWRITE_FAILED);
    // The route lookup gives the device's MAC address only if the neighbour is known. So send this packet to
    // the pod, which discards it. That makes the kernel resolve the neighbour in time for the next packet.
    if (answer == BPF_FIB_LKUP_RET_NO_NEIGH) {
        report_drop(packet, DROP_NO_HOOK);
        use_conntrack(skb, packet, &packet->ip.key, ENTRY_REMOVE);
        set_tag(skb, TAG_SENT);
        return send_to_next_hop(packet);
    }
    set_tag(skb, TAG_TRANSLATED);
    return bpf_skb_store_bytes(skb, 0, packet->route.smac, ETH_ALEN, 0)
               ? drop(packet, DROP_REWRITE_FAILED)
               : (int)bpf_redirect(ifindex, BPF_F_INGRESS);
}

// Call undo_first_pass first. Returns the hook's verdict.
static __always_inline int start_second_pass(struct __sk_buff *skb, struct packet *packet) {
    int verdict = follow_flow(skb, packet, SIDE_EGRESS);
    if (verdict == NEXT)
        verdict = open_service_flow(skb, packet);
    if (verdict == CONTINUE)
        verdict = enforce_way(skb, packet);
    if (verdict == CONTINUE)
        return arrive_again(skb, packet);
    return verdict == DROP ? DROP : drop(packet, DROP_UPDATE_RACE);
}
