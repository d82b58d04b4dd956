// Tracepoint programs that record where a probe's packets are received, sent and dropped. They only read, and
// are attached only while a probe runs.
#pragma once

#include "../layout/probe.h"
#include "../lib/map.h"
#include "kernel.h"
#include "recognise.h"

#include <bpf/bpf_core_read.h>

#define VLAN_BYTES 4
#define CONNTRACK_INFO_MASK 7

MAP(ARRAY, __u32, struct probe_watch, 1, 0) probe_watch SEC(".maps");
// The hooks' map, and the serial number that it had at this CPU's previous event.
MAP(PERCPU_ARRAY, __u32, struct last_drop, 1, 0) last_drop SEC(".maps");
MAP(PERCPU_ARRAY, __u32, __u32, 1, 0) seen_drop SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 1 << 19);
} probe_records SEC(".maps");

// Why a hook dropped a packet since the previous event, or 0. The kernel frees such a packet as soon as the
// hook returns, so it is the packet of this event.
static __always_inline __u8 take_veer_reason(void) {
    const struct last_drop *last = only_entry(&last_drop);
    __u32 *seen = only_entry(&seen_drop);
    if (!last || !seen || *seen == last->serial)
        return 0;
    *seen = last->serial;
    return last->reason;
}

static __always_inline struct net_device *routed_device(const struct sk_buff *skb) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const struct dst_entry *route = (const struct dst_entry *)(BPF_CORE_READ(skb, _skb_refdst) & ~1UL);
    return BPF_CORE_READ(route, dev);
}

// Reserves and fills a record if the packet, whose IP header is at `start`, is the probe's.
static __always_inline struct probe_record *observe(const struct sk_buff *skb, const __u8 *start,
                                                    enum probe_event event) {
    __u8 veer_reason = take_veer_reason();
    const struct probe_watch *watch = only_entry(&probe_watch);
    const __u8 *limit = BPF_CORE_READ(skb, head) + BPF_CORE_READ(skb, tail);
    struct headers ip;
    if (!watch || !read_headers(&ip, start, limit))
        return NULL;

    // The tunnel is tried first, because it ends in the same bytes as the datagram inside it.
    struct flow_key outer = ip.key;
    const __u8 *inner = NULL;
    __u32 attempt = 0;
    enum probe_tunnel tunnel = open_tunnel(&ip, &inner);
    enum probe_packet packet = PROBE_PACKET_NONE;
    bool is_open = tunnel == PROBE_TUNNEL_VEER || (tunnel && read_headers(&ip, inner, limit));
    // veer's own tunnel may run inside an overlay.
    enum tunnel_kind kind = is_open ? open_own_tunnel(&ip, &inner) : TUNNEL_KIND_NONE;
    if (is_open && (!kind || read_headers(&ip, inner, limit)))
        packet = recognise(&ip, limit, watch->ticket, &attempt);
    if (!packet && (!tunnel || read_headers(&ip, start, limit))) {
        tunnel = PROBE_TUNNEL_NONE;
        kind = TUNNEL_KIND_NONE;
        packet = recognise(&ip, limit, watch->ticket, &attempt);
    }
    if (!packet)
        return NULL;

    // A packet that the node has just made has no device yet.
    struct net_device *device = BPF_CORE_READ(skb, dev);
    if (!device)
        device = routed_device(skb);
    bool is_foreign = BPF_CORE_READ(device, nd_net.net, net_cookie) != watch->netns_cookie;
    if (packet == PROBE_PACKET_REQUEST && !is_foreign)
        remember_request(&ip, attempt);
    struct probe_record *record = is_foreign && event != PROBE_EVENT_DROPPED
                                      ? NULL
                                      : bpf_ringbuf_reserve(&probe_records, sizeof(*record), 0);
    if (!record)
        return NULL;
    record->nanoseconds = bpf_ktime_get_ns();
    record->attempt = attempt;
    record->event = event;
    record->packet = packet;
    record->tunnel = tunnel;
    record->tunnel_kind = kind;
    record->is_foreign = is_foreign;
    record->key = ip.key;
    record->outer = outer;
    record->ifindex = BPF_CORE_READ(device, ifindex);
    record->veer_reason = veer_reason;
    bpf_probe_read_kernel(record->transport, sizeof(record->transport), ip.transport);
    return record;
}

static __always_inline const __u8 *network_header(const struct sk_buff *skb) {
    return BPF_CORE_READ(skb, head) + BPF_CORE_READ(skb, network_header);
}

static __always_inline int submit(struct probe_record *record) {
    if (record)
        bpf_ringbuf_submit(record, 0);
    return 0;
}

// The arguments of the three tracepoints. Only kfree_skb has the last two.
struct arguments {
    const struct sk_buff *skb;
    __u64 location;
    __u64 reason;
};

// This fires before the ingress hook, and before the kernel has noted where the IP header is.
SEC("raw_tp")
int netif_receive_skb(struct arguments *arguments) {
    const struct sk_buff *skb = arguments->skb;
    bool is_tagged = BPF_CORE_READ(skb, protocol) == bpf_htons(ETH_P_8021Q);
    return submit(
        observe(skb, BPF_CORE_READ(skb, data) + (is_tagged ? VLAN_BYTES : 0), PROBE_EVENT_RECEIVED));
}

// This fires after the egress hook and the qdisc.
SEC("raw_tp")
int net_dev_start_xmit(struct arguments *arguments) {
    const struct sk_buff *skb = arguments->skb;
    return submit(observe(skb, network_header(skb), PROBE_EVENT_SENT));
}

// The kernel spells out the reason and the function, which takes neither CAP_SYSLOG nor tracefs.
static __always_inline void name_drop(struct arguments *arguments, struct probe_record *record) {
    __u32 reason = arguments->reason;
    struct btf_ptr typed = {.ptr = &reason, .type_id = bpf_core_type_id_kernel(enum skb_drop_reason)};
    record->reason[0] = 0;
    bpf_snprintf_btf((char *)record->reason, sizeof(record->reason), &typed, sizeof(typed),
                     BTF_F_COMPACT | BTF_F_NONAME | BTF_F_ZERO);
    static const char symbol[] = "%ps";
    __u64 location = arguments->location;
    bpf_snprintf((char *)record->function, sizeof(record->function), symbol, &location, sizeof(location));
}

SEC("raw_tp")
int kfree_skb(struct arguments *arguments) {
    const struct sk_buff *skb = arguments->skb;
    struct probe_record *record = observe(skb, network_header(skb), PROBE_EVENT_DROPPED);
    if (!record)
        return 0;
    unsigned long conntrack = bpf_core_field_exists(skb->_nfct) ? BPF_CORE_READ(skb, _nfct) : 0;
    const struct net_device *out = routed_device(skb);
    record->conntrack = conntrack ? (conntrack & CONNTRACK_INFO_MASK) + 1 : 0;
    record->in_ifindex = BPF_CORE_READ(skb, skb_iif);
    record->out_ifindex = BPF_CORE_READ(out, ifindex);
    record->has_device = BPF_CORE_READ(skb, dev) != NULL;
    record->mark = BPF_CORE_READ(skb, mark);
    name_drop(arguments, record);
    return submit(record);
}
