// Attached nowhere. The agent runs it for a TCP flow that has outlived its drain deadline, with a frame that
// holds a struct flow_name. It resets both ends, since a client that only waits would never hear of it
// otherwise.
#pragma once

#include "../packet/rebuild.h"
#include "../send/tag.h"
#include "../node.h"
#include "named_flow.h"

// Makes the frame a reset with `key`, and has it arrive at a device.
__noinline int send_reset(struct __sk_buff *skb, const struct flow_key *key, __u32 seq, __u32 ifindex) {
    struct device_link link = {};
    if (!key || !read_link(ifindex, &link))
        return -ENODEV;
    struct datagram ip = {.key = *key, .l3 = ETH_HLEN, .ttl = ANSWER_TTL, .protocol = IPPROTO_TCP};
    ip.is_v6 = !is_v4(&key->source);
    struct tcp_header reset = {
        .source_port = key->source_port,
        .destination_port = key->destination_port,
        .seq = bpf_htonl(seq),
        .words = sizeof(reset) / 4 << 4,
        .flags = TCP_RST,
    };
    __u16 pseudo = pseudo_header_sum(key, IPPROTO_TCP, sizeof(reset));
    reset.checksum = ~fold((__u32)bpf_csum_diff(NULL, 0, (__be32 *)&reset, sizeof(reset), pseudo));
    __u32 l4 = ETH_HLEN + plain_header_length(&ip);
    set_tag(skb, ifindex == LOOPBACK_IFINDEX ? TAG_RELAY : TAG_NONE);
    return bpf_skb_change_tail(skb, l4 + sizeof(reset), 0) ||
           bpf_skb_store_bytes(skb, 0, link.mac, ETH_ALEN, 0) ||
           (ip.is_v6 ? write_ipv6_header(skb, &ip, sizeof(reset))
                     : write_ipv4_header(skb, &ip, sizeof(reset))) ||
           bpf_skb_store_bytes(skb, l4, &reset, sizeof(reset), 0) ||
           bpf_clone_redirect(skb, ifindex, BPF_F_INGRESS);
}

// Returns whether the flow was still open.
SEC("tc")
int cut_flow(struct __sk_buff *skb) {
    struct flow_name name;
    struct packet *packet = agent_workspace();
    if (!packet || bpf_skb_load_bytes(skb, ETH_HLEN, &name, sizeof(name)))
        return -EINVAL;
    if (!change_named_flow(packet, &name, STATUS_PHASE_MASK, PHASE_CUT))
        return false;
    struct flow_record *record = record_of(&packet->handle);
    if (!record)
        return false;
    count_event(EVENT_FLOW_CUT);
    report_close(&packet->flow, packet->handle.status);

    const struct flow_direction *requests = &record->directions[DIRECTION_REQUESTS];
    __u32 backend_expects = record->directions[DIRECTION_REPLIES].ack;
    reverse_key(&packet->other_side, &name.original, SIDE_EGRESS);
    send_reset(skb, &packet->other_side, requests->ack, LOOPBACK_IFINDEX);
    // In the client's name and by its way in, so that conntrack lets go of the connection too.
    if (packet->flow.path == PATH_NODE)
        send_reset(skb, &packet->to, backend_expects, LOOPBACK_IFINDEX);
    else
        send_reset(skb, &name.original, backend_expects, requests->expected & ~EXPECTED_POD);
    return true;
}
