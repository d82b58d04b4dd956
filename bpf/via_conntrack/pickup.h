// Keeping a reply from reviving a connection that conntrack has lost.
//
// Operators end a connection by banning its client and deleting its entry. Under kube-proxy the entry is also
// the translation, so that is the end. A reply that tc translates would have conntrack pick the connection up
// as the backend's, and the client's packets would then pass as established.
#pragma once

#include "../conntrack/entries.h"
#include "../lib/node.h"
#include "../service/firewall.h"
#include "../table/pages.h"
#include "entry.h"

// Short connections are spared the lookup.
static __always_inline bool may_be_picked_up(const struct packet *packet) {
    return HAS_CONNTRACK && packet->role == ROLE_REVERSE && packet->now != packet->flow.created &&
           packet->flow.service_id && has_ports(packet) &&
           (analysis_says(ANALYSIS_FILTERS) || !analysis_is_current());
}

// At the egress hook. The firewall has accepted this reply as new, and will judge the next request as new
// too.
__noinline int undo_pickup(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return 0;
    // The same goes for an entry that veer has made again, if the reply comes from the node and met no hook.
    if ((packet->flow.flags & FLOW_UNJUDGED) && is_local_address(&packet->flow.backend)) {
        describe_entry(packet);
        use_conntrack(skb, packet, &packet->entry_from, ENTRY_REMOVE);
    }
    if (ask_conntrack(skb, packet, &packet->ip.key) != CONNTRACK_REQUEST)
        return 0;
    use_conntrack(skb, packet, &packet->ip.key, ENTRY_REMOVE);
    // That ends its shortcut, which a request that slipped through meanwhile would have renewed.
    if (has_busy_shortcut(packet->handle.status))
        change_flags(packet, 0, 0);
    return 0;
}
