// What one hook tells the next about a packet. The word used is tc_index, which netfilter and routing ignore,
// so every bit of the packet mark stays the CNI's. The next hook clears it, before any encapsulation.
#pragma once

#include "../lib/common.h"

#define TAG_MASK 0xff00

enum tag {
    TAG_NONE = 0,
    TAG_SENT = 0xee00,             // Finished; the egress hook leaves it alone.
    TAG_RECEIVED,                  // Finished; the ingress hook leaves it alone.
    TAG_UNMATCHED,                 // The ingress hook found no frontend for it.
    TAG_TRANSLATED,                // The ingress hook chose its backend, or left it to netfilter.
    TAG_SAMPLE,                    // As TAG_TRANSLATED, and a verdict waits for it.
    TAG_REPLAY,                    // Made up for conntrack (see shortcut/replay.h). The egress hook drops it.
    TAG_REPLAY_END,                // It follows a replay.
    TAG_ROUTED_END,                // It follows a routed one.
    TAG_WAITED,                    // It has waited in the backlog for a replay.
    TAG_RELAY,                     // Finished but for its route; lo's ingress hook sends it on.
    TAG_OVERLAP = TAG_SENT + 0x3f, // A copy of a fragment, to overlap those that came early.
    TAG_FIRST_HELD = TAG_SENT + 0x40,  // Plus n: a copy of a fragment, to become the nth held piece.
    TAG_FIRST_PIECE = TAG_SENT + 0x80, // Plus n: as TAG_RELAY, after cutting out the nth fragment.
};

// In assembly, or the compiler may keep a pointer to the field, which the verifier does not allow.
static __always_inline void set_tag(struct __sk_buff *skb, __u32 tag) {
    asm volatile("*(u32 *)(%0 + %1) = %2"
                 :
                 : "r"(skb), "i"(offsetof(struct __sk_buff, tc_index)), "r"((__u64)tag)
                 : "memory");
}

static __always_inline enum tag take_tag(struct __sk_buff *skb) {
    __u32 tag = skb->tc_index;
    if ((tag & TAG_MASK) != TAG_SENT)
        return TAG_NONE;
    set_tag(skb, TAG_NONE);
    return tag;
}
