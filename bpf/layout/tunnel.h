// The tunnel between nodes: its header on the wire, and what the agent tells the programs about the other
// nodes. bpf/tunnel/header.h says how the tunnel works.
#pragma once

#include "address.h"

enum tunnel_limit {
    TUNNEL_MAGIC = 0x7601,    // "v" and the version. Another version must use another number.
    TUNNEL_PEERS = 16384,     // A node is one peer for each family.
    TUNNEL_FRONT_BYTES = 512, // By how much a packet may be too long for the tunnel.
    TUNNEL_FRONTS = 256,
};

enum tunnel_kind {
    TUNNEL_KIND_NONE,
    TUNNEL_KIND_REQUEST,  // A client's packet, as the client sent it.
    TUNNEL_KIND_REPLY,    // A packet for the client, as the client will receive it.
    TUNNEL_KIND_NOTICE,   // The headers of a reply that went straight to the client.
    TUNNEL_KIND_DECLINED, // A flow's first request, sent back to be masqueraded.
    TUNNEL_KIND_FRONT,    // The first bytes of a packet that is too long. The rest follows.
    // The remaining kinds carry no packet. They pass the firewall, between the agents' sockets.
    TUNNEL_KIND_HELLO,
    TUNNEL_KIND_ANSWER,
    // A hello that the programs sent back, otherwise unchanged, because no socket has the tunnel's port.
    TUNNEL_KIND_ECHO,
};

enum tunnel_flag {
    TUNNEL_FLAG_HAS_FRONT = 1, // The packet's first bytes came before, with the same `id`.
    // Set on requests.
    TUNNEL_FLAG_DIRECT_RETURN = 2,
    TUNNEL_FLAG_MOVABLE = 4,
    TUNNEL_FLAG_PROBE = 8,
    TUNNEL_FLAG_WANTS_NOTICE = 16, // The entry node has not seen the connection established.
    TUNNEL_FLAG_NODE_PORT = 32,
    // Set on replies and notices.
    TUNNEL_FLAG_ESTABLISHED = 64,
    TUNNEL_FLAG_CLIENT_CLOSED = 128, // The backend has acknowledged the client's FIN.
};

// Follows the UDP header. In the kinds that carry a packet, the backend's address comes next, in 4 or 16
// bytes, and then the packet, which has the same family as the outer header.
struct tunnel_header {
    __be16 magic;
    __u8 kind;  // enum tunnel_kind
    __u8 flags; // enum tunnel_flag
    __be16 backend_port;
    __be16 id;
    __u8 token[8];
};

struct peer_key {
    struct address address;
    __u64 spare;
};

// Another Node, at its first address of one family.
struct peer {
    struct peer_key key;
    __u8 token[8]; // Derived from both Nodes, and the same in both directions.
    // New flows may go to the peer before this second. The agent renews it while the peer answers.
    __u32 usable_until;
    __u16 mtu;   // The longest IP packet that is known to reach the peer, or 0.
    __be16 port; // Where the peer last answered, or 0.
};

// The key of a trie, which takes no memory while it is empty.
struct peer_name {
    __u32 prefix_length; // Always all the bits that follow.
    __u32 spare;
    __u32 node; // The id that members have (see enum member_field).
    __u32 is_v6;
};

struct peer_address {
    struct peer_name key;
    struct address address;
};

// Holds the first bytes of a packet until the rest arrives (see tunnel/pieces.h).
struct tunnel_front {
    __u64 owner; // Identifies the packet. 0 in a free slot.
    __u32 second;
    __u32 length;
    __u8 bytes[TUNNEL_FRONT_BYTES];
};
