// The agent's analysis of the node's netfilter rules (see src/node/firewall/analyse.ts). It is a list of
// regions: ranges of flows, each with one thing that the rules require of those flows.
#pragma once

#include "address.h"

// Who translates a flow.
enum way {
    WAY_TC,
    WAY_CONNTRACK, // veer chooses the backend and makes a conntrack entry, and the kernel translates.
    WAY_NETFILTER, // Nobody: a rule takes the flow before kube-proxy's rules would have seen it.
    WAY_CLOSED,    // No way gives kube-proxy's result, so the flow is dropped.
};

// What the rules require of the flows in a region. Each value is the number of a bit.
enum requirement {
    REQUIREMENT_DIVERTED,     // Another tool's DNAT comes first.
    REQUIREMENT_UNTRANSLATED, // A rule drops the flow, or exempts it from tracking, before translation.
    REQUIREMENT_CONNTRACK,    // A rule would treat the flow differently if tc translated it.
    REQUIREMENT_CLOSED,       // A rule that has not seen the backend may stop the node's request.
    REQUIREMENT_NO_SOCKET,    // A rule has to see the frontend, which a socket hook would hide.
    REQUIREMENT_NO_ENTRY,     // An entry made by veer would be in the wrong zone, or skip a rule that drops.
    REQUIREMENT_CLOSED_OPEN,  // As REQUIREMENT_CLOSED, for the requests or replies of an open flow.
    REQUIREMENT_EVERY_PACKET, // A rule has to see every packet, so there are no shortcuts.
    REQUIREMENT_MASQUERADE,   // The CNI masquerades the flow, so an entry made by veer has to as well.
    REQUIREMENT_MAY_MASQUERADE,   // The analysis cannot tell whether the CNI masquerades the flow.
    REQUIREMENT_OWN_ENTRY,        // An entry made by veer would lack a helper, a label or an SNAT address.
    REQUIREMENT_EVERY_CONNECTION, // A rule has to see every connection, so no verdict is cached.
};

// Each address is two numbers in host byte order, high half first. Both ends are included.
struct address_range {
    __u64 first[2];
    __u64 last[2];
};

struct number_range {
    __u32 first;
    __u32 last;
};

// A region names a flow's device by the ifindex that netfilter sees it come in by, except for these values.
enum region_device {
    REGION_DEVICE_NODE, // The node's own flows.
    REGION_DEVICE_POD,  // Any pod's veth that is not a bridge port. The value is lo's ifindex.
};

enum region_protocol {
    REGION_PROTOCOL_TCP = 1,
    REGION_PROTOCOL_UDP = 2,
    REGION_PROTOCOL_SCTP = 4,
};

// For a yes-or-no property of a flow, the values that a region covers. Both bits together match any flow.
enum region_answer {
    REGION_ANSWER_NO = 1,
    REGION_ANSWER_YES = 2,
};

struct region {
    __u8 requirement;       // enum requirement
    __u8 protocols;         // enum region_protocol
    __u8 frontend_is_local; // enum region_answer: is the frontend one of the node's addresses?
    __u8 backend_is_local;
    __u8 masquerades; // Would kube-proxy masquerade the flow?
    __u8 by_root;     // Is the flow from a socket of user 0 on the node?
    __u8 spare[2];
    struct number_range device; // enum region_device, or an ifindex
    struct number_range frontend_port;
    struct number_range backend_port;
    struct address_range client;
    struct address_range frontend;
    struct address_range backend;
};

// A description of the rule behind a region, for display. It is padded with zeros.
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
    // Some rule may set a conntrack label.
    ANALYSIS_LABELS = 16,
};

// The readings map holds two analyses. The agent writes the one that is not in force, and then raises the
// lease's generation.
struct analysis {
    __u32 flags;  // enum analysis_flag
    __u32 second; // When it was written. Flows that began later have been checked against it.
    __u32 count;
    __u16 forwarded_requirements; // The union over all regions for pods and outside clients.
    __u16 node_requirements;
    struct region regions[ANALYSIS_REGIONS];
    struct region_reason reasons[ANALYSIS_REGIONS];
};

// The agent renews this lease for as long as it knows that the analysis matches the present rules.
struct firewall_lease {
    __u32 generation; // Its low bit selects the analysis in force.
    __u32 spare;
    __u64 expires; // In nanoseconds.
};
