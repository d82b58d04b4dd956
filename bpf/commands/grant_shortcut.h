// The agent runs this program to answer the offer of a busy flow (see shortcut/busy.h). The packet is a
// struct shortcut_offer.
#pragma once

#include "../table/port_filter.h"
#include "named_flow.h"

// Returns whether the flow has its shortcut.
SEC("tc")
int grant_shortcut(struct __sk_buff *skb) {
    struct shortcut_offer offer;
    struct packet *packet = agent_workspace();
    if (!packet || bpf_skb_load_bytes(skb, 0, &offer, sizeof(offer)))
        return -EINVAL;
    if (!change_named_flow(packet, &offer.flow, 0, STATE_OFFERED) || !offer.granted)
        return false;
    // If a masqueraded flow still lacks its masquerade tuple, the CNI masquerades it before veer can, so it
    // gets no shortcut.
    const struct flow *flow = &packet->flow;
    if ((flow->flags & FLOW_VIA_CONNTRACK) ||
        (flow->flags & (FLOW_MASQUERADES | FLOW_HAS_MASQUERADE)) == FLOW_MASQUERADES ||
        flow->inner_port != offer.tracked.source_port ||
        !same_address(&flow->backend, &offer.tracked.destination))
        return false;
    add_to_port_filter(flow, true);
    if (!change_named_flow(packet, &offer.flow, 0, STATE_OFFERED | STATE_SHORTCUT))
        return false;
    count_event(EVENT_SHORTCUT_GRANTED);
    return true;
}
