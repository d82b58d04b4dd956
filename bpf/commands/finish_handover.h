// The agent runs this program once it has given a connection a conntrack entry that translates it (see
// via_conntrack/handover.h). The packet is a struct flow_name.
#pragma once

#include "../via_conntrack/entry.h"
#include "named_flow.h"

// Returns whether the flow now goes through conntrack. If not, its next request asks for the handover again.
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
