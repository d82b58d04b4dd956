// What this CPU learnt during the current jiffy, a few milliseconds at most. Reading the jiffy is no call at
// all, and calls are most of a hook's time on a CPU that guards its returns against speculation.
#pragma once

#include "../lib/node.h"
#include "packet.h"

static __always_inline void read_clock(struct packet *packet) {
    __u64 jiffy = bpf_jiffies64();
    if (packet->cpu_cache.jiffy == jiffy)
        return;
    packet->cpu_cache.jiffy = jiffy;
    packet->cpu_cache.known = 0;
    set_time(packet);
}

__noinline int cache_device(struct packet *packet, __u32 ifindex) {
    __u64 slot = ifindex % CACHED_DEVICES;
    if (!packet)
        return false;
    packet->cpu_cache.known &= ~(1U << slot);
    if (!read_device(ifindex, &packet->cpu_cache.devices[slot]))
        return false;
    packet->cpu_cache.known |= 1U << slot;
    return true;
}

// After read_clock. The answer lasts until the next call.
static __always_inline const struct device *cached_device(struct packet *packet, __u32 ifindex) {
    __u64 slot = ifindex % CACHED_DEVICES;
    const struct device *device = &packet->cpu_cache.devices[slot];
    bool is_known = (packet->cpu_cache.known >> slot & 1) && device->link.ifindex == ifindex;
    return is_known || cache_device(packet, ifindex) ? device : NULL;
}

static __always_inline const struct device_link *cached_link(struct packet *packet, __u32 ifindex) {
    return (const struct device_link *)cached_device(packet, ifindex);
}

// The address that a packet of this family is masqueraded to on a device, if it has one.
static __always_inline const struct address *source_in(const struct packet *packet,
                                                       const struct device *device) {
    const struct address *source = packet->ip.is_v6 ? &device->source_v6 : &device->source_v4;
    return source->halves[0] | source->halves[1] ? source : NULL;
}

static __always_inline bool borrows_source(const struct packet *packet, const struct device *device) {
    return packet->ip.is_v6 ? device->borrows_v6 : device->borrows_v4;
}

static __always_inline const struct address *source_on(struct packet *packet, __u32 ifindex) {
    const struct device *device = cached_device(packet, ifindex);
    return device ? source_in(packet, device) : NULL;
}

// The first step for any packet. False on a device that veer does not know.
static __always_inline bool begin_on_device(struct packet *packet, __u32 ifindex) {
    read_clock(packet);
    const struct device_link *link = cached_link(packet, ifindex);
    if (link)
        packet->device = *link;
    return link != NULL;
}
