// The packets of a flow that began under a cached verdict, and that conntrack does not know.
//
// They go round the stack, FIN and RST too, for as long as the verdict's hops last and they are like those of
// the witness. Any other packet has to meet the rules, and for that the flow needs an entry (see tracking.h).
#pragma once

#include "../flow/masquerade.h"
#include "../flow/state.h"
#include "../report/counters.h"
#include "../send/next_hop.h"
#include "../table/find.h"
#include "../table/pages.h"
#include "hop.h"

// Whether netfilter would see the packet in a state in which it saw one of the witness's.
static __always_inline bool is_covered_by_verdict(const struct packet *packet,
                                                  const struct flow_record *record) {
    __u64 status = packet->handle.status;
    if (packet->flow.protocol == IPPROTO_UDP)
        return !is_request(packet) || !(status & STATE_ANSWERED) || (packet->flow.flags & FLOW_MAY_ASK_AGAIN);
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

// At the ingress hook, before the flow has taken note of the packet. Sets packet->hop.
static __always_inline bool may_stay_untracked(struct __sk_buff *skb, struct packet *packet,
                                               struct flow_record *record) {
    return !(packet->flow.flags & FLOW_REPLAYED) && is_plain(packet) &&
           is_covered_by_verdict(packet, record) &&
           packet->device.ifindex == direction_in(record, !is_request(packet))->hop.ifindex &&
           (__u32)read_hop(packet, &direction_in(record, is_request(packet))->hop) <= 1 &&
           suits_hop(skb, packet);
}

// Conntrack will have to be told how far each end has come. The client's SYN keeps its number until it has
// been answered, and a FIN has noted its own.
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
