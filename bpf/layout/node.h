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
    // The programs began to drain by themselves, and keep no UDP flow (see steps/yield.h).
    CONFIG_YIELDED = 64,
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
    // Raised after members or frontends were removed, which makes each UDP flow check its backend again.
    __u32 epoch;
    __u32 max_flows;
    __u32 max_half_open;
    __u32 tcp_idle_seconds;
    __u32 udp_idle_seconds;
    __u32 layout_1_hooks; // Which of layout 1's hooks act: 0 for tcx, 1 for clsact, any other value for none.
    __u64 netns_cookie;
    struct pod_range pods_v4;
    struct pod_range pods_v6;
    // Where another proxy may listen, besides loopback and kube-proxy's default port: at the Node's address
    // of each family, and at the agent's own health address and port.
    struct address node_v4;
    struct address node_v6;
    struct address health_address;
    __be16 health_port;
    __u16 spare_half;
    __u32 yield_seconds; // 0 never yields.
    // The tunnel's UDP port, or 0 if no Service has ever asked for it. Its address is node_v4 or node_v6.
    __be16 tunnel_port;
    __u8 resumes_flows; // Some Service has both Maglev and a tunnel.
    __u8 spare_byte;
    // The port before --tunnel-port changed, or 0. Open flows use it until both their nodes have the new one.
    __be16 previous_tunnel_port;
    __u16 spare_port;
    __u8 has_port_ranges; // While this is 0, nothing looks for a port range.
    __u8 spare_flags[7];
    __u64 spare[4];
    __u32 spare_word;
    __u32 layout_1_ended; // The second in which layout 1's hooks stopped acting.
    // The limits that the Service tables may grow to, for the commands that read a node.
    __u32 max_frontends;
    __u32 max_backends;
    __u32 max_affinity;
    __u32 hooks_in_service; // enum hooks
};

// Which proxies run on the node (see steps/yield.h).
struct presence {
    // Written by the agent: the port of its UDP socket on 127.0.0.1, which is connected to itself.
    __be16 agent_port;
    // Written by the programs: where another proxy listens while no agent runs, and since which second, or 0.
    __be16 proxy_port;
    __u32 proxy_since;
};

enum device_kind {
    DEVICE_UPLINK, // A NIC or tunnel.
    DEVICE_POD,    // The host's end of a pod's veth.
    DEVICE_LOOPBACK,
    DEVICE_BRIDGE, // Routes name the bridge, but the hooks are on its ports.
};

enum device_flag {
    // Under DETECT_BY_DEVICE, packets that arrive on this device are from a pod.
    DEVICE_FLAG_POD_SOURCE = 1,
    // A veth, so XDP may see checksums that the sender left to offload.
    DEVICE_FLAG_VETH = 2,
    DEVICE_FLAG_XDP_NATIVE = 4,
    DEVICE_FLAG_XDP_GENERIC = 8,
    // The device is known to transmit frames that native XDP redirects to it.
    DEVICE_FLAG_XDP_TARGET = 16,
    // The device has a qdisc, or another tool's classic tc filter or tcx program.
    DEVICE_FLAG_SHAPED = 32,
    // The device has another tool's classic tc filter or tcx program, which must see the same addresses as
    // under kube-proxy. A bridge has this flag if any of its ports does. A device that lacks veer's hooks has
    // it too.
    DEVICE_FLAG_FOREIGN_PROGRAMS = 64,
    // The device, or its bridge, is the parent of a macvlan that has hooks of its own.
    DEVICE_FLAG_HAS_MACVLANS = 128,
    // The device is not a tunnel, so only its qdisc or a tc program could read the mark of a packet that it
    // sends.
    DEVICE_FLAG_IGNORES_MARKS = 256,
    // Never stored in the map: the egress hook is acting in place of this device's missing ingress hook (see
    // steps/unhooked.h).
    DEVICE_FLAG_UNHOOKED = 0x8000,
};

struct device_link {
    __u32 ifindex;
    __u32 routed_ifindex; // The bridge, if the device is a bridge port, and otherwise the device itself.
    __s32 peer_netns;     // The id of a pod's network namespace, or -1.
    __u16 flags;          // enum device_flag
    __u8 kind;            // enum device_kind
    __u8 header_length;   // 14, or 0 on an L3 device.
    __u8 mac[6];          // The MAC address of routed_ifindex.
    __u16 spare;
} __attribute__((aligned(8)));

// Keyed by ifindex.
struct device {
    struct device_link link;
    // The masquerade address for flows that leave by this device, or :: if there is none.
    struct address source_v4;
    struct address source_v6;
    __u8 borrows_v4; // The device has no address of this family, so source_v4 is another device's.
    __u8 borrows_v6;
    __u8 spare[6];
    // Set only on lo, and only while forwarding is off on lo: a device that has forwarding on (see
    // send/route.h).
    __u32 forwarder_v4;
    __u32 forwarder_v6;
};

struct local_address_key {
    struct address address;
    __u64 spare;
};

// An address range that belongs to this node through a route of type local. The map's value says whether the
// range serves node ports.
struct local_route_key {
    __u32 prefix_length; // Includes the 32 bits of is_v6, and counts an address as 128 bits.
    __u32 is_v6;         // Keeps a short IPv6 prefix from matching v4-mapped addresses.
    struct address address;
};

struct local_address {
    struct local_address_key key;
    __u32 serves_node_ports;
    __u32 spare;
};
