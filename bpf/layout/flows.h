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
    PATH_HAIRPIN, // From a pod to itself, reflected on its veth past the firewall.
    PATH_NODE,    // Translated on the way out and sent to the backend's device.
    PATH_ASIDE,   // Given another source port on the way out, and otherwise left alone.
};

// A flow has up to three tuples, and each is in the index while its flag is set:
//
//   original     client:client_port          to frontend:frontend_port
//   inner        client:inner_port           to backend:backend_port, as netfilter sees it
//   masquerade   masquerade:masquerade_port  to backend:backend_port
//
// The index holds a tuple for both directions and both sides, so a flow can change its path where it is.
enum flow_flag {
    FLOW_HAS_ORIGINAL = 1,
    FLOW_HAS_INNER = 2,
    FLOW_HAS_MASQUERADE = 4,
    FLOW_MASQUERADES = 8, // Through the stack, it gets that tuple only at the device where it leaves.
    FLOW_TO_NODE = 16,    // The backend is an address of this node.
    FLOW_BOUND = 32,      // The node's socket hears only return_ifindex.
    FLOW_COUNTED = 64,    // In its member's connections.
    FLOW_SIDELINES = 128,
    FLOW_SECOND_CHOICE = 256,
    FLOW_HAS_SOCKET =
        512, // The node's flow has its socket's tuple in place of an inner one (see flow/rebind.h).
    FLOW_BORROWS_SOURCE = 1024, // It was masqueraded on a device that had no address.
    FLOW_VIA_CONNTRACK = 2048,  // Conntrack translates it, and not tc (see flow/via_conntrack.h).
    FLOW_HAIRPIN = 4096,        // Through the stack from a pod to itself, and masqueraded.
    FLOW_UNHOOKED = 8192,       // On the node's path, but from a pod that had no hook.
    FLOW_BY_ROOT = 16384,       // The node's, from a socket of user 0.
    FLOW_MOVING = 32768,        // The agent has been asked to move it into conntrack.
    FLOW_UNJUDGED =
        65536, // Conntrack lost its entry, and no request has passed the firewall with the new one.
    FLOW_MAYBE_UNHOOKED = 131072, // From layout 1, which took a pod with no hook for the node.
    FLOW_SAMPLE = 262144,         // Its way through netfilter may make a verdict (see shortcut/witness.h).
    FLOW_REPLAYED = 524288,       // It is untracked, but conntrack is being shown how it began.
    FLOW_MAY_ASK_AGAIN = 1048576, // Its verdict covers UDP requests that follow an answer.
};

// What a flow is. It changes only under the flow's lock.
struct flow {
    struct address client;
    struct address frontend;
    struct address backend;
    struct address masquerade;
    __be16 client_port;
    __be16 frontend_port;
    __be16 backend_port;
    __be16 inner_port;
    __be16 masquerade_port;
    __u8 protocol;
    __u8 path;        // enum flow_path
    __u32 flags;      // enum flow_flag
    __u64 service_id; // 0 for a flow that is not a Service's and only had its source port remapped.
    __u32 created;
    __u32 return_ifindex; // Where the first request came by. 0 where replies need no steering.
};

// Where one direction's packets may go without asking the kernel, and how long they may be.
struct next_hop {
    __u8 macs[12];
    __u32 ifindex;
    __u16 length;
    __u8 dscp;
    __u8 into_pod;
    __u32 stamp; // The tick in which it was learnt, plus a checksum (see send/next_hop.h).
} __attribute__((aligned(8)));

enum direction {
    DIRECTION_REQUESTS,
    DIRECTION_REPLIES,
};

enum expected_device {
    EXPECTED_POD = 1 << 30, // Beside an ifindex: that device is a pod's veth.
};

// Packets write these without the lock. Each is one word that stands alone, or carries a checksum.
struct flow_direction {
    __u64 bytes;
    __u32 bytes_reported; // The low half of `bytes` when the Service last got them.
    __u32 expected;       // The device that its packets come by; enum expected_device.
    // The number of the client's SYN, and later the one behind this end's FIN. For UDP requests, the epoch in
    // which the backend was last checked. For the replies that conntrack is still to translate, not 0 once a
    // request has passed the firewall. While a flow is untracked, the number behind what this end has sent,
    // and before the first reply the mark for its requests.
    __u32 seq;
    __u32 ack; // What this end last acknowledged.
    struct next_hop hop;
};

struct flow_record {
    struct flow flow;
    struct flow_direction directions[2];
};

// A phase has its own timeout. A full table gives up flows in this order, and never one from UDP_STREAM on.
enum flow_phase {
    PHASE_FREE,
    PHASE_RESET,
    PHASE_CUT, // Reset by veer, past its drain deadline.
    PHASE_TIME_WAIT,
    PHASE_SYN_SENT,
    PHASE_SYN_RECEIVED,
    PHASE_UDP_UNANSWERED,
    PHASE_UDP_ANSWERED,
    PHASE_UDP_STREAM,
    PHASE_ESTABLISHED,
    PHASE_HALF_CLOSED,
    PHASE_UNACKNOWLEDGED,
    PHASE_FIN_WAIT,
    PHASE_LAST_ACK,
};

enum flow_state {
    STATE_LOCKED = 0x10,
    STATE_ANSWERED = 0x20,
    STATE_ESTABLISHED = 0x40,
    STATE_CLIENT_FIN = 0x80,
    STATE_BACKEND_FIN = 0x100,
    STATE_CLIENT_FIN_ACKED = 0x200,
    STATE_BACKEND_FIN_ACKED = 0x400,
    STATE_MAYBE_RESET = 0x800, // A reset that the peer may have ignored.
    STATE_OFFERED = 0x1000,    // The agent has been asked for a shortcut, and has answered.
    STATE_SHORTCUT = 0x2000,   // And it granted one. Without that answer, the flow is untracked.
};

// A flow's status is one word, so that one compare-and-swap changes it. From the low bit up it has the phase,
// the state, a version that each lock raises, the source, and the second of the last packet.
enum status_field {
    STATUS_PHASE_MASK = 0xf,
    STATUS_VERSION_SHIFT = 14,
    STATUS_SOURCE_SHIFT = 22,
    STATUS_SECOND_SHIFT = 38,
    // A source is the low bits of a pod's ifindex, 1 for the node, or this bit and a hash of an address.
    STATUS_SOURCE_OUTSIDE = 0x8000,
};

enum page_size {
    PAGE_FLOWS = 16,
    PAGE_BUCKETS = 5,
    PAGE_BUCKET_SLOTS = 15,
};

// One cache line of the index. A slot has a flow's place in its low bits, and part of a tuple's hash above.
struct flow_bucket {
    __u32 slots[PAGE_BUCKET_SLOTS];
    __u32 overflow; // How many tuples found it full and went on to another.
};

// The table is an array of these. A flow's place is its page times PAGE_FLOWS, plus its row there.
struct flow_page {
    __u64 statuses[PAGE_FLOWS];
    struct flow_record records[PAGE_FLOWS];
    struct flow_bucket buckets[PAGE_BUCKETS];
};
_Static_assert(sizeof(struct flow_page) / PAGE_FLOWS == 220, "the manual gives the size of a flow");

struct flow_config {
    __u32 table; // The serial number of the table that takes new flows.
    __u32 spare;
    __u64 hash_key[3];
    __u32 timeouts[16]; // Seconds of silence, by enum flow_phase.
    __u64 spare_words[8];
};

enum flow_table_slot {
    TABLE_OWN,      // The one that the programs were loaded with.
    TABLE_PREVIOUS, // The one before, during a resize.
};

// Constants that the agent sets before it loads the programs.
struct flow_table_sizes {
    __u32 serial;        // Of TABLE_OWN.
    __u32 pages[2];      // By enum flow_table_slot; 0 where there is none.
    __u32 slot_masks[2]; // The bits of an index slot that hold a place.
    __u32 imports_layout_1;
};

// Names a flow between the programs and the agent.
struct flow_name {
    struct flow_key original;
    __u32 created;
    __u32 spare;
};

// An open connection that has to go through conntrack from now on, from the programs to the agent.
struct handover {
    struct flow_name flow;
    struct flow_key tracked;    // As conntrack has seen it so far.
    struct flow_key original;   // As it is to reach conntrack.
    struct flow_key translated; // As it leaves the node.
};

enum sweep_task {
    SWEEP_TASK_CHECK_PODS = 1, // End the flows of pods that are gone.
    SWEEP_TASK_TRACK = 2,      // Give untracked flows their conntrack entries.
};

// The argument and the result of the programs that walk the tables. The agent runs one until it is done.
struct flow_walk {
    __u32 next_page; // Counting on through both tables. 0 at the start and at the end.
    __u32 tasks;     // enum sweep_task
    __u32 open;      // The flows that are left in the pages so far.
    __u32 half_open;
    __u32 closed;
    __u32 left_untracked; // Those that were to get a conntrack entry, and found no room.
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

enum fragment_fate {
    FATE_UNKNOWN, // Recorded by layout 1, which did not note the second either.
    FATE_PASSED,  // With the addresses that it came with.
    FATE_TRANSLATED,
    FATE_DROPPED,
};

// The ports of a first fragment, for those that follow it.
struct fragment {
    struct fragment_key key;
    __be16 source_port;
    __be16 destination_port;
    __u8 protocol;
    __u8 fate;    // enum fragment_fate
    __u16 second; // The low bits of the one in which it came.
};

// Shared by the datagrams with one hash (see packet/fragments.h and packet/lost.h).
struct datagram_notes {
    __u64 gaps;
    struct fragment_key lost_from; // A datagram that has lost an early fragment.
    __u32 lost_second;
    __u32 lost_start; // The lowest of those lost.
};

enum held_size {
    HELD_RINGS = 8,
    HELD_EGRESS_RINGS = 2, // Of those. With conntrack on, a node puts in order what it routes.
    HELD_RING_PIECES = 64,
    HELD_PIECE_BYTES = 1480, // What a fragment carries at the usual MTU. A longer one makes several pieces.
};

// Part of a datagram that waits for its first fragment (see send/reorder.h).
struct held_piece {
    struct fragment_key datagram;
    __u32 state;
    __u16 offset;
    __u16 length;
    __u8 protocol;
    __u8 more_fragments;
    __u8 replaces_fragment; // The fragment itself was dropped.
    __u8 spare[5];
    __u64 serial; // Its number in its ring, from 1. Whoever claims the piece sets this to 0.
    __u8 bytes[HELD_PIECE_BYTES];
};

struct held_ring {
    __u64 count; // Of the pieces that it has ever taken.
    struct held_piece pieces[HELD_RING_PIECES];
};

// Kept on a socket that was connected straight to a backend.
struct socket_origin {
    struct address frontend;
    struct address backend;
    __be16 frontend_port;
    __be16 backend_port;
    __u32 spare[3];
};
