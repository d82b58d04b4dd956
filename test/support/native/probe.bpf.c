// Small programs of every kind that the addon handles.
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

const volatile int verdict = -1;

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u64);
} runs_of_every_program SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 65536);
} records SEC(".maps");

static __always_inline void count(__u64 step) {
    __u32 slot = 0;
    __u64 *runs = bpf_map_lookup_elem(&runs_of_every_program, &slot);
    if (runs)
        __sync_fetch_and_add(runs, step);
}

SEC("tc") int count_one(struct __sk_buff *skb) {
    count(1);
    return verdict;
}

SEC("tc") int count_thousand(struct __sk_buff *skb) {
    count(1000);
    return verdict;
}

SEC("tc") int grow_and_mark(struct __sk_buff *skb) {
    skb->mark += 1;
    return (int)bpf_skb_change_tail(skb, skb->len + 10, 0);
}

SEC("tc") int emit_length(struct __sk_buff *skb) {
    __u32 length = skb->len;
    return (int)bpf_ringbuf_output(&records, &length, sizeof length, 0);
}

// The verifier refuses this one.
SEC("?tc") int read_unchecked(struct __sk_buff *skb) {
    return *(__u8 *)(long)skb->data;
}

SEC("xdp") int xdp_pass(struct xdp_md *context) {
    return XDP_PASS;
}

SEC("syscall") int double_word(__u32 *word) {
    *word *= 2;
    return 7;
}

SEC("cgroup/connect4") int refuse_connect(struct bpf_sock_addr *context) {
    return 0;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
