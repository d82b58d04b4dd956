// Handover: moving an open TCP connection into conntrack.
//
// A program can make a usable entry only for the first packet of a TCP connection, because it cannot set the
// state and the windows of an open one. So it asks the agent to make the entry, and drops the connection's
// requests meanwhile.
#pragma once

#include "../conntrack/entries.h"
#include "../lib/node.h"
#include "../report/counters.h"
#include "../table/find.h"
#include "entry.h"

// Asks the agent for the entry that packet->entry_from and packet->entry_to describe. `tracked` is the tuple
// by which conntrack has known the connection so far.
__noinline int request_entry(struct packet *packet, const struct flow_key *tracked) {
    struct handover *handover =
        packet && tracked ? bpf_ringbuf_reserve(&handovers, sizeof(*handover), 0) : NULL;
    if (!handover)
        return 0;
    *handover = (struct handover){.flow.created = packet->flow.created};
    tuple_of(&handover->flow.original, &packet->flow, FLOW_HAS_ORIGINAL);
    handover->tracked = *tracked;
    handover->original = packet->entry_from;
    handover->translated = packet->entry_to;
    bpf_ringbuf_submit(handover, 0);
    return 0;
}

// Asks for the handover of a flow with FLOW_MOVING, and drops the packet.
__noinline int request_handover(struct packet *packet) {
    if (!packet)
        return DROP;
    describe_entry(packet);
    tuple_of(&packet->candidate, &packet->flow, FLOW_HAS_INNER);
    request_entry(packet, &packet->candidate);
    return drop(packet, DROP_HANDOVER);
}

// Sets FLOW_MOVING on the flow of an open connection's request. Returns CONTINUE once it is set, a drop, or
// RACED.
__noinline int start_handover(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || (packet->flow.flags & FLOW_MOVING))
        return CONTINUE;
    tuple_of(&packet->candidate, &packet->flow, FLOW_HAS_INNER);
    packet->entry.status = 0;
    use_conntrack(skb, packet, &packet->candidate, ENTRY_READ);
    bool has_lost_entry = !(packet->entry.status & CONNTRACK_STATUS_SEEN_REPLY);
    // With a backend on the node, no hook would see a request pass the firewall. The backend's replies could
    // then revive a banned connection (see pickup.h).
    if (has_lost_entry && is_local_address(&packet->flow.backend))
        return drop(packet, DROP_FIREWALL);
    return change_flags(packet, 0, FLOW_MOVING | (has_lost_entry ? FLOW_AWAITS_FIREWALL : 0)) ? CONTINUE
                                                                                              : RACED;
}
