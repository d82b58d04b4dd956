// What the agent has learnt from the node's netfilter rules (see src/node/firewall/analyse.ts).
#pragma once

#include "address.h"

// Who translates a flow.
enum way {
    WAY_TC,
    WAY_CONNTRACK, // veer chooses the backend and makes a conntrack entry, and the kernel translates.
    WAY_NETFILTER, // Nobody: a rule takes the flow before kube-proxy would have seen it.
    WAY_CLOSED,    // No way is exact, so the flow is dropped.
};

// What the rules mean for the flows of a region. Each is the number of a bit.
enum requirement {
    REQUIREMENT_DIVERTED,     // Another tool's DNAT comes first.
    REQUIREMENT_UNTRANSLATED, // It is dropped, or not tracked, before translation.
    REQUIREMENT_CONNTRACK,    // A rule would tell a flow that tc has translated from kube-proxy's.
    REQUIREMENT_CLOSED,       // The node's request may be stopped by a rule that has not seen its backend.
    REQUIREMENT_NO_SOCKET,    // A rule has to see the frontend, which a socket hook would hide.
    REQUIREMENT_NO_ENTRY, // An entry that veer makes would be in the wrong zone, or skip a rule that drops.
    REQUIREMENT_CLOSED_OPEN,  // So may the requests or the replies of its open flow.
    REQUIREMENT_EVERY_PACKET, // No shortcuts.
    REQUIREMENT_MASQUERADE,   // The CNI masquerades it, which an entry that veer makes has to do too.
    REQUIREMENT_MAY_MASQUERADE,
    REQUIREMENT_OWN_ENTRY,        // Such an entry would lack a helper, a label or an SNAT address.
    REQUIREMENT_EVERY_CONNECTION, // No cached verdicts.
};

// As numbers, high half first. Both ends are included.
struct address_range {
    __u64 first[2];
    __u64 last[2];
};

struct number_range {
    __u32 first;
    __u32 last;
};

// A flow's device is the one that netfilter sees it come in by, but for these.
enum region_device {
    REGION_DEVICE_NODE, // The node's own flows.
    REGION_DEVICE_POD,  // Any pod's veth that is no bridge's port. This is the ifindex of lo.
};

enum region_protocol {
    REGION_PROTOCOL_TCP = 1,
    REGION_PROTOCOL_UDP = 2,
    REGION_PROTOCOL_SCTP = 4,
};

// The answers to a question that a region takes in.
enum region_answer {
    REGION_ANSWER_NO = 1,
    REGION_ANSWER_YES = 2,
};

struct region {
    __u8 requirement;       // enum demand
    __u8 protocols;         // enum region_protocol
    __u8 frontend_is_local; // enum region_answer: is it one of the node's addresses?
    __u8 backend_is_local;
    __u8 masquerades; // Would kube-proxy masquerade the flow?
    __u8 by_root;     // Is it from a socket of the node's that user 0 owns?
    __u8 spare[2];
    struct number_range device; // enum region_device, or an ifindex
    struct number_range frontend_port;
    struct number_range backend_port;
    struct address_range client;
    struct address_range frontend;
    struct address_range backend;
};

// Which rule made a region, for people. Padded with zeros.
struct region_reason {
    __u8 text[160];
};

enum analysis_size {
    ANALYSIS_REGIONS = 256,
};

enum analysis_flag {
    // Conntrack and the NAT hooks are on.
    ANALYSIS_TRANSLATES_V4 = 1,
    ANALYSIS_TRANSLATES_V6 = 2,
    // Some rule may stop a pod's or an outside client's packet.
    ANALYSIS_FILTERS = 4,
    // Some device has DEVICE_FLAG_FOREIGN_PROGRAMS.
    ANALYSIS_FOREIGN_PROGRAMS = 8,
    // Some rule may label a connection.
    ANALYSIS_LABELS = 16,
};

// There are two. The agent writes the one that is not in force, and then raises the lease's generation.
struct analysis {
    __u32 flags;  // enum analysis_flag
    __u32 second; // In which it was written. Flows that began later were judged by it.
    __u32 count;
    __u16 forwarded_requirements; // Those of all regions for pods and outside clients.
    __u16 node_requirements;
    struct region regions[ANALYSIS_REGIONS];
    struct region_reason reasons[ANALYSIS_REGIONS];
};

// The agent renews this while it knows the reading to be that of the present rules.
struct firewall_lease {
    __u32 generation; // Its low bit chooses the reading.
    __u32 spare;
    __u64 expires; // In nanoseconds.
};
