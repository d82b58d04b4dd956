// This node's devices and addresses.
#pragma once

#include "checked_read.h"

static __always_inline bool read_link(__u32 ifindex, struct device_link *link) {
    const struct device *device = NULL;
    return READ_UNTIL_CONFIRMED(&devices, &ifindex, device, *link = device->link,
                                link->ifindex == ifindex && same_words(link, &device->link, sizeof(*link)));
}

static __always_inline bool device_exists(__u32 ifindex) {
    return look_twice(&devices, &ifindex) != NULL;
}

static __always_inline bool is_bridge_port(const struct device_link *link) {
    return link->routed_ifindex != link->ifindex;
}

static __always_inline bool is_bridged_pod(const struct device_link *link) {
    return link->kind == DEVICE_POD && is_bridge_port(link);
}

static __always_inline const struct address *source_like(const struct device *device,
                                                         const struct address *family) {
    return is_v4(family) ? &device->source_v4 : &device->source_v6;
}

// Replaces `address` with the one of its family that SNAT uses on a device.
__noinline int take_source_address(__u32 ifindex, struct address *address) {
    if (!address)
        return false;
    const struct device *device = NULL;
    struct address source = {};
    __u32 owner = 0;
    bool found = READ_UNTIL_CONFIRMED(
        &devices, &ifindex, device, (owner = device->link.ifindex, source = *source_like(device, address)),
        owner == ifindex && same_address(&source, source_like(device, address)));
    if (!found || (!source.halves[0] && !source.halves[1]))
        return false;
    *address = source;
    return true;
}

static __always_inline bool read_local_address(const struct address *address, struct local_address *local) {
    struct local_address_key key = {.address = *address};
    return READ_CHECKED(&local_addresses, &key, local);
}

static __always_inline bool is_local_address(const struct address *address) {
    struct local_address_key key = {.address = *address};
    return is_v4_loopback(address) || bpf_map_lookup_elem(&local_addresses, &key);
}

static __always_inline const struct pod_range *pod_range_of(const struct address *address) {
    const struct config *settings = only_entry(&config);
    if (!settings)
        return NULL;
    return is_v4(address) ? &settings->pods_v4 : &settings->pods_v6;
}

static __always_inline bool in_pod_range(const struct pod_range *range, const struct address *address) {
    return range->detection == DETECT_BY_CIDR &&
           (address->halves[0] & range->mask.halves[0]) == range->network.halves[0] &&
           (address->halves[1] & range->mask.halves[1]) == range->network.halves[1];
}
