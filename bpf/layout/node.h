// What the agent tells the programs about this node.
#pragma once

#include "address.h"

enum config_flag {
    CONFIG_MASQUERADE_ALL = 1,
    // Refuse undefined ports of a cluster IP and drop unallocated ServiceCIDR addresses.
    CONFIG_CATCH_ALL = 2,
    // Serve the flows that exist and leave new ones to another proxy.
    CONFIG_DRAINING = 4,
    CONFIG_FAST_FORWARD = 8,
    CONFIG_LOCALHOST_NODE_PORTS = 16,
    CONFIG_SHORTCUTS = 32,
};

enum pod_detection {
    DETECT_NOTHING,
    DETECT_BY_CIDR,
    DETECT_BY_DEVICE,
};

struct pod_range {
    struct address network;
    struct address mask; // All 128 bits, so an IPv4 mask starts with 96 ones.
    __u32 detection;     // enum pod_detection
    __u32 spare;
};

enum hooks {
    HOOKS_NONE,
    HOOKS_TCX,
    HOOKS_CLSACT,
};

struct config {
    __u32 layout_version;
    __u32 flags; // enum config_flag
    // Raised after members or frontends went away, which makes each UDP flow check its backend again.
    __u32 epoch;
    __u32 max_flows;
    __u32 max_half_open;
    __u32 tcp_idle_seconds;
    __u32 udp_idle_seconds;
    __u32 layout_1_hooks; // Which of those act: 0 for tcx, 1 for clsact, anything else for none.
    __u64 netns_cookie;
    struct pod_range pods_v4;
    struct pod_range pods_v6;
    __u64 spare[13];
    __u32 spare_word;
    __u32 layout_1_ended; // The second in which its hooks stopped acting.
    // The limits that the Service tables may grow to, for the commands that read a node.
    __u32 max_frontends;
    __u32 max_backends;
    __u32 max_affinity;
    __u32 hooks_in_service; // enum hooks
};

enum device_kind {
    DEVICE_UPLINK, // A NIC or tunnel.
    DEVICE_POD,    // The host's end of a pod's veth.
    DEVICE_LOOPBACK,
    DEVICE_BRIDGE, // Routed through, but hooked on its ports.
};

enum device_flag {
    // What arrives here is from a pod, under DETECT_BY_DEVICE.
    DEVICE_FLAG_POD_SOURCE = 1,
    // A veth, so XDP may see checksums that the sender left to offload.
    DEVICE_FLAG_VETH = 2,
    DEVICE_FLAG_XDP_NATIVE = 4,
    DEVICE_FLAG_XDP_GENERIC = 8,
    // Known to transmit what native XDP hands it.
    DEVICE_FLAG_XDP_TARGET = 16,
    // Has a qdisc, a classic tc filter or a tcx program that is not ours.
    DEVICE_FLAG_SHAPED = 32,
    // Has a classic tc filter or a tcx program that is not ours, and that must see the addresses which it
    // would see under kube-proxy. A bridge has it if a port does. So does a device that lacks its hooks.
    DEVICE_FLAG_FOREIGN_PROGRAMS = 64,
    // It, or its bridge, is the parent of a macvlan that has hooks of its own.
    DEVICE_FLAG_HAS_MACVLANS = 128,
    // It is no tunnel, so only its qdisc or a tc program could look at the mark of a packet that it sends.
    DEVICE_FLAG_IGNORES_MARKS = 256,
    // Never in the map: the egress hook stands in for this device's ingress hook (see flow/unhooked.h).
    DEVICE_FLAG_UNHOOKED = 0x8000,
};

struct device_link {
    __u32 ifindex;
    __u32 routed_ifindex; // The bridge for one of its ports, else the device itself.
    __s32 peer_netns;     // A pod's namespace id, or -1.
    __u16 flags;          // enum device_flag
    __u8 kind;            // enum device_kind
    __u8 header_length;   // 14, or 0 on an L3 device.
    __u8 mac[6];          // Of routed_ifindex.
    __u16 spare;
} __attribute__((aligned(8)));

// Keyed by ifindex.
struct device {
    struct device_link link;
    // What SNAT uses for flows that leave here; :: when there is none.
    struct address source_v4;
    struct address source_v6;
    __u8 borrows_v4; // It has no such address of its own, so that source is another device's.
    __u8 borrows_v6;
    __u8 spare[6];
    // Only on lo, and only while its own forwarding is off: a device whose forwarding is on (see
    // send/route.h).
    __u32 forwarder_v4;
    __u32 forwarder_v6;
};

struct local_address_key {
    struct address address;
    __u64 spare;
};

// A range that a route of type local makes this node's. Its value says whether it serves node ports.
struct local_route_key {
    __u32 prefix_length; // Counts the 32 bits of is_v6, and all 128 of an address.
    __u32 is_v6;         // Or a short IPv6 prefix would cover IPv4's form.
    struct address address;
};

struct local_address {
    struct local_address_key key;
    __u32 serves_node_ports;
    __u32 spare;
};
