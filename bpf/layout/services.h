// The map entries that the agent compiles Services into. The kernel reuses a replaced hash element at once,
// so each value starts with its own key, which readers check (see lib/checked_read.h).
#pragma once

#include "address.h"

// A node port has the unspecified address of its family: 0.0.0.0 or ::. An entry with protocol and port 0
// says that the address is a cluster IP, so that its undefined ports can be refused. An entry with the
// protocol ICMP, in either family, and port 0 says that the address answers echo requests.
struct frontend_key {
    struct address address;
    __be16 port;
    __u8 protocol;
    __u8 spare_byte;
    __be16 last_port; // 0 unless the frontend is a port range, which begins at `port`.
    __u8 spare[2];
};

enum frontend_kind {
    FRONTEND_CLUSTER_IP,
    FRONTEND_NODE_PORT,
    FRONTEND_EXTERNAL_IP,
    FRONTEND_LOAD_BALANCER,
};

enum frontend_flag {
    // The traffic policy that governs this frontend is Local.
    FRONTEND_FLAG_LOCAL_POLICY = 1,
    FRONTEND_FLAG_SIDELINE = 2,
    FRONTEND_FLAG_DRAIN_DEADLINE = 4,
    FRONTEND_FLAG_WEIGHTS = 8,              // For display only: the weights are in the backends.
    FRONTEND_FLAG_ONLY_OUTSIDE_RANGES = 16, // ranges_id has no range of RANGE_SCOPE_ALL.

    // A port range whose address is a Node's, or may be. Only the node that has the address serves it.
    FRONTEND_FLAG_NODE_ADDRESS = 32,
    // Never stored in the map: a port range at an address of this node (see service/port_ranges.h).
    FRONTEND_FLAG_OWN_ADDRESS = 64,
};

// Which outside clients a frontend admits (see service/source_ranges.h).
enum outside {
    OUTSIDE_OPEN,
    OUTSIDE_IN_RANGES,
    OUTSIDE_CLOSED,
};

// Whether the Service has a frontend's address answer echo requests, or else why not.
enum ping {
    PING_OFF,
    PING_ANSWERS,
    PING_NOT_READY,
    PING_NODE_ADDRESS,
};

enum algorithm {
    ALGORITHM_RANDOM,
    ALGORITHM_MAGLEV,
    ALGORITHM_LEAST_CONNECTIONS,
};

// How an outside client's flow reaches a backend on another node.
enum forwarding {
    FORWARDING_MASQUERADE,
    FORWARDING_TUNNEL,
    FORWARDING_DIRECT, // Through the tunnel, and replies go straight to the client.
};

// A set never changes: its id is a hash of its content, and slots 0 to count - 1 exist.
struct backend_set {
    __u64 id;
    __u32 count;
    __u32 spare;
};

struct frontend {
    struct frontend_key key;
    __u64 service_id; // A hash of namespace, name, port name, protocol and family.
    struct backend_set cluster;
    struct backend_set local;
    __u64 ranges_id; // The id of the allowed sources in the ranges map, or 0 to allow all.
    __u32 affinity_seconds;
    __u16 flags;    // enum frontend_flag
    __u8 kind;      // enum frontend_kind
    __u8 algorithm; // enum algorithm
    __u32 slow_start_seconds;
    __u32 drain_deadline_seconds; // For display only: the agent enforces the deadline.
    __u8 forwarding;              // enum forwarding. Set only on external frontends under the Cluster policy.
    __u8 outside;                 // enum outside
    __u8 ping;                    // enum ping. For display only.
    __u8 spare_bytes[5];
    // If not 0, affinities are kept under this id, which the Service's port ranges and ports share. Such an
    // affinity names only an address, and `affinity_port` is the port that all of this frontend's members
    // have.
    __u64 affinity_id;
    __be16 affinity_port;
    __u8 spare[6];
};

enum port_list_size {
    PORT_LIST_RANGES = 20,
};

// The port ranges of one address and protocol, as an entry of the frontends map whose key has the ports 0 to
// 65535. The first range that has a port gets it, and is a frontend of its own. Unused places are 0.
struct port_list {
    struct frontend_key key;
    __u64 spare; // Stays 0, which tells whoever reads a frontend's service id that this is none.
    __u16 first[PORT_LIST_RANGES];
    __u16 last[PORT_LIST_RANGES];
};
_Static_assert(sizeof(struct port_list) == sizeof(struct frontend), "they share a map");

struct backend_key {
    __u64 set_id;
    __u32 slot;
    __u32 spare;
};

enum backend_flag {
    BACKEND_ON_NODE = 1,
    // The remaining flags are set only on members.
    BACKEND_IN_CLUSTER_SET = 2,
    BACKEND_IN_LOCAL_SET = 4,
};

struct backend {
    struct backend_key key;
    struct address address;
    __be16 port;
    __u16 flags; // enum backend_flag
    __u16 weight;
    __u16 alias;           // For weights: the slot that gets the draws which this slot passes on.
    __u32 alias_threshold; // The share of draws that are passed on, out of 2^32.
    __u32 spare_word;
    __u64 spare;
};

// The size of a Maglev table must never change, or nodes would choose different backends. It is prime, and
// gives 100 positions each to 163 backends.
enum maglev {
    MAGLEV_POSITIONS = 16381,
    MAGLEV_ROW_POSITIONS = 20,
    MAGLEV_FIRST_SLOT = 65536,
};

// A Maglev table is part of its set: its rows are in the backends map, from MAGLEV_FIRST_SLOT on.
struct maglev_row {
    struct backend_key key;
    __u16 slots[MAGLEV_ROW_POSITIONS];
};
_Static_assert(sizeof(struct maglev_row) == sizeof(struct backend), "they share a map");

// A member is a backend that open flows may stay on: it is in a set, or is at least still serving. The
// backends and members of port ranges have the port 0, which stands for the port that the client called.
struct member_key {
    __u64 service_id;
    struct address address;
    __be16 port;
    __u8 spare[6];
};

// The programs write these statistics for the balancing options. They start from zero when the agent changes
// the member's flags.
struct backend_stats {
    __u32 since; // When the backend was first considered for a flow.
    __s32 connections;
    __u32 sidelined_until; // The first flow after this time is a trial. 0 once the backend answers.
    __u16 back_off;
    __u16 failures;
};

// If a Service's flows may be tunnelled, a member on another node has that node's id above its flags. The id
// is a hash of the Node's name, and is never 0.
enum member_field {
    MEMBER_NODE_SHIFT = 3,
};

struct member {
    struct member_key key;
    __u32 flags;       // enum backend_flag, and enum member_field
    __u32 evidence_id; // Written by the programs, like `stats` (see service/evidence.h).
    struct backend_stats stats;
};

// The backend that did not answer a connection's first SYN. The key is the id of the flow that went to a
// second backend instead.
struct first_attempt {
    __u64 flow_id;
    struct member_key backend;
};

enum ranges_id {
    RANGES_SERVICE_CIDRS = 1,
};

// The clients that a range binds.
enum range_scope {
    RANGE_SCOPE_ALL,
    RANGE_SCOPE_OUTSIDE,
};

// The prefix counts from `scope` on: 96 bits, then the 128 of the address.
struct range_key {
    __u32 prefix_length;
    __u32 scope; // enum range_scope
    __u64 ranges_id;
    struct address address;
};

// A Service port's name and counters, keyed by service id. The agent creates and deletes the entry but never
// replaces it, because the programs update the counters in place.
struct service {
    __u8 name[128]; // namespace/name, padded with zeros.
    __be16 port;
    __u8 protocol;
    __u8 is_v6;
    __u32 spare_word;
    __u64 connections;
    __u64 bytes_to_backends;
    __u64 bytes_from_backends;
    __u64 unanswered;
    __u64 turned_away; // Packets refused or dropped.
    __u64 refused;     // Handshakes that a backend refused.
    __u64 icmp_errors;
};

// The node's own flows all have the client address ::.
struct affinity_key {
    __u64 service_id;
    struct address client;
    __u64 spare;
};

struct affinity {
    struct affinity_key key;
    struct address address;
    __be16 port;
    __u16 spare;
    __u32 last_used; // Seconds of CLOCK_MONOTONIC, like every time in a map.
};
