// A test run can neither set nor report tc_index, where one hook leaves its tag for the next. This runs a
// hook with the tag taken from cb[0], and puts the tag that the hook left back there.
#include "layout/decision.h"

#include <linux/if_packet.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

struct {
    __uint(type, BPF_MAP_TYPE_PROG_ARRAY);
    __type(key, __u32);
    __type(value, __u32);
    __uint(max_entries, 3);
} hooks SEC(".maps");

// A tail call from a function returns to that function's caller.
__noinline int call_hook(struct __sk_buff *skb) {
    bpf_tail_call(skb, &hooks, skb->cb[1]);
    return (int)skb->cb[2];
}

SEC("tc")
int run_hook(struct __sk_buff *skb) {
    skb->tc_index = skb->cb[0];
    if (skb->cb[3]) // No link header, so the test run made the type up from the IP header.
        bpf_skb_change_type(skb, PACKET_HOST);
    int verdict = call_hook(skb);
    skb->cb[0] = skb->tc_index;
    return verdict;
}

struct tally {
    __u64 asked;
    __u64 missed;
    __u64 wrong;
};

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __type(key, __u32);
    __type(value, struct tally);
    __uint(max_entries, 1);
} tallies SEC(".maps");

// Runs `explain` and checks its decision in the kernel, because a repeated test run returns only the last
// one. Each decision must be a backend on the port in cb[0].
SEC("tc")
int check_decision(struct __sk_buff *skb) {
    __u8 outcome;
    __be16 port;
    __u32 first = 0;
    struct tally *tally = bpf_map_lookup_elem(&tallies, &first);
    if (!tally || call_hook(skb) ||
        bpf_skb_load_bytes(skb, offsetof(struct decision, outcome), &outcome, sizeof(outcome)) ||
        bpf_skb_load_bytes(skb, offsetof(struct decision, backend.port), &port, sizeof(port)))
        return -1;
    tally->asked++;
    if (outcome != OUTCOME_TRANSLATE)
        tally->missed++;
    else if (bpf_ntohs(port) != skb->cb[0])
        tally->wrong++;
    return 0;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
