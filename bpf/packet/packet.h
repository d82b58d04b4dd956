// The workspace: everything that the steps know about the current packet, and their scratch space.
#pragma once

#include "../lib/common.h"

#include <linux/if_ether.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#define PROTOCOL_ICMPV6 58

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_PSH 0x08
#define TCP_ACK 0x10

enum shape {
    SHAPE_WHOLE,
    SHAPE_FIRST_FRAGMENT,
    SHAPE_LATER_FRAGMENT, // The key has the ports of the first fragment.
    SHAPE_ICMP_ERROR,     // The key is that of a reply to the quoted packet.
    SHAPE_STRAY_FRAGMENT, // Its first fragment has not been seen.
    SHAPE_PORTLESS,
};

// A parsed IP header, including its extension headers and the ports that follow.
struct datagram {
    struct flow_key key;
    __u32 l3; // l3 and l4 are offsets in the frame.
    __u32 l4;
    __u32 length;
    __u32 fragment_id;
    __u16 fragment_offset; // In bytes.
    __u16 header_checksum;
    __u8 is_v6;
    __u8 is_fragment;
    __u8 more_fragments;
    __u8 routers_may_fragment;
    __u8 ttl;
    __u8 traffic_class;
    __u8 protocol;
};

struct tcp_header {
    __be16 source_port;
    __be16 destination_port;
    __be32 seq;
    __be32 ack;
    __u8 words; // The header's length in words, in the high four bits.
    __u8 flags;
    __be16 window;
    __u16 checksum;
    __be16 urgent;
};

struct udp_header {
    __be16 source_port;
    __be16 destination_port;
    __be16 length;
    __u16 checksum;
};

struct icmp_header {
    __u8 type;
    __u8 code;
    __u16 checksum;
    __be32 mtu;
};

struct fragment_header {
    __u8 next;
    __u8 reserved;
    __be16 offset;
    __be32 id;
};

struct macs {
    __u8 destination[ETH_ALEN];
    __u8 source[ETH_ALEN];
};

// How a packet relates to its flow. ROLE_FORWARD is a request from the client, and ROLE_REVERSE is a reply to
// be translated for the client. A flow through the stack also meets the hooks on the backend's side of
// netfilter: there a request is ROLE_SNAT and a reply is ROLE_SNAT_REVERSE.
enum flow_role {
    ROLE_NONE = 0,
    ROLE_FORWARD = 1,
    ROLE_REVERSE = 2,
    ROLE_SNAT = 4,
    ROLE_SNAT_REVERSE = 8,
};

// A flow's slot, and its status word as last read.
struct flow_handle {
    __u32 table; // enum flow_table_id
    __u32 slot;
    __u64 status;
};

// A count of a page's slots, from the point of view of a new flow's source (see table/allocate.h).
struct page_scan {
    __u32 unused; // Free slots and closed flows.
    __u32 held_by_source;
    __u32 held_by_group;
    __u32 kept_by_group; // Flows of the group's other sources that cannot be evicted.
    __u32 kept_by_others;
    __u32 weight;
    __u32 best_score;
    struct flow_handle best;
};

// A copy of a conntrack entry. Requests come from `client`, and leave from `source` to `backend`.
struct conntrack_entry {
    struct address client;
    struct address source;
    struct address backend;
    __be16 client_port;
    __be16 source_port;
    __be16 backend_port;
    __u8 has_hooks; // Conntrack and NAT are on for the entry's address family.
    __u8 has_ipsec; // The node has an IPsec policy.
    __u32 status;
    __u32 mark;
};

// The headers in front of a tunnelled packet. The padding aligns the IP header.
struct outer_v4 {
    __u16 padding;
    struct macs macs;
    __be16 type;
    struct iphdr ip;
    struct udp_header udp;
    struct tunnel_header header;
    __be32 backend;
};

struct outer_v6 {
    __u16 padding;
    struct macs macs;
    __be16 type;
    struct ipv6hdr ip;
    struct udp_header udp;
    struct tunnel_header header;
    struct address backend;
};

// What the tunnel's steps know about the packet.
struct tunnel {
    struct peer peer; // The node that the packet has come from or is going to.
    __u64 peer_jiffy;
    struct peer chosen;          // The backend's node, for a new flow.
    struct tunnel_header header; // As received, and later as it is to be sent.
    struct address backend;
    struct flow_key tuple; // Of the outer datagram to be sent.
    __u64 status_before;   // The flow's status before this packet, or 0 for a new flow.
    __u32 unsent_bytes;    // The payload of a UDP GSO packet that follows the datagram being sent.
    __u8 reaches_client;   // This node has a route to the source of the peer's request.
    __u8 is_checked;       // The request is to go through the stack first.
    union outer {
        struct outer_v4 v4;
        struct outer_v6 v6;
    } outer;
};

#define BUFFER_BYTES HELD_PIECE_BYTES
#define CACHED_DEVICES 16
// In nearly every packet, each header starts within this many bytes.
#define USUAL_HEADER_BYTES 128

// Kept from one packet to the next (see cpu_cache.h).
struct cpu_cache {
    __u64 jiffy;
    __u32 known;         // A bit for each valid entry of `devices`.
    __u32 yield_checked; // The second in which this CPU last ran check_yield.
    struct device devices[CACHED_DEVICES];
};

struct packet {
    struct datagram ip;
    struct device_link device;
    __u64 nanoseconds;
    __u32 now;
    __u32 tick;
    // SCTP is described in TCP's terms, with verification tags for sequence numbers.
    __u32 seq;
    __u32 ack;
    __u16 l4_checksum;
    __u8 tcp_flags;
    __u8 l4_header_length;
    __u8 shape; // enum shape
    __u8 is_icmp_error;
    __u8 is_retry;      // The packet is a repeated SYN that silent_backend did not answer.
    __u8 has_released;  // The packet has ended a closed flow that had the tuple `released`.
    __u8 is_rejected;   // The packet was reported as dropped or refused.
    __u8 has_waited;    // The packet was requeued to wait for a replay (see shortcut/tracking.h).
    __u8 own_conflicts; // How many of the source ports tried were held by the packet's own group.
    __u8 role;          // enum flow_role
    __u8 tunnel_kind;   // enum tunnel_kind, if the packet came through the tunnel.
    __u8 passage;       // enum passage
    __u64 service_id;   // The Service that a drop is counted against.

    struct flow_handle handle;
    struct flow flow;    // A copy of the packet's flow, or the flow being prepared for it.
    struct flow_key to;  // The tuple that the packet is rewritten to.
    __u64 bytes_before;  // The bytes in this direction of the flow before this packet.
    __u32 starts_second; // The packet is the flow's first in this second.
    struct next_hop hop;
    struct cpu_cache cpu_cache;

    // The remaining fields are set only by the steps that need them.
    struct flow_direction new_directions[2];
    __u32 first_state; // The enum flow_state that the prepared flow starts with.
    struct verdict_key verdict_key;
    struct page_scan scan;
    struct flow_key released;
    struct flow_key candidate; // The tuple being reserved. Other steps use it as scratch space.
    __u64 candidate_hash;
    struct flow_key candidate_reply;
    struct flow_handle conflict; // Another flow that has a tuple which this packet needs.
    struct flow_key other_side;  // Scratch: a related tuple, such as that of a reply.
    struct flow_key socket_tuple;
    struct flow_key imported[4]; // The keys of one flow of layout 1, by enum layout_1_role.
    struct flow_key reverse_path;
    struct fragment_key datagram; // The datagram that a fragment belongs to.
    enum fragment_fate fate;      // What happened to that datagram's first fragment.
    struct datagram quote;
    struct address error_sender;
    enum handshake icmp_result; // What an ICMP error means for a handshake.
    struct member_key silent_backend;
    struct conntrack_entry entry;
    struct flow_key entry_from; // A conntrack entry is to translate entry_from to entry_to.
    struct flow_key entry_to;
    struct decision decision;
    struct bpf_fib_lookup route;
    struct tunnel tunnel;
    __u8 buffer[BUFFER_BYTES] __attribute__((aligned(8)));
};

// A packet's state does not fit in the 512 bytes of BPF stack, so it lives in this map. A tc or XDP program
// keeps its CPU until it returns, so the hooks need only one workspace for each CPU. The programs in
// commands/ use a second one, because on Linux 6.1 a hook can interrupt them.
MAP(PERCPU_ARRAY, __u32, struct packet, 2, 0) workspace SEC(".maps");

// A tick is 134 ms. A cached next hop is valid until the end of its tick, which bounds how long a new rule
// can go unnoticed.
#define TICK_SHIFT 27
#define MOST_TICKS_IN_SECOND ((__u32)(NANOSECONDS >> TICK_SHIFT) + 1)

static __always_inline void set_time(struct packet *packet) {
    packet->nanoseconds = bpf_ktime_get_coarse_ns();
    packet->now = packet->nanoseconds / NANOSECONDS;
    packet->tick = packet->nanoseconds >> TICK_SHIFT;
}

static __always_inline struct packet *agent_workspace(void) {
    __u32 second = 1;
    struct packet *packet = bpf_map_lookup_elem(&workspace, &second);
    if (packet)
        set_time(packet);
    return packet;
}

static __always_inline bool has_ports(const struct packet *packet) {
    return packet->shape <= SHAPE_ICMP_ERROR;
}

static __always_inline bool has_l4_header(const struct packet *packet) {
    return packet->shape <= SHAPE_FIRST_FRAGMENT;
}

static __always_inline bool is_syn(const struct packet *packet) {
    return (packet->tcp_flags & (TCP_SYN | TCP_ACK | TCP_RST | TCP_FIN)) == TCP_SYN;
}

// Only a SYN or a UDP datagram opens a flow, so a connection that another proxy opened is never taken over.
static __always_inline bool may_open_flow(const struct packet *packet) {
    return has_l4_header(packet) && (packet->ip.key.protocol == IPPROTO_UDP || is_syn(packet));
}

static __always_inline __u32 l4_length(const struct packet *packet) {
    return packet->ip.length - (packet->ip.l4 - packet->ip.l3);
}

// For the steps that tc and XDP share; `in_xdp` is a constant at every call.
static __always_inline long load_bytes(void *context, bool in_xdp, __u32 offset, void *to, __u64 length) {
    return in_xdp ? bpf_xdp_load_bytes(context, offset, to, length)
                  : bpf_skb_load_bytes(context, offset, to, length);
}

// A direct pointer to `length` bytes at `offset` in the frame, or null if only a helper can reach them.
// `length` must be a constant.
static __always_inline void *header_at(void *context, bool in_xdp, __u64 offset, __u32 length) {
    const struct xdp_md *frame = context;
    const struct __sk_buff *skb = context;
    OPAQUE(offset);
    if (offset > USUAL_HEADER_BYTES)
        return NULL;
    __u8 *start = (__u8 *)(long)(in_xdp ? frame->data : skb->data) + offset;
    return start + length <= (__u8 *)(long)(in_xdp ? frame->data_end : skb->data_end) ? start : NULL;
}

// Like load_bytes for a constant length, but usually without a helper call.
static __always_inline long load_header(void *context, bool in_xdp, __u32 offset, void *to, __u32 length) {
    const void *header = header_at(context, in_xdp, offset, length);
    if (!header)
        return load_bytes(context, in_xdp, offset, to, length);
    __builtin_memcpy(__builtin_assume_aligned(to, 4), __builtin_assume_aligned(header, 4), length);
    return 0;
}
