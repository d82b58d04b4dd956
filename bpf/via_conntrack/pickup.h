// Keeping a reply from reviving a connection that conntrack has lost.
//
// Operators end a connection by banning its client and deleting its conntrack entry. Under kube-proxy the
// entry is also the translation, so the connection ends there. When tc translates, the backend's next packet
// would make conntrack pick the connection up in mid-stream as one that the backend opened. The client's
// packets would then pass as established.
#pragma once

#include "../conntrack/entries.h"
#include "../lib/node.h"
#include "../service/firewall.h"
#include "../table/pages.h"
#include "entry.h"

// A flow in its first second is not checked, which spares short connections the lookup.
static __always_inline bool may_be_picked_up(const struct packet *packet) {
    return HAS_CONNTRACK && packet->role == ROLE_REVERSE && packet->now != packet->flow.created &&
           packet->flow.service_id && has_ports(packet) &&
           (analysis_says(ANALYSIS_FILTERS) || !analysis_is_current());
}

// At the egress hook, removes an entry that conntrack has made from this reply. The firewall has accepted the
// reply as a new connection, and will then filter the next request as new too.
__noinline int undo_pickup(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return 0;
    // Also remove an entry that veer has recreated, if the reply comes from the node itself and so passed no
    // ingress hook.
    if ((packet->flow.flags & FLOW_AWAITS_FIREWALL) && is_local_address(&packet->flow.backend)) {
        describe_entry(packet);
        use_conntrack(skb, packet, &packet->entry_from, ENTRY_REMOVE);
    }
    if (ask_conntrack(skb, packet, &packet->ip.key) != CONNTRACK_REQUEST)
        return 0;
    use_conntrack(skb, packet, &packet->ip.key, ENTRY_REMOVE);
    // Changing the flags ends the flow's shortcut, which a request that slipped through meanwhile would have
    // renewed.
    if (has_busy_shortcut(packet->handle.status))
        change_flags(packet, 0, 0);
    return 0;
}
