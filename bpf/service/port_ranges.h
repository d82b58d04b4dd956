// Finding the port range that has a port. One entry lists the ranges of an address and protocol, and each
// range is a frontend, so a range takes two lookups whatever its width.
#pragma once

#include "../lib/service_maps.h"

#define LAST_PORT 0xffff

// The key is a static constant, because the deepest call chain has no stack to spare.
static __always_inline bool has_port_ranges(void) {
    static const __u32 slot = 0;
    const struct config *settings = bpf_map_lookup_elem(&config, &slot);
    return settings && settings->has_port_ranges;
}

static __always_inline bool is_port_range(const struct frontend *frontend) {
    return frontend->key.last_port;
}

// A port range sends each port to the same port of its backend.
static __always_inline void use_called_port(struct decision *decision) {
    if (is_port_range(&decision->frontend))
        decision->backend.port = decision->query.port;
}

static __always_inline bool may_have_backend_port(const struct decision *decision) {
    return !is_port_range(&decision->frontend) || decision->backend.port == decision->query.port;
}

// Returns the first range that has the port, as its first port above its last, or 0.
__noinline __u32 range_with_port(const struct port_list *list, __u16 port) {
    if (!list)
        return 0;
#pragma nounroll
    for (__u32 place = 0; place < PORT_LIST_RANGES && list->first[place]; place++)
        if (port >= list->first[place] && port <= list->last[place])
            return (__u32)list->first[place] << 16 | list->last[place];
    return 0;
}

// The list is not copied, so the answer may be wrong while the agent replaces it.
static __always_inline bool is_in_port_range(const struct address *address, __u8 protocol, __be16 port) {
    if (!has_port_ranges())
        return false;
    struct frontend_key key = {.address = *address, .protocol = protocol, .last_port = LAST_PORT};
    return range_with_port(lookup_inner(&frontend_table, &key), bpf_ntohs(port));
}

// The ports that a node keeps even while nothing listens on them, as when sshd restarts.
// src/model/port-ranges.ts has the same list, for `veer explain -f`.
static __always_inline bool is_reserved_port(__u8 protocol, __be16 port) {
    const struct config *settings = only_entry(&config);
    __u16 number = bpf_ntohs(port);
    if (protocol == IPPROTO_UDP) {
        // DHCP clients, VXLAN, Geneve, Linux's VXLAN and WireGuard
        return number == 68 || number == 546 || number == 4789 || number == 6081 || number == 8472 ||
               number == 51820 || number == 51821 || (settings && port == settings->tunnel_port);
    }
    // SSH, BGP, etcd, the API server, the kubelet and the proxy's health
    return protocol == IPPROTO_TCP && (number == 22 || number == 179 || number == 2379 || number == 2380 ||
                                       number == 6443 || number == 10250 || number == 10256);
}
