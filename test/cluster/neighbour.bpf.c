// Programs that stand for another tool's, and for veer's in the tests of attaching.
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __type(key, __u32);
    __type(value, __u64);
    __uint(max_entries, 1);
} seen SEC(".maps");

static void count_packet(void) {
    const __u32 zero = 0;
    __u64 *packets = bpf_map_lookup_elem(&seen, &zero);
    if (packets)
        __sync_fetch_and_add(packets, 1);
}

#define PROGRAM(section, name, verdict)                                                                      \
    SEC(section) int name(void *context __attribute__((unused))) {                                           \
        count_packet();                                                                                      \
        return verdict;                                                                                      \
    }

PROGRAM("tc", ingress, TC_ACT_UNSPEC)
PROGRAM("tc", egress, TC_ACT_UNSPEC)
PROGRAM("xdp", xdp_ingress, XDP_PASS)
PROGRAM("cgroup/connect4", connect4, 1)
PROGRAM("cgroup/connect6", connect6, 1)
PROGRAM("cgroup/getpeername4", getpeername4, 1)
PROGRAM("cgroup/getpeername6", getpeername6, 1)

// A switch that gives every frame a priority: a tag with the VLAN id 0.
SEC("tc")
int add_priority(struct __sk_buff *skb) {
    const __u16 priority = 5 << 13;
    if (!skb->vlan_present && !bpf_skb_vlan_push(skb, bpf_htons(ETH_P_8021Q), priority))
        count_packet();
    return TC_ACT_UNSPEC;
}

// A link that has no use for tags.
SEC("tc")
int refuse_tags(struct __sk_buff *skb) {
    return skb->vlan_present ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}
