#pragma once

#include <linux/bpf.h>
#include <linux/types.h>

// An IPv4 or IPv6 address, so that both families share every map and step. IPv4 is stored v4-mapped
// (::ffff:a.b.c.d).
struct address {
    union {
        __be32 words[4];
        __u64 halves[2];
    };
};
