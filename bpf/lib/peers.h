// Lookups of the other nodes, and of this node's end of the tunnel.
#pragma once

#include "checked_read.h"
#include "common.h"

// This check is all that a packet pays for the tunnel while no Service asks for it.
static __always_inline bool is_tunnel_port(__u8 protocol, __be16 port) {
    const struct config *settings = only_entry(&config);
    return protocol == IPPROTO_UDP && settings && port &&
           (port == settings->tunnel_port || port == settings->previous_tunnel_port);
}

static __always_inline bool is_peer(const struct address *address) {
    struct peer_key key = {.address = *address};
    return lookup_twice(&peers, &key) != NULL;
}

__noinline int read_peer(const struct address *address, struct peer *copy) {
    if (!address || !copy)
        return false;
    struct peer_key key = {.address = *address};
    return READ_CHECKED(&peers, &key, copy);
}

__noinline int read_peer_of_node(__u32 node, bool is_v6, struct peer *copy) {
    struct peer_name name = {
        .prefix_length = (sizeof(name) - sizeof(name.prefix_length)) * 8, .node = node, .is_v6 = is_v6};
    struct peer_address found = {};
    return READ_CHECKED(&peer_addresses, &name, &found) && read_peer(&found.address, copy);
}
