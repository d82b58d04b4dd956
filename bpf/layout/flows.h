// What the programs remember of each flow and of each fragmented datagram.
#pragma once

#include "address.h"

enum side {
    SIDE_INGRESS,
    SIDE_EGRESS,
};

// A packet's tuple, and the side (ingress or egress) of the hook that sees it.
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
    PATH_ASIDE,   // Given another source port on the way out, and otherwise unchanged.
    PATH_TUNNEL,  // Carried unchanged to the backend's node, which translates it.
};

// A flow has up to three tuples, and each is in the index while its FLOW_HAS_ flag is set:
//
//   original     client:client_port          to frontend:frontend_port
//   inner        client:inner_port           to backend:backend_port, as netfilter sees it
//   masquerade   masquerade:masquerade_port  to backend:backend_port
//
// One index entry serves both directions and both sides, so a flow can change its path without being indexed
// again.
enum flow_flag {
    FLOW_HAS_ORIGINAL = 1,
    FLOW_HAS_INNER = 2,
    FLOW_HAS_MASQUERADE = 4,
    FLOW_MASQUERADES = 8, // On PATH_STACK, the masquerade tuple is added only at the outgoing device.
    FLOW_TO_NODE = 16,    // The backend is an address of this node.
    FLOW_BOUND = 32,      // The node's socket is bound to a device, and gets replies only by return_ifindex.
    FLOW_COUNTED = 64,    // The flow is counted in its member's `connections`.
    FLOW_SIDELINES = 128, // The frontend sidelines silent backends (see flow/sideline.h).
    FLOW_SECOND_CHOICE = 256, // The flow replaces one whose backend did not answer.
    // The node's flow has its socket's tuple instead of an inner tuple (see flow/rebind.h).
    FLOW_HAS_SOCKET = 512,
    FLOW_BORROWS_SOURCE = 1024, // The outgoing device had no address, so another device's is used.
    FLOW_VIA_CONNTRACK = 2048,  // Conntrack translates the flow, not tc (see via_conntrack/).
    FLOW_HAIRPIN = 4096,        // From a pod to itself, through the stack and masqueraded.
    FLOW_UNHOOKED = 8192,       // On PATH_NODE, but from a pod that had no hook.
    FLOW_BY_ROOT = 16384,       // From a socket of user 0 on the node.
    FLOW_MOVING = 32768,        // The agent has been asked to hand the flow over to conntrack.
    // Conntrack lost the flow's entry, and no request has passed the firewall with the new entry yet.
    FLOW_AWAITS_FIREWALL = 65536,
    FLOW_MAYBE_UNHOOKED = 131072, // Imported from layout 1, which treated a pod without a hook as the node.
    // The flow's trip through netfilter may yield a cached verdict (see shortcut/sample.h).
    FLOW_SAMPLE = 262144,
    FLOW_REPLAYED = 524288,        // The flow is untracked, and its handshake is being replayed to conntrack.
    FLOW_LATER_REQUESTS = 1048576, // The cached verdict also covers UDP requests that follow a reply.
    FLOW_PROBE = 2097152,          // Opened by `veer probe`, so it says nothing about its Service or backend.
    FLOW_KEEPS_REPLIES = 4194304, // The probe borrowed an outside client's address, so no reply may go there.
    FLOW_SETTLED = 16777216,      // The handshake was counted without a reply (see table/handshake.h).
    // The flow crosses the tunnel, and `masquerade` is the address of the node at the other end. On
    // PATH_TUNNEL this is the entry node, and otherwise the backend's node.
    FLOW_TUNNELLED = 33554432,
    FLOW_DIRECT_RETURN = 67108864, // The backend's node sends the replies straight to the client.
    FLOW_MOVABLE = 134217728,      // Another entry node would choose the same backend.
    FLOW_DECLINED = 268435456,     // Masqueraded, because the backend's node declined it.
    FLOW_BY_NODE_PORT = 536870912, // On PATH_TUNNEL, the frontend is a node port.
};

// A flow's addresses, ports and path. They change only under the flow's lock.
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
    __u32 return_ifindex; // The device of the first request, or 0 if replies need no steering.
};

// A cached next hop: where one direction's packets may be sent without a route lookup, and their greatest
// length.
struct next_hop {
    __u8 macs[12];
    __u32 ifindex;
    __u16 length;
    __u8 dscp;
    __u8 into_pod;
    __u32 stamp; // The tick in which the hop was cached, plus a checksum (see send/next_hop.h).
} __attribute__((aligned(8)));

enum direction {
    DIRECTION_REQUESTS,
    DIRECTION_REPLIES,
};

enum expected_device {
    EXPECTED_POD = 1 << 30, // A flag on an ifindex: that device is a pod's veth.
};

// The state of one direction of a flow. Packets write it without the flow's lock, so each field is either one
// independent word or carries a checksum.
struct flow_direction {
    __u64 bytes;
    __u32 bytes_reported; // The low half of `bytes` when they were last added to the Service's counters.
    __u32 expected;       // The ifindex that this direction's packets come in by, with enum expected_device.
    // The meaning depends on the flow:
    //
    // - TCP: the sequence number of the client's SYN, and later the number after this end's FIN.
    // - UDP requests: the epoch in which the backend was last checked.
    // - Replies via conntrack, before the first reply: not 0 once a request has passed the firewall.
    // - Untracked TCP: the sequence number after all that this end has sent.
    // - Untracked replies, before the first reply: the packet mark to set on requests.
    __u32 seq;
    // What this end last acknowledged. For requests, before the first reply: the microsecond in which the
    // flow opened, or 0.
    __u32 ack;
    struct next_hop hop;
};

struct flow_record {
    struct flow flow;
    struct flow_direction directions[2];
};

// Each phase has its own timeout. The order matters: the phases up to TIME_WAIT are closed, and are reused
// first when the table is full. The phases from UDP_STREAM on are never evicted.
enum flow_phase {
    PHASE_FREE,
    PHASE_RESET,
    PHASE_CUT, // Reset by veer, because the drain deadline passed.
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
    STATE_MAYBE_RESET = 0x800, // A reset was seen, but the peer may have ignored it.
    STATE_OFFERED = 0x1000,    // The flow was offered for a shortcut, and the agent has answered.
    STATE_SHORTCUT = 0x2000,   // With STATE_OFFERED, the shortcut was granted. Alone, the flow is untracked.
};

// A flow's status is one word, so that one compare-and-swap changes all of it. From the low bit up, it holds
// the phase, the state flags, a version that each locking raises, the source, and the second of the last
// packet.
enum status_field {
    STATUS_PHASE_MASK = 0xf,
    STATUS_VERSION_SHIFT = 14,
    STATUS_SOURCE_SHIFT = 22,
    STATUS_SECOND_SHIFT = 38,
    // A source is the low bits of a pod's ifindex, 1 for the node, or this bit plus a hash of an outside
    // address.
    STATUS_SOURCE_OUTSIDE = 0x8000,
};

enum page_size {
    PAGE_FLOWS = 16,
    PAGE_BUCKETS = 5,
    PAGE_BUCKET_ENTRIES = 15,
};

// One cache line of the index. An index entry has a flow's slot number in its low bits, and part of a tuple's
// hash in the rest.
struct flow_bucket {
    __u32 entries[PAGE_BUCKET_ENTRIES];
    __u32 overflow; // How many tuples found this bucket full and went on to another.
};

// The flow table is an array of pages. A flow's slot number is its page number times PAGE_FLOWS, plus its
// index in the page.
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
    __u32 timeouts[16]; // How many seconds a flow may be idle, by enum flow_phase.
    __u64 spare_words[8];
};

enum flow_table_id {
    TABLE_OWN,      // The table that the programs were loaded with.
    TABLE_PREVIOUS, // The table that is being emptied, during a resize.
};

// Constants that the agent sets before it loads the programs.
struct flow_table_sizes {
    __u32 serial;        // The serial number of TABLE_OWN.
    __u32 pages[2];      // By enum flow_table_id; 0 where there is none.
    __u32 slot_masks[2]; // The bits of an index entry that hold the slot number.
    __u32 imports_layout_1;
};

// Identifies a flow in messages between the programs and the agent.
struct flow_name {
    struct flow_key original;
    __u32 created;
    __u32 spare;
};

// The programs' request to the agent to move an open connection into conntrack.
struct handover {
    struct flow_name flow;
    struct flow_key tracked;    // The tuple that conntrack has seen so far.
    struct flow_key original;   // The tuple with which requests will reach conntrack.
    struct flow_key translated; // The tuple with which requests leave the node.
};

enum sweep_task {
    SWEEP_TASK_CHECK_PODS = 1, // End the flows of pods that are gone.
    SWEEP_TASK_TRACK = 2,      // Give untracked flows their conntrack entries.
};

// The argument and the result of the programs that walk the tables. The agent runs such a program repeatedly
// until next_page is 0 again.
struct flow_walk {
    __u32 next_page; // Numbered through both tables. 0 at the start and at the end.
    __u32 tasks;     // enum sweep_task
    __u32 open;      // The flows that remain in the pages visited so far.
    __u32 half_open;
    __u32 closed;
    __u32 left_untracked; // The flows whose conntrack entry could not be made for lack of capacity.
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
    FATE_UNKNOWN, // Recorded by layout 1, which did not set `second` either.
    FATE_PASSED,  // Passed on with its addresses unchanged.
    FATE_TRANSLATED,
    FATE_DROPPED,
};

// The record of a first fragment, which gives the later fragments their ports.
struct fragment {
    struct fragment_key key;
    __be16 source_port;
    __be16 destination_port;
    __u8 protocol;
    __u8 fate;    // enum fragment_fate
    __u16 second; // The low bits of the second in which the first fragment came.
};

// Shared by all datagrams with the same hash (see packet/fragments.h and packet/lost.h).
struct datagram_notes {
    __u64 gaps;
    struct fragment_key lost_from; // A datagram that has lost an early fragment.
    __u32 lost_second;
    __u32 lost_start; // The start of the lowest fragment that was lost.
};

enum held_size {
    HELD_RINGS = 8,
    // Part of HELD_RINGS. Egress needs few: with conntrack on, the node reassembles the datagrams that it
    // routes, and sends their fragments in order.
    HELD_EGRESS_RINGS = 2,
    HELD_RING_PIECES = 64,
    HELD_PIECE_BYTES = 1480, // A fragment's payload at the usual MTU. A longer fragment takes several pieces.
};

// The payload of an early fragment, or part of it, that waits for the first fragment (see send/reorder.h).
struct held_piece {
    struct fragment_key datagram;
    __u32 state;
    __u16 offset;
    __u16 length;
    __u8 protocol;
    __u8 more_fragments;
    __u8 replaces_fragment; // The fragment itself was dropped.
    __u8 spare[5];
    __u64 serial; // The piece's number in its ring, from 1. The CPU that takes the piece sets it to 0.
    __u8 bytes[HELD_PIECE_BYTES];
};

struct held_ring {
    __u64 count; // How many pieces have ever been added.
    struct held_piece pieces[HELD_RING_PIECES];
};

// Stored on a socket that a socket hook connected straight to a backend.
struct socket_origin {
    struct address frontend;
    struct address backend;
    __be16 frontend_port;
    __be16 backend_port;
    __u32 is_claimed; // Its handshake is being counted, or has been.
    __u64 service_id; // 0 if an older version connected the socket.
};

// The first SYN of such a socket, while it waits for a reply (see steps/socket_handshake.h).
struct socket_syn {
    __u64 tag;        // A hash of its tuple, or 0 in a free slot.
    struct flow flow; // Only the fields that its result is counted by.
    __u32 start;      // In microseconds.
    __u32 seq;
};
