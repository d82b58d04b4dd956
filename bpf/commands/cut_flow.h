// The agent runs this program for a TCP flow that has outlived its drain deadline. The frame holds a struct
// flow_name. Both ends get a reset, because a client that is only waiting would otherwise never notice.
#pragma once

#include "../lib/node.h"
#include "../send/segment.h"
#include "../send/tag.h"
#include "../table/end.h"
#include "../table/find.h"
#include "../table/pages.h"
#include "named_flow.h"

// Delivers a reset with the tuple packet->to to a device, from a locally administered MAC address.
__noinline int send_reset(struct __sk_buff *skb, struct packet *packet, __u32 seq, __u32 ifindex) {
    struct device_link link = {};
    if (!packet || !read_link(ifindex, &link))
        return -ENODEV;
    packet->hop = (struct next_hop){.macs = {[ETH_ALEN] = 2, [2 * ETH_ALEN - 1] = 1}};
    __builtin_memcpy(packet->hop.macs, link.mac, ETH_ALEN);
    packet->seq = seq;
    packet->tcp_flags = TCP_RST;
    return (int)send_segment(skb, packet, ifindex, ifindex == LOOPBACK_IFINDEX ? TAG_RELAY : TAG_NONE);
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
    reverse_key(&packet->to, &name.original, SIDE_EGRESS);
    send_reset(skb, packet, requests->ack, LOOPBACK_IFINDEX);
    // The backend's reset has the client's tuple and arrives by the client's device, so that conntrack closes
    // the connection too.
    bool is_from_node = packet->flow.path == PATH_NODE;
    if (is_from_node)
        set_role(packet, ROLE_FORWARD);
    else
        packet->to = name.original;
    send_reset(skb, packet, backend_expects,
               is_from_node ? LOOPBACK_IFINDEX : requests->expected & ~EXPECTED_POD);
    return true;
}
