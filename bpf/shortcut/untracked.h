// Forwarding the packets of an untracked flow: one that began under a cached verdict and has no conntrack
// entry.
//
// Its packets bypass the stack, FIN and RST included, for as long as the verdict's hops are valid and the
// packets resemble those of the sample flow. Any other packet has to pass the rules, and the flow needs an
// entry for that (see tracking.h).
#pragma once

#include "../flow/masquerade.h"
#include "../flow/state.h"
#include "../report/counters.h"
#include "../send/next_hop.h"
#include "../table/find.h"
#include "../table/pages.h"
#include "hop.h"

// Whether netfilter would see the packet in a connection state in which it saw a packet of the sample flow.
static __always_inline bool is_covered_by_verdict(const struct packet *packet,
                                                  const struct flow_record *record) {
    __u64 status = packet->handle.status;
    if (packet->flow.protocol == IPPROTO_UDP)
        return !is_request(packet) || !(status & STATE_ANSWERED) ||
               (packet->flow.flags & FLOW_LATER_REQUESTS);
    __u8 flags = packet->tcp_flags & (TCP_SYN | TCP_ACK | TCP_FIN | TCP_RST);
    if ((status & STATE_ANSWERED) && !(flags & TCP_SYN))
        return (flags & (TCP_ACK | TCP_RST)) && (~flags & (TCP_FIN | TCP_RST));
    if (is_closed(status) || (status & STATE_ESTABLISHED))
        return false;
    if (is_request(packet))
        return flags == TCP_SYN;
    return (flags == (TCP_SYN | TCP_ACK) || flags == (TCP_RST | TCP_ACK)) &&
           packet->ack - record->directions[DIRECTION_REQUESTS].seq <= CERTAIN_WINDOW;
}

// At the ingress hook, before update_flow. Also sets packet->hop.
static __always_inline bool may_stay_untracked(struct __sk_buff *skb, struct packet *packet,
                                               struct flow_record *record) {
    return !(packet->flow.flags & FLOW_REPLAYED) && is_plain(packet) &&
           is_covered_by_verdict(packet, record) &&
           packet->device.ifindex == direction_in(record, !is_request(packet))->hop.ifindex &&
           (__u32)read_hop(packet, &direction_in(record, is_request(packet))->hop) <= 1 &&
           suits_hop(skb, packet);
}

// Records how far this end has sent, for a later replay to conntrack. The client's `seq` stays that of its
// SYN until the handshake is done, and flow/state.h records the number of a FIN.
static __always_inline void note_sent(const struct packet *packet, struct flow_direction *own) {
    __u32 length = l4_length(packet) - packet->l4_header_length;
    __u32 end = packet->seq + length;
    if (packet->tcp_flags & TCP_SYN) {
        if (!is_request(packet))
            own->seq = end + 1;
    } else if (length && !(packet->tcp_flags & (TCP_FIN | TCP_RST)) && end - own->seq < PLAUSIBLE_WINDOW &&
               (packet->handle.status & (is_request(packet) ? STATE_ESTABLISHED : STATE_ANSWERED))) {
        own->seq = end;
    }
}

// At the ingress hook, after may_stay_untracked. Returns SHORTCUT or a drop.
static __always_inline int prepare_untracked(struct __sk_buff *skb, struct packet *packet) {
    struct flow_record *record = record_of(&packet->handle);
    enum drop_reason reason = record ? masquerade(skb, packet, packet->hop.ifindex) : DROP_UPDATE_RACE;
    if (reason)
        return drop(packet, reason);
    if (is_request(packet) && !(packet->handle.status & STATE_ANSWERED))
        skb->mark = record->directions[DIRECTION_REPLIES].seq;
    else if (packet->flow.protocol == IPPROTO_TCP)
        note_sent(packet, direction_in(record, is_request(packet)));
    return SHORTCUT;
}
