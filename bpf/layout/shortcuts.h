// Netfilter's cached verdicts, and what the programs and the agent tell each other about shortcuts.
#pragma once

#include "flows.h"

enum verdict_limit {
    // The agent reads the rules for clients from this port up, so that a rule about a well-known port does
    // not count as one about the client's when it meets a reply.
    VERDICT_FIRST_PORT = 32768,
    // Of a verdict, and of the agent's lease. The programs' clock may lag by two jiffies, or 20 ms at most.
    VERDICT_MILLISECONDS = 80,
    VERDICT_SETS = 2048,
    VERDICT_SET_SIZE = 2,
};

// All that the rules may tell connections apart by, where verdicts are cached.
struct verdict_key {
    struct address client;
    struct address backend;
    __u32 ifindex; // Of the client's device.
    __be16 backend_port;
    __u8 protocol;
    __u8 masquerades;
};

// Which packet of its witness a verdict waits for.
enum verdict_stage {
    STAGE_FIRST_REQUEST,
    STAGE_FIRST_REPLY,
    STAGE_LATER_REQUEST, // TCP's acknowledgement. A UDP verdict is of use without it.
    STAGE_ACCEPTED,
};

struct verdict {
    __u32 version;    // Odd while a CPU writes.
    __u32 generation; // Of the reading that allowed it.
    __u64 expires;    // In nanoseconds.
    struct verdict_key key;
    __be16 sample_port; // With the key, the tuple that netfilter sees the witness by.
    __u8 stage;         // enum verdict_stage
    __u8 spare;
    __u32 mark;              // That the rules left on the first request.
    struct next_hop hops[2]; // By enum direction, and without stamps.
    __u64 spare_words[2];
};

struct verdict_set {
    struct verdict entries[VERDICT_SET_SIZE];
};

// The agent renews this while verdicts are in use, each time after a look at the rules.
struct verdict_lease {
    __u64 expires; // In nanoseconds.
    // The smallest that any route names. Forwarding heeds those, but the programs' route lookups do not.
    __u32 route_mtu;
    __u32 spare;
};

// When the programs may next wake the agent for each, in nanoseconds.
struct shortcut_turns {
    __u64 offer;
    __u64 lease;
};

// A busy connection, from the programs to the agent and back with its answer.
struct shortcut_offer {
    struct flow_name flow;
    struct flow_key tracked; // As conntrack sees it.
    __u32 granted;
    __u32 spare;
};
