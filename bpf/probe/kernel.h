// The fields of the kernel's own structs that the tracepoint programs read. libbpf finds their offsets in the
// running kernel's BTF.
#pragma once

#include <linux/types.h>

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct net {
    __u64 net_cookie;
};

struct net_device {
    int ifindex;
    struct {
        struct net *net;
    } nd_net;
};

struct dst_entry {
    struct net_device *dev;
};

// NOLINTBEGIN(bugprone-reserved-identifier)
struct sk_buff {
    struct net_device *dev;
    unsigned long _skb_refdst; // The attached route, with a flag in the lowest bit.
    unsigned long _nfct;       // The conntrack entry, with enum ip_conntrack_info in the low three bits.
    int skb_iif;
    __u32 mark;
    __be16 protocol;
    __u16 network_header;
    __u32 tail;
    unsigned char *head;
    unsigned char *data;
};
// NOLINTEND(bugprone-reserved-identifier)

#pragma clang attribute pop

// The numbers differ between kernels, so only the type's id is used.
enum skb_drop_reason { SKB_NOT_DROPPED_YET };
