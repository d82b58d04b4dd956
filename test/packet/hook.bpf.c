// A test run can neither set nor report tc_index, where one hook leaves its tag for the next. This runs a
// hook with the tag taken from cb[0], and puts the tag that the hook left back there.
#include <linux/bpf.h>
#include <linux/if_packet.h>

#include <bpf/bpf_helpers.h>

struct {
    __uint(type, BPF_MAP_TYPE_PROG_ARRAY);
    __type(key, __u32);
    __type(value, __u32);
    __uint(max_entries, 2);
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

char LICENSE[] SEC("license") = "Dual MIT/GPL";
