// Netfilter's cached verdicts, and what the programs and the agent tell each other about shortcuts.
#pragma once

#include "flows.h"

enum verdict_limit {
    // The agent analyses the rules only for clients from this port up. Otherwise a rule about a well-known
    // port, applied to a reply, would count as a rule about the client's port.
    VERDICT_FIRST_PORT = 32768,
    // The lifetime of a verdict, and of the agent's lease. The programs' clock may lag by two jiffies, which
    // is 20 ms at most.
    VERDICT_MILLISECONDS = 80,
    VERDICT_SETS = 2048,
    VERDICT_SET_SIZE = 2,
};

// Verdicts are cached only where the rules tell connections apart by nothing but these fields.
struct verdict_key {
    struct address client;
    struct address backend;
    __u32 ifindex; // The client's device.
    __be16 backend_port;
    __u8 protocol;
    __u8 masquerades;
};

// Which packet of its sample flow a verdict is waiting for.
enum verdict_stage {
    STAGE_FIRST_REQUEST,
    STAGE_FIRST_REPLY,
    STAGE_LATER_REQUEST, // In TCP, the handshake's last ACK. A UDP verdict is usable without this packet.
    STAGE_ACCEPTED,
};

struct verdict {
    __u32 version;    // A sequence lock: odd while a CPU writes.
    __u32 generation; // The generation of the firewall analysis that allowed the verdict.
    __u64 expires;    // In nanoseconds.
    struct verdict_key key;
    __be16 sample_port; // With the key, this gives the sample flow's tuple as netfilter sees it.
    __u8 stage;         // enum verdict_stage
    __u8 spare;
    __u32 mark;              // The packet mark that the rules left on the first request.
    struct next_hop hops[2]; // By enum direction. Their stamps are not set.
    __u64 spare_words[2];
};

struct verdict_set {
    struct verdict entries[VERDICT_SET_SIZE];
};

// While verdicts are in use, the agent renews this lease after each check of the rules.
struct verdict_lease {
    __u64 expires; // In nanoseconds.
    // The smallest MTU that any route sets. The kernel's forwarding obeys route MTUs, but the programs' route
    // lookups do not.
    __u32 route_mtu;
    __u32 spare;
};

// Rate limits: the earliest time, in nanoseconds, at which the programs may wake the agent again with an
// offer, and with a request for the lease.
struct shortcut_turns {
    __u64 offer;
    __u64 lease;
};

// The programs send a busy connection to the agent in this form, and the agent sends it back with its answer
// in `granted`.
struct shortcut_offer {
    struct flow_name flow;
    struct flow_key tracked; // The tuple that conntrack sees.
    __u32 granted;
    __u32 spare;
};
