// The flow table of layout 1: a hash map with a forward and a reverse entry for each flow, and two more
// entries if the flow is masqueraded after netfilter. The programs see this table only during an upgrade.
#pragma once

#include "pages.h"

enum layout_1_role { LAYOUT_1_FORWARD, LAYOUT_1_REVERSE, LAYOUT_1_SNAT, LAYOUT_1_SNAT_REVERSE };

enum layout_1_flag {
    LAYOUT_1_FROM_POD = 1,
    LAYOUT_1_TO_POD = 2,
    LAYOUT_1_TO_NODE = 4,
    LAYOUT_1_HAS_SNAT_PAIR = 8,
    LAYOUT_1_OFFERED = 32,
    LAYOUT_1_SHORTCUT = 64,
    LAYOUT_1_IDENTITY_NAT = 128, // A SNAT entry that translates nothing and only carries a shortcut.
    LAYOUT_1_COUNTED = 256,
    LAYOUT_1_SIDELINES = 512,
};

enum layout_1_state {
    LAYOUT_1_ANSWERED = 1,
    LAYOUT_1_ESTABLISHED = 2,
    LAYOUT_1_CLIENT_FIN = 4,
    LAYOUT_1_BACKEND_FIN = 8,
    LAYOUT_1_RESET = 16,
    LAYOUT_1_MAYBE_RESET = 32,
    LAYOUT_1_CUT = 128,
};

// In the map, a timer follows these fields. Only the programs of layout 1 touch it.
struct layout_1_entry {
    __u32 key_check;
    __u32 id;
    struct flow_key to; // The reverse of this tuple is the key of the other direction's entry.
    __u8 path;
    __u8 role;
    __u16 flags;
    __u32 from_ifindex;
    __u32 to_ifindex;
    __u8 macs[12];
    __u64 service_id;
    __u32 created;
    __u32 last_seen;
    __u32 first_seq;
    __u32 last_ack;
    __u32 epoch;
    __u32 next_hop[3];
    __u64 bytes;
    __u64 bytes_reported;
    __u16 state;
    __be16 snat_port;
    __u32 id_again;
};

struct layout_1_flows {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(key_size, sizeof(struct flow_key));
    __uint(value_size, sizeof(struct layout_1_entry));
    __uint(max_entries, 1);
};

// The agent passes in layout 1's pinned map. Layout 1 used the second slot during a resize.
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
    __type(key, __u32);
    __uint(max_entries, 2);
    __array(values, struct layout_1_flows);
} flow_tables SEC(".maps");

static __always_inline void *layout_1_table(__u32 slot) {
    return tables.imports_layout_1 ? bpf_map_lookup_elem(&flow_tables, &slot) : NULL;
}

// The key is passed by value: Linux 6.1 accepts a map key on the stack or in a map, but not behind a
// function's pointer argument.
static __always_inline const struct layout_1_entry *layout_1_entry(struct flow_key key) {
    void *current = layout_1_table(0);
    void *previous = layout_1_table(1);
    const struct layout_1_entry *entry = previous ? bpf_map_lookup_elem(previous, &key) : NULL;
    return entry || !current ? entry : bpf_map_lookup_elem(current, &key);
}

// Whether a flow that has not been imported yet would receive the replies to `key`.
__noinline int layout_1_has_tuple(const struct flow_key *key) {
    struct flow_key reply;
    if (!key)
        return false;
    reverse_key(&reply, key, SIDE_INGRESS);
    if (layout_1_entry(reply))
        return true;
    reply.side = SIDE_EGRESS;
    return layout_1_entry(reply) != NULL;
}
