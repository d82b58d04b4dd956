// What this CPU learnt during the current jiffy, a few milliseconds at most. Reading the jiffy is no call at
// all, and calls are most of a hook's time on a CPU that guards its returns against speculation.
#pragma once

#include "../node.h"
#include "packet.h"

static __always_inline void read_clock(struct packet *packet) {
    __u64 jiffy = bpf_jiffies64();
    if (packet->recent.jiffy == jiffy)
        return;
    packet->recent.jiffy = jiffy;
    packet->recent.known_links = 0;
    packet->now = now_seconds();
}

__noinline int learn_link(struct packet *packet, __u32 ifindex) {
    __u64 slot = ifindex % RECENT_LINKS;
    if (!packet)
        return false;
    packet->recent.known_links &= ~(1U << slot);
    if (!read_link(ifindex, &packet->recent.links[slot]))
        return false;
    packet->recent.known_links |= 1U << slot;
    return true;
}

// After read_clock. The answer lasts until the next call.
static __always_inline const struct device_link *recent_link(struct packet *packet, __u32 ifindex) {
    __u64 slot = ifindex % RECENT_LINKS;
    const struct device_link *link = &packet->recent.links[slot];
    bool is_known = (packet->recent.known_links >> slot & 1) && link->ifindex == ifindex;
    return is_known || learn_link(packet, ifindex) ? link : NULL;
}

// The first step for any packet. False on a device that veer does not know.
static __always_inline bool meet_on_device(struct packet *packet, __u32 ifindex) {
    read_clock(packet);
    const struct device_link *link = recent_link(packet, ifindex);
    if (link)
        packet->device = *link;
    return link != NULL;
}
