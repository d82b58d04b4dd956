// Tags, by which one hook tells the next about a packet. They are stored in tc_index, which netfilter and
// routing ignore, so that every bit of the packet mark stays the CNI's. The next hook clears the tag, before
// any encapsulation.
#pragma once

enum tag {
    TAG_NONE = 0,
    TAG_SENT = 0xee00, // Finished; the egress hook leaves it alone.
    TAG_RECEIVED,      // Finished; the ingress hook leaves it alone.
    TAG_UNMATCHED,     // The ingress hook found no frontend for the packet.
    TAG_TRANSLATED,    // The ingress hook chose a backend, or left the packet to netfilter.
    TAG_SAMPLE,        // As TAG_TRANSLATED, and a verdict waits for this packet.
    TAG_REPLAY,        // A synthetic packet for conntrack (see shortcut/replay.h). The egress hook drops it.
    TAG_REPLAY_END,    // The segment that follows a replay.
    TAG_ROUTED_END,    // The segment that follows a routed replay.
    TAG_WAITED,        // The packet was requeued in the backlog, to wait for a replay.
    TAG_RELAY,         // Finished except for routing, which lo's ingress hook does.
    TAG_TRIM,          // As TAG_RELAY, after trimming the frame (see tunnel/pieces.h).
    TAG_COPY,          // A clone of a reply, for the flow's entry node (see tunnel/replies.h).
    TAG_REROUTED,      // A peer's request, moved to the uplink that leads to its client.
    TAG_DECLINED,      // A request that the backend's node sent back.
    TAG_CHECKED = TAG_SENT + 0x20,     // Plus TCP flags: a request for the tunnel (see tunnel/firewall.h).
    TAG_OVERLAP = TAG_SENT + 0x3f,     // A clone of a fragment, to overlap the early fragments.
    TAG_FIRST_HELD = TAG_SENT + 0x40,  // Plus n: a clone of a fragment, to become the nth held piece.
    TAG_FIRST_PIECE = TAG_SENT + 0x80, // Plus n: as TAG_RELAY, after cutting out the nth fragment.
};
