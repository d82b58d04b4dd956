// Attached nowhere. The agent runs it with a struct flow_name for a packet, once it has given that connection
// a conntrack entry that translates it (see flow/handover.h).
#pragma once

#include "../via_conntrack/entry.h"
#include "named_flow.h"

// Returns whether the flow goes through conntrack now. If not, its next request asks again.
SEC("tc")
int finish_handover(struct __sk_buff *skb) {
    struct flow_name name;
    struct packet *packet = agent_workspace();
    if (!packet || bpf_skb_load_bytes(skb, 0, &name, sizeof(name)))
        return -EINVAL;
    if (!change_named_flow(packet, &name, 0, 0) || !change_flags(packet, FLOW_MOVING, FLOW_VIA_CONNTRACK))
        return false;
    count_event(EVENT_HANDED_OVER);
    return true;
}
