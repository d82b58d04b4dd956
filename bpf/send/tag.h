// Reading and writing a packet's tag (see layout/tags.h).
#pragma once

#include "../layout/tags.h"

#include <linux/bpf.h>
#include <stddef.h>

#include <bpf/bpf_helpers.h>

#define TAG_MASK 0xff00

// This is assembly because the compiler might otherwise keep a pointer to the field, which the verifier does
// not allow.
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
