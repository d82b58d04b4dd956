// Adds up the CPU time that one network namespace spends on the packets that it receives. A veth hands a
// packet over by the backlog, so a namespace's work on it lasts until the CPU takes the next one or leaves
// the softirq.
#include "lib/map.h"
#include "probe/kernel.h"

#include <bpf/bpf_core_read.h>

MAP(ARRAY, __u32, __u64, 1, 0) watched_netns SEC(".maps");
MAP(ARRAY, __u32, __u64, 1, 0) nanoseconds SEC(".maps");
MAP(PERCPU_ARRAY, __u32, __u64, 1, 0) started SEC(".maps");

static __always_inline void switch_to(__u64 netns) {
    const __u64 *watched = only_entry(&watched_netns);
    __u64 *total = only_entry(&nanoseconds);
    __u64 *start = only_entry(&started);
    if (!watched || !total || !start)
        return;
    if (*start)
        __sync_fetch_and_add(total, bpf_ktime_get_ns() - *start);
    *start = netns == *watched ? bpf_ktime_get_ns() : 0;
}

SEC("raw_tp")
int netif_receive_skb(const struct sk_buff **arguments) {
    const struct sk_buff *skb = arguments[0];
    switch_to(BPF_CORE_READ(skb, dev, nd_net.net, net_cookie));
    return 0;
}

SEC("raw_tp")
int softirq_exit(void) {
    switch_to(0);
    return 0;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
