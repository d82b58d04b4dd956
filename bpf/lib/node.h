// Lookups of this node's devices and addresses.
#pragma once

#include "checked_read.h"
#include "common.h"

static __always_inline bool read_link(__u32 ifindex, struct device_link *link) {
    const struct device *device = NULL;
    return READ_UNTIL_CONFIRMED(&devices, &ifindex, device, *link = device->link,
                                link->ifindex == ifindex && same_words(link, &device->link, sizeof(*link)));
}

static __always_inline bool device_exists(__u32 ifindex) {
    return lookup_twice(&devices, &ifindex) != NULL;
}

static __always_inline bool is_bridge_port(const struct device_link *link) {
    return link->routed_ifindex != link->ifindex;
}

static __always_inline bool is_bridged_pod(const struct device_link *link) {
    return link->kind == DEVICE_POD && is_bridge_port(link);
}

static __always_inline bool read_device(__u32 ifindex, struct device *copy) {
    const struct device *device = NULL;
    return READ_UNTIL_CONFIRMED(&devices, &ifindex, device, *copy = *device,
                                copy->link.ifindex == ifindex &&
                                    same_words((const __u64 *)copy, (const __u64 *)device, sizeof(*copy)));
}

// Returns a pointer to whether the address serves node ports, or null if no local route covers the address.
static __always_inline const __u32 *find_local_route(const struct address *address) {
    struct local_route_key key = {
        .prefix_length = (sizeof(key) - sizeof(key.prefix_length)) * 8,
        .is_v6 = !is_v4(address),
        .address = *address,
    };
    return bpf_map_lookup_elem(&local_routes, &key);
}

static __always_inline bool read_device_address(const struct address *address, struct local_address *local) {
    struct local_address_key key = {.address = *address};
    return READ_CHECKED(&local_addresses, &key, local);
}

static __always_inline bool is_device_address(const struct address *address) {
    struct local_address_key key = {.address = *address};
    return bpf_map_lookup_elem(&local_addresses, &key);
}

static __always_inline bool is_local_address(const struct address *address) {
    return is_v4_loopback(address) || is_device_address(address) || find_local_route(address);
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
