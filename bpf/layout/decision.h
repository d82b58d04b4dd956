// The question that a new flow poses, and its answer. `veer explain` puts it to the same code.
#pragma once

#include "firewall.h"
#include "services.h"

// Slots of the drops map. Only ever append.
enum drop_reason {
    DROP_NONE,
    DROP_NO_BACKEND,          // Refused: the Service has no usable endpoint.
    DROP_NO_LOCAL_BACKEND,    // A Local policy, and every endpoint is on another node.
    DROP_SOURCE_RANGE,        // Outside loadBalancerSourceRanges.
    DROP_UNDEFINED_PORT,      // Refused: a cluster IP, but none of its ports.
    DROP_UNALLOCATED_ADDRESS, // In a ServiceCIDR, but no Service's.
    DROP_UNKNOWN_FLOW,        // Reset: mid-connection, with no flow.
    DROP_TABLE_FULL,
    DROP_HALF_OPEN_LIMIT, // Counted only by layout 1.
    DROP_NO_SOURCE_PORT,
    DROP_NO_SOURCE_ADDRESS,
    DROP_NO_MEMORY,
    DROP_NO_ROUTE,
    DROP_FORGED_SOURCE,
    DROP_STRAY_FRAGMENT, // Another of its datagram was turned away, was late, or found no room.
    DROP_SCTP_FRAGMENT,  // Its CRC cannot follow a change of port.
    DROP_TOO_BIG,        // Answered with the path's MTU.
    DROP_TTL_EXPIRED,    // Answered with time exceeded.
    DROP_REWRITE_FAILED,
    DROP_UPDATE_RACE,    // The maps changed under every attempt.
    DROP_DRAIN_DEADLINE, // Reset: its endpoint was removed too long ago.
    DROP_NO_LISTENER,    // Refused: the backend is on this node's own network, and its port is closed.
    DROP_SOURCE_LIMIT,   // Its source has its whole share of the flow table.
    DROP_FIREWALL, // The node's firewall might stop it under kube-proxy, and cannot be shown it that way.
    DROP_HANDOVER, // Its connection waits for a conntrack entry.
    DROP_NO_HOOK,  // From a pod that has no hook yet, and cannot be served exactly without one.
};

// Slots of the events map. Only ever append.
enum event {
    EVENT_FLOW_OPENED,
    EVENT_FLOW_EXPIRED,
    EVENT_FLOW_MOVED, // Its backend went away.
    EVENT_PORT_CLASH,
    EVENT_SOCKET_CONNECTED,
    EVENT_XDP_FORWARDED,
    EVENT_BYPASSED,
    EVENT_DATAGRAM_SPLIT,
    EVENT_SHORTCUT_GRANTED,
    EVENT_SHORTCUT_TAKEN,
    EVENT_SYN_REDIRECTED,
    EVENT_BACKEND_SIDELINED,
    EVENT_FLOW_CUT,
    EVENT_PORT_RETRIED, // A flow's own source port was taken.
    EVENT_PORTS_SCARCE, // And so were the next 15 that it tried.
    EVENT_EVICTED_CLOSED,
    EVENT_EVICTED_HALF_OPEN,
    EVENT_EVICTED_UDP,
    EVENT_SOURCE_CHANGED, // A flow got another masquerade address.
    EVENT_FRAGMENT_HELD,
    EVENT_CONNTRACK_FLOW_OPENED,
    EVENT_HANDED_OVER, // An open connection moved into conntrack.
    EVENT_LEFT_TO_NETFILTER,
    EVENT_SERVED_WITHOUT_HOOK,
    EVENT_VERDICT_CACHED,
    EVENT_UNTRACKED_FLOW_OPENED,
    EVENT_FLOW_TRACKED, // An untracked flow got its conntrack entry.
};

enum outcome {
    OUTCOME_PASS, // Not a Service's.
    OUTCOME_TRANSLATE,
    OUTCOME_REFUSE,
    OUTCOME_DROP,
};

enum source_class {
    SOURCE_OUTSIDE,
    SOURCE_POD,
    SOURCE_NODE,
};

enum arrival {
    ARRIVAL_UPLINK,
    ARRIVAL_POD,
    ARRIVAL_NODE, // Leaving the node's own stack.
};

struct flow_query {
    struct address client;
    struct address destination;
    __be16 client_port;
    __be16 port;
    __u8 protocol;
    __u8 arrival;         // enum arrival
    __u16 device_flags;   // enum device_flag, of the device that it came in by.
    struct address avoid; // A backend that did not answer, if avoid_port is not 0.
    __be16 avoid_port;
    __u8 by_root; // From the node, by a socket of user 0.
    __u8 spare;
    __u32 device; // enum region_device, or an ifindex
};

struct decision {
    struct flow_query query;
    __u8 outcome;      // enum outcome
    __u8 reason;       // enum drop_reason
    __u8 source_class; // enum source_class
    __u8 uses_local_set;
    __u8 masquerades;   // For `backend`.
    __u8 sticky;        // Affinity chose `backend`.
    __u8 way;           // enum way
    __u8 is_unsure;     // The reading of the firewall may be out of date.
    __u16 requirements; // A bit for each enum demand that was looked for and holds.
    __u8 regions[6];    // For the first demands: the region that made each hold.
    __u64 connections;  // Of `backend`, for least connections.
    struct frontend frontend;
    struct backend backend;
};
