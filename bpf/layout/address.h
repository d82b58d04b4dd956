#pragma once

#include <linux/bpf.h>
#include <linux/types.h>

// Either family, so that both share every map and step. IPv4 is v4-mapped (::ffff:a.b.c.d).
struct address {
    union {
        __be32 words[4];
        __u64 halves[2];
    };
};
