// Following a tunnelled flow at its entry node, which may see only the requests, and only from mid-stream.
#pragma once

#include "../flow/state.h"
#include "../send/next_hop.h"
#include "../service/forwarding.h"
#include "header.h"

// How far a request's sequence number may be from the last one's, after some loss.
#define FOLLOWED_WINDOW (1U << 18)

// With direct return, the backend's acknowledgements pass this node by. The client's own progress stands in
// for them, so that its data does not look unacknowledged, nor its reset forged.
static __always_inline void follow_client(struct packet *packet, struct flow_record *record) {
    struct flow_direction *replies = &record->directions[DIRECTION_REPLIES];
    if (!(packet->flow.flags & FLOW_DIRECT_RETURN) || !(packet->handle.status & STATE_ESTABLISHED) ||
        (packet->tcp_flags & (TCP_SYN | TCP_RST | TCP_ACK)) != TCP_ACK)
        return;
    __u32 known = ONCE(replies->ack);
    __u32 end = packet->seq + l4_length(packet) - packet->l4_header_length;
    if (!is_request(packet) && known - packet->ack < PLAUSIBLE_WINDOW)
        packet->ack = known; // A notice lags behind the data in flight.
    else if (is_request(packet) && end - known < FOLLOWED_WINDOW)
        replies->ack = end;
}

// Completes a handshake that this node did not see in order. The client's acknowledgements can overtake the
// notice of the SYN-ACK, so until then the replies' `seq` keeps the last one. The backend's node also vouches
// for a handshake whose notice was lost, or that another entry node saw.
static __always_inline __u64 status_after_handshake(const struct packet *packet, struct flow_record *record) {
    __u64 status = packet->handle.status;
    __u32 ack = record->directions[DIRECTION_REPLIES].seq;
    bool was_overtaken =
        packet->tunnel_kind == TUNNEL_KIND_NOTICE && ack && ack - packet->seq - 1 < CERTAIN_WINDOW;
    if (!was_overtaken && !(packet->tunnel.header.flags & TUNNEL_FLAG_ESTABLISHED))
        return status;
    record->directions[DIRECTION_REQUESTS].ack = was_overtaken ? ack : packet->seq;
    record->directions[DIRECTION_REPLIES].ack = packet->ack;
    return with_phase(status | STATE_ANSWERED | STATE_ESTABLISHED, PHASE_ESTABLISHED);
}

// Before a TCP reply or notice is applied, makes up for what this node has missed. update_flow then closes
// the flow if it is over. Returns false if another CPU changed the flow first.
static __always_inline bool catch_up(struct packet *packet, struct flow_record *record) {
    __u64 before = packet->handle.status;
    struct flow_page *page = page_of(&packet->handle);
    if (!page || is_closed(before) || !has_l4_header(packet) || packet->flow.protocol != IPPROTO_TCP)
        return true;
    __u64 status = before & STATE_ESTABLISHED ? before : status_after_handshake(packet, record);
    __u64 closing = 0;
    if (packet->tunnel.header.flags & TUNNEL_FLAG_CLIENT_CLOSED)
        closing |= STATE_CLIENT_FIN | STATE_CLIENT_FIN_ACKED;
    if ((packet->tcp_flags & TCP_FIN) && record->directions[DIRECTION_REQUESTS].ack == packet->seq + 1)
        closing |= STATE_BACKEND_FIN_ACKED;
    if (packet->tunnel_kind == TUNNEL_KIND_NOTICE && (status & STATE_ESTABLISHED) && (closing & ~status))
        status = with_phase(status | closing, PHASE_HALF_CLOSED);
    return status == before || change_status(page, &packet->handle, status);
}

// Whether the flow has to make way for a masqueraded one.
static __always_inline bool must_fall_back(struct packet *packet) {
    if (!may_open_flow(packet) || (packet->handle.status & STATE_ESTABLISHED))
        return false;
    return packet->passage == PASSAGE_DECLINED || !find_peer(packet, &packet->flow.masquerade) ||
           !packet->tunnel.peer.usable_until;
}

// For a packet that has found a flow on PATH_TUNNEL, before update_flow. Returns CONTINUE, NEXT if the packet
// is not the flow's after all, RESTART, REQUEUE or RACED.
__noinline int follow_at_entry(struct packet *packet) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record || packet->ip.key.side == SIDE_EGRESS)
        return CONTINUE;
    if (is_request(packet) && packet->tunnel_kind)
        return packet->tunnel_kind == TUNNEL_KIND_REQUEST && may_open_flow(packet) ? RESTART : NEXT;
    if (is_request(packet) && must_fall_back(packet)) {
        settle_for_packet(packet, HANDSHAKE_NONE);
        packet->tunnel.backend = packet->flow.backend;
        packet->tunnel.header.backend_port = packet->flow.backend_port;
        return RESTART;
    }
    // A held fragment comes again without its outer headers, and only after its first fragment was accepted.
    if (!is_request(packet) && packet->shape != SHAPE_LATER_FRAGMENT) {
        if (packet->tunnel_kind <= TUNNEL_KIND_REQUEST ||
            !same_address(&packet->tunnel.peer.key.address, &packet->flow.masquerade))
            return NEXT;
        if (!catch_up(packet, record))
            return RACED;
    }
    if (is_request(packet) && packet->shape == SHAPE_WHOLE && packet->flow.protocol == IPPROTO_TCP &&
        !is_syn(packet)) {
        if (!(packet->handle.status & STATE_ANSWERED))
            record->directions[DIRECTION_REPLIES].seq = packet->ack;
        // A NIC's driver shows a whole batch to the hook before netfilter sees any of it, and a conntrack
        // entry suits only one request. The backlog hands them over one by one.
        if (!packet->has_waited && read_hop(packet, &record->directions[DIRECTION_REQUESTS].hop) != 0 &&
            rules_watch_tunnel())
            return REQUEUE;
    }
    follow_client(packet, record);
    return CONTINUE;
}
