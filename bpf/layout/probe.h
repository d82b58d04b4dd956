// What `veer probe` tells the hooks and its own programs, and the records that it receives.
//
// Each packet of a probe carries a mark: the probe's random ticket plus the number of the attempt. The mark
// is a SYN's sequence number, the last four bytes of a UDP datagram, or an echo request's id and sequence
// number.
#pragma once

#include "flows.h"

enum probe_limit {
    PROBE_BACKENDS = 32, // An attempt goes to the backend with its number modulo this.
    PROBE_ATTEMPTS = 4096,
    PROBE_MAGIC = 0x76656572, // "veer", which comes before the mark in a datagram.
};

struct probe_backend {
    struct address address;
    __be16 port;
    __u8 spare[6];
};

// Makes the hooks give each of a probe's flows the backend that its mark names (see steps/probe.h).
struct probe_steering {
    __u32 until; // The second in which the steering ends, even if the probe was killed.
    __u32 ticket;
    struct address client; // Not compared for the node, whose source the CNI may have changed.
    struct address frontend;
    __be16 port;
    __u8 protocol;
    __u8 arrival; // enum arrival
    __u32 spare;
    struct probe_backend backends[PROBE_BACKENDS];
};

// The last packet that the hooks rejected on a CPU. It tells a probe why veer dropped its packet.
struct last_drop {
    __u32 serial;
    __u32 reason; // enum drop_reason
};

struct probe_watch {
    __u64 netns_cookie;
    __u32 ticket;
    __u32 spare;
};

// How the frame that `inject_frame` is given enters the node.
struct injection {
    __u32 ifindex;
    __u32 length; // The frame is padded with zeros to this length, because a test run takes less than a page.
    __u32 tag;    // enum tag
    __u32 spare;
};

enum probe_event {
    PROBE_EVENT_RECEIVED,
    PROBE_EVENT_SENT,
    PROBE_EVENT_DROPPED,
};

enum probe_packet {
    PROBE_PACKET_NONE,
    PROBE_PACKET_REQUEST,
    PROBE_PACKET_REPLY,
    PROBE_PACKET_RESET,
    PROBE_PACKET_ERROR,
};

enum probe_tunnel {
    PROBE_TUNNEL_NONE,
    PROBE_TUNNEL_VXLAN,
    PROBE_TUNNEL_GENEVE,
    PROBE_TUNNEL_IPIP,
    PROBE_TUNNEL_VEER,
};

struct probe_record {
    __u64 nanoseconds;
    __u32 attempt;
    __u8 event;      // enum probe_event
    __u8 packet;     // enum probe_packet
    __u8 tunnel;     // enum probe_tunnel
    __u8 is_foreign; // The event is from another network namespace, such as a pod's.
    struct flow_key key;
    struct flow_key outer; // The tunnel's header, or else the same as `key`.
    __u32 ifindex;
    __u8 transport[60]; // The packet from its transport header on.
    __u8 tunnel_kind;   // enum tunnel_kind, if the packet is in veer's own tunnel.
    __u8 spare_bytes[7];

    // The remaining fields are set only for a drop.
    __u32 in_ifindex;  // 0 for a packet that the node has made or encapsulated.
    __u32 out_ifindex; // 0 until the packet has been routed.
    __u32 mark;
    __u8 conntrack;   // The kernel's enum ip_conntrack_info plus 1, or 0 for an invalid packet.
    __u8 veer_reason; // enum drop_reason
    __u8 has_device;  // Otherwise the node has just made the packet, and `ifindex` is its route's.
    __u8 spare;
    __u8 reason[64];
    __u8 function[64];
};
