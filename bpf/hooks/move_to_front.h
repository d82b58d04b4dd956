// Moving a hook to the front of its chain, ahead of another tool's program, while packets flow.
//
// The kernel cannot reorder a chain, so for a moment the hook has two attachment points, and each packet must
// run it exactly once. Each point holds a small program that tail-calls the hook. The rear program does so
// only if the front program has not. src/node/hooks/move-to-front.ts has the steps.
#pragma once

#include <linux/bpf.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_helpers.h>

struct {
    __uint(type, BPF_MAP_TYPE_PROG_ARRAY);
    __type(key, __u32);
    __type(value, __u32);
    __uint(max_entries, 1);
} overtake_hook SEC(".maps");

// Whether the front program has run for the current packet. A per-CPU flag is enough, because a chain runs to
// its end on one CPU.
struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __type(key, __u32);
    __type(value, __u64);
    __uint(max_entries, 1);
} overtake_met SEC(".maps");

SEC("tc")
int overtake_front(struct __sk_buff *skb) {
    __u32 first = 0;
    __u64 *met = bpf_map_lookup_elem(&overtake_met, &first);
    if (met)
        *met = 1;
    bpf_tail_call(skb, &overtake_hook, 0);
    return TC_ACT_UNSPEC;
}

SEC("tc")
int overtake_behind(struct __sk_buff *skb) {
    __u32 first = 0;
    __u64 *met = bpf_map_lookup_elem(&overtake_met, &first);
    // Clear the flag each time, because the front program disappears if the agent dies before pinning it.
    if (met && *met)
        *met = 0;
    else
        bpf_tail_call(skb, &overtake_hook, 0);
    return TC_ACT_UNSPEC;
}
