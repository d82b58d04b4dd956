// `veer probe` runs this program on a frame to make the frame arrive at a device, as if the pod or the
// network behind that device had sent it. That needs neither the pod's namespace nor a raw socket.
#pragma once

#include "../layout/probe.h"
#include "../lib/map.h"
#include "../send/tag.h"

#include <linux/errno.h>
#include <linux/if_ether.h>

MAP(ARRAY, __u32, struct injection, 1, 0) injection SEC(".maps");

SEC("tc")
int inject_frame(struct __sk_buff *skb) {
    const struct injection *wanted = only_entry(&injection);
    if (!wanted)
        return -ENOENT;
    long error = wanted->length > skb->len ? bpf_skb_change_tail(skb, wanted->length, 0) : 0;
    set_tag(skb, wanted->tag);
    // A test run ignores a redirect verdict, but this helper sends at once.
    if (!error)
        error = bpf_clone_redirect(skb, wanted->ifindex, BPF_F_INGRESS);
    // The kernel now frees the original, which would look like a drop if it still had an IP version.
    __u8 zero = 0;
    bpf_skb_store_bytes(skb, ETH_HLEN, &zero, sizeof(zero), 0);
    return (int)error;
}
