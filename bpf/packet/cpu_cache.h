// A per-CPU cache of the time and of device entries, valid for the current jiffy, which is a few milliseconds
// at most. Reading the jiffy counter needs no helper call, and calls take most of a hook's time on a CPU with
// speculation mitigations for returns.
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

// Call read_clock first. The result is valid only until the next call, which may reuse its cache entry.
static __always_inline const struct device *cached_device(struct packet *packet, __u32 ifindex) {
    __u64 slot = ifindex % CACHED_DEVICES;
    const struct device *device = &packet->cpu_cache.devices[slot];
    bool is_known = (packet->cpu_cache.known >> slot & 1) && device->link.ifindex == ifindex;
    return is_known || cache_device(packet, ifindex) ? device : NULL;
}

static __always_inline const struct device_link *cached_link(struct packet *packet, __u32 ifindex) {
    return (const struct device_link *)cached_device(packet, ifindex);
}

// The device's masquerade address for the packet's family, or null if it has none.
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

// The first step for any packet: sets the time and packet->device. Returns false on a device that veer does
// not know.
static __always_inline bool begin_on_device(struct packet *packet, __u32 ifindex) {
    read_clock(packet);
    const struct device_link *link = cached_link(packet, ifindex);
    if (link)
        packet->device = *link;
    return link != NULL;
}
