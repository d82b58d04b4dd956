// What the programs remember of each flow.
#pragma once

#include "address.h"

enum side {
    SIDE_INGRESS,
    SIDE_EGRESS,
};

// A packet's tuple, as one side's hooks see it.
struct flow_key {
    struct address source;
    struct address destination;
    __be16 source_port;
    __be16 destination_port;
    __u8 protocol;
    __u8 side; // enum side
    __u16 spare;
};

enum flow_path {
    PATH_STACK,   // Translated on the way in, then routed and filtered by the kernel.
    PATH_BYPASS,  // Translated and forwarded on the way in.
    PATH_HAIRPIN, // From a pod to itself, reflected on its veth.
    PATH_NODE,    // Translated on the way out and sent to the backend's device.
    PATH_ASIDE,   // Given another source port on the way out, and otherwise left alone.
};

// A flow is one pair of entries, or two when it is masqueraded after the kernel has routed it.
enum flow_role {
    ROLE_HEAD, // Matches the client's packets. Holds the flow's state and timer.
    ROLE_REPLY,
    ROLE_SNAT,
    ROLE_SNAT_REPLY,
};

enum entry_flag {
    ENTRY_FROM_POD = 1,        // from_ifindex is a pod's veth.
    ENTRY_TO_POD = 2,          // to_ifindex is a pod's veth, and macs address that pod.
    ENTRY_TO_NODE = 4,         // The backend is an address of this node.
    ENTRY_HAS_SNAT_PAIR = 8,   // On a head.
    ENTRY_SOURCE_CHANGED = 16, // The backend sees another address than the client's.
    ENTRY_OFFERED = 32,        // The agent has been asked for a shortcut, and has answered.
    ENTRY_SHORTCUT = 64,       // And it granted one.
    ENTRY_UNCHANGING = 128,    // One of a SNAT pair that is there only to carry a shortcut.
    ENTRY_COUNTED = 256,       // In its member's connections.
    ENTRY_SIDELINES = 512,
    ENTRY_SECOND_CHOICE = 1024,
};

enum flow_state {
    STATE_ANSWERED = 1,
    STATE_ESTABLISHED = 2,
    STATE_CLIENT_FIN = 4,
    STATE_BACKEND_FIN = 8,
    STATE_RESET = 16,
    STATE_MAYBE_RESET = 32, // A reset that the peer may have ignored.
    STATE_REMOVED = 64,
    STATE_CUT = 128, // Past its drain deadline.
};

// Where an entry's packets may go for the rest of a second without asking the kernel, and how long they may
// be. It is learnt from a packet that the stack let out, or for a bypass from the route.
struct admission {
    __u32 second;
    __u32 ifindex;
    __u16 length;
    __u8 dscp;
    __u8 into_pod;
};

struct flow_entry {
    __u32 key_check; // A hash of the key.
    __u32 id;        // Random, and the same in all entries of a flow.
    // What a matching packet becomes. Reversed, it is the key of the pair's other entry, side included.
    struct flow_key to;
    __u8 path;   // enum flow_path
    __u8 role;   // enum flow_role
    __u16 flags; // enum entry_flag
    __u32 from_ifindex;
    __u32 to_ifindex;
    __u8 macs[12];
    __u64 service_id; // 0 for a flow that is not a Service's and only had to give way.
    __u32 created;
    __u32 last_seen;
    __u32 first_seq;
    __u32 last_ack;
    __u32 epoch;
    struct admission admission;
    __u64 bytes;
    __u64 bytes_reported;
    // id << 32 | SNAT port << 16 | enum flow_state: one word, so that a change can never hit another flow.
    __u64 status;
};

struct flow_value {
    struct flow_entry entry;
    __u64 spare;
    struct bpf_timer timer;
};

struct young_flow {
    struct flow_key head;
    __u32 id;
    __u32 created;
};

struct young_timer {
    struct bpf_timer timer;
    __u32 started; // The second in which a packet last did that.
    __u32 spare;
};

// A busy connection, from the programs to the agent and back with its answer.
struct shortcut_offer {
    struct flow_key head;
    struct flow_key tracked; // As conntrack sees it.
    __u32 id;
    __u32 granted;
};

struct flow_cut {
    struct flow_key head;
    __u32 id;
    __u32 spare;
};

enum flow_table_slot {
    TABLE_CURRENT,
    TABLE_PREVIOUS, // Set only while flows move to a table of another size.
};

struct flow_usage {
    __s64 flows;
    __s64 half_open;
    __u64 spare[6];
};

struct fragment_key {
    struct address source;
    struct address destination;
    __u32 id;
    __u32 ifindex;
    __u8 protocol;
    __u8 side;
    __u8 spare[6];
};

// The ports of a first fragment, for those that follow it.
struct fragment {
    struct fragment_key key;
    __be16 source_port;
    __be16 destination_port;
    __u8 protocol;
    __u8 spare[3];
};

// Kept on a socket that was connected straight to a backend.
struct socket_origin {
    struct address frontend;
    struct address backend;
    __be16 frontend_port;
    __be16 backend_port;
    __u32 spare[3];
};
