// The far end of the packet-rate benchmark: counts UDP and drops it, as cheaply as can be.
#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

#define FLOOD_FRAME_BYTES 60
#define PROTOCOL_OFFSET 23
#define UDP 17

__u64 received;

SEC("xdp")
int sink(struct xdp_md *frame) {
    const __u8 *bytes = (void *)(long)frame->data;
    if (bytes + FLOOD_FRAME_BYTES > (__u8 *)(long)frame->data_end || bytes[PROTOCOL_OFFSET] != UDP)
        return XDP_PASS;
    received++;
    return XDP_DROP;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
