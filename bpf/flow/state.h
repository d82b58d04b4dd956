// Following a connection's state. The state decides how long a flow is kept, and is not used to filter
// packets as a firewall would.
#pragma once

#include "../report/counters.h"
#include "../table/end.h"
#include "../table/find.h"
#include "../table/handshake.h"
#include "../table/pages.h"

#define STATE_BOTH_FINS (STATE_CLIENT_FIN | STATE_BACKEND_FIN)
#define STATE_BOTH_FINS_ACKED (STATE_CLIENT_FIN_ACKED | STATE_BACKEND_FIN_ACKED)
// An answered UDP flow that lasts longer than this is a stream.
#define UDP_STREAM_AGE_SECONDS 2

// How far a sequence number may be from what the other end last acknowledged. Sequence numbers are checked so
// that a forged reset, which both ends ignore, cannot shorten a flow's life.
#define CERTAIN_WINDOW (1U << 16)
#define PLAUSIBLE_WINDOW (1U << 26)

static __always_inline bool within(__u32 seq, __u32 expected, __u32 window) {
    return seq - expected + window < 2 * window;
}

static __always_inline __u64 status_after_datagram(const struct packet *packet, __u64 status) {
    if (!(status & STATE_ANSWERED))
        return is_request(packet) ? status : with_phase(status | STATE_ANSWERED, PHASE_UDP_ANSWERED);
    bool is_stream = (__s32)(packet->now - packet->flow.created) > UDP_STREAM_AGE_SECONDS;
    return is_stream ? with_phase(status, PHASE_UDP_STREAM) : status;
}

static __always_inline __u64 status_in_handshake(const struct packet *packet, struct flow_direction *client,
                                                 __u64 status) {
    __u8 flags = packet->tcp_flags;
    if (is_request(packet)) {
        // Only a client that received the SYN-ACK knows what to acknowledge, so the flows of a spoofed flood
        // stay half open.
        bool completes = (status & STATE_ANSWERED) && (flags & (TCP_ACK | TCP_RST)) == TCP_ACK &&
                         packet->ack - client->ack < CERTAIN_WINDOW;
        return completes ? with_phase(status | STATE_ESTABLISHED, PHASE_ESTABLISHED) : status;
    }
    if (!(flags & (TCP_SYN | TCP_RST)) || packet->ack - client->seq > CERTAIN_WINDOW)
        return status; // The packet does not answer this flow's SYN.
    if (!(flags & TCP_RST))
        client->ack = packet->seq + 1; // What the client has to acknowledge.
    return with_phase(status | STATE_ANSWERED, flags & TCP_RST ? PHASE_RESET : PHASE_SYN_RECEIVED);
}

// A live peer acknowledges every segment with data or a FIN. If a flow goes idle after such a segment, at the
// position where a retransmission would be, the peer is gone. The flow is then kept only for as long as
// conntrack would keep it.
static __always_inline enum flow_phase phase_of_connection(__u64 status, bool awaits_ack) {
    __u64 fins = status & STATE_BOTH_FINS;
    __u64 acked_fins = (status & STATE_BOTH_FINS_ACKED) / (STATE_CLIENT_FIN_ACKED / STATE_CLIENT_FIN);
    if (acked_fins == STATE_BOTH_FINS)
        return PHASE_TIME_WAIT;
    if (awaits_ack && fins == acked_fins)
        return PHASE_UNACKNOWLEDGED;
    if (awaits_ack)
        return fins == STATE_BOTH_FINS ? PHASE_LAST_ACK : PHASE_FIN_WAIT;
    return fins || (status & STATE_MAYBE_RESET) ? PHASE_HALF_CLOSED : PHASE_ESTABLISHED;
}

static __always_inline __u64 status_after_segment(const struct packet *packet, struct flow_record *record,
                                                  __u64 status) {
    bool from_client = is_request(packet);
    struct flow_direction *own = direction_in(record, from_client);
    struct flow_direction *peer = direction_in(record, !from_client);
    __u8 flags = packet->tcp_flags;
    if (!(status & STATE_ESTABLISHED)) {
        status = status_in_handshake(packet, &record->directions[DIRECTION_REQUESTS], status);
        // With TCP Fast Open, the backend can send its FIN before the client's final ACK of the handshake.
        bool ends = from_client ? flags & TCP_RST : (flags & TCP_FIN) && (status & STATE_ANSWERED);
        if (!(status & STATE_ESTABLISHED) && !ends)
            return status;
    }
    if (packet->ip.protocol == IPPROTO_SCTP) { // An SCTP ABORT may carry either end's verification tag.
        bool aborts = (flags & TCP_RST) && (packet->seq == peer->ack || packet->seq == own->ack);
        return aborts ? with_phase(status, PHASE_RESET) : status;
    }
    if (flags & TCP_SYN)
        return status;
    bool is_certain = within(packet->seq, peer->ack, CERTAIN_WINDOW);
    bool is_plausible = within(packet->seq, peer->ack, PLAUSIBLE_WINDOW);
    if ((flags & TCP_RST) && is_certain)
        return with_phase(status, PHASE_RESET);
    if (flags & TCP_RST)
        return is_plausible && (status & STATE_ESTABLISHED)
                   ? with_phase(status | STATE_MAYBE_RESET, PHASE_HALF_CLOSED)
                   : status;

    __u32 length = l4_length(packet) - packet->l4_header_length;
    if ((flags & TCP_FIN) && is_plausible && !packet->ip.is_fragment) {
        own->seq = packet->seq + length + 1; // The compare-and-swap of the status publishes this store.
        status |= from_client ? STATE_CLIENT_FIN : STATE_BACKEND_FIN;
    }
    if ((flags & TCP_ACK) && packet->ack == peer->seq &&
        (status & (from_client ? STATE_BACKEND_FIN : STATE_CLIENT_FIN)))
        status |= from_client ? STATE_BACKEND_FIN_ACKED : STATE_CLIENT_FIN_ACKED;
    // Unacknowledged data changes the phase only once a second. Otherwise the two directions of a busy flow
    // would contend for the status word.
    bool counts = (flags & TCP_FIN) || packet->starts_second || phase_of(status) >= PHASE_UNACKNOWLEDGED;
    __u32 taken = length + !!(flags & TCP_FIN);
    bool awaits_ack = counts && taken && (__s32)(packet->seq + taken - peer->ack) > 0;
    return status & STATE_ESTABLISHED
               ? with_phase(status, phase_of_connection(status, is_certain && awaits_ack))
               : status;
}

static __always_inline __u64 status_after(const struct packet *packet, struct flow_record *record) {
    __u64 status = packet->handle.status;
    if (packet->ip.key.protocol == IPPROTO_UDP)
        status = status_after_datagram(packet, status);
    else if (!is_closed(status) && has_l4_header(packet))
        status = status_after_segment(packet, record, status);
    // A backend repeats its SYN-ACK for half a minute. Those repeats must not refresh a flow, or a flood's
    // flows would last that long.
    bool is_repeat = !is_request(packet) && phase_of(status) <= PHASE_SYN_RECEIVED && !is_closed(status) &&
                     status == packet->handle.status;
    return is_repeat ? status : seen_at(status, packet->now);
}

// The client of a flow that was cut at its drain deadline may have missed the reset.
static __always_inline bool needs_another_reset(const struct packet *packet) {
    return phase_of(packet->handle.status) == PHASE_CUT && packet->role == ROLE_FORWARD &&
           !(packet->tcp_flags & TCP_RST) && has_l4_header(packet);
}

enum progress { PROGRESS_NONE, PROGRESS_MILESTONE, PROGRESS_RACED };

// Applies the packet to the flow's status and counters. The milestones are the backend's first reply, and the
// client's final ACK of the handshake.
__noinline int advance_state(struct packet *packet) {
    struct flow_page *page = packet ? page_of(&packet->handle) : NULL;
    if (!page)
        return PROGRESS_NONE;
    struct flow_record *record = &page->records[index_in_page(&packet->handle)];
    __u64 before = packet->handle.status;
    __u32 start = handshake_start(record);
    __u64 after = status_after(packet, record);
    if (after != before && !change_status(page, &packet->handle, after))
        return PROGRESS_RACED;
    __sync_fetch_and_add(&direction_in(record, is_request(packet))->bytes, packet->ip.length);
    if ((after ^ before) & STATE_ANSWERED)
        count_first_reply(packet, start);
    else if (UNLIKELY(is_overdue(record, after,
                                 packet->now))) // A repeated SYN counts even with no agent to sweep.
        settle_for_packet(packet, HANDSHAKE_UNANSWERED);
    bool closes = is_closed(after) && !is_closed(before);
    if (closes || packet->starts_second)
        report_bytes(record);
    if (closes)
        report_close(&packet->flow, after);
    return (after ^ before) & (STATE_ANSWERED | STATE_ESTABLISHED) ? PROGRESS_MILESTONE : PROGRESS_NONE;
}

// Accounts for a packet in its flow. After PROGRESS_RACED, the caller must find the flow again and repeat the
// call.
static __always_inline enum progress update_flow(struct packet *packet, struct flow_record *record) {
    struct flow_direction *own = direction_in(record, is_request(packet));
    __u64 status = packet->handle.status;
    packet->bytes_before = 0;
    if (packet->role > ROLE_REVERSE)
        return PROGRESS_NONE;
    if (UNLIKELY(packet->shape == SHAPE_ICMP_ERROR)) {
        if (packet->role == ROLE_REVERSE)
            count_icmp_error(packet);
        return PROGRESS_NONE;
    }
    packet->bytes_before = own->bytes;
    packet->starts_second = idle_seconds(status, packet->now) > 0;
    bool is_steady = !packet->starts_second && !(packet->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST)) &&
                     phase_of(status) >= PHASE_UDP_ANSWERED && phase_of(status) <= PHASE_ESTABLISHED;
    enum progress progress = PROGRESS_NONE;
    if (is_steady)
        __sync_fetch_and_add(&own->bytes, packet->ip.length);
    else
        progress = advance_state(packet);
    if ((packet->tcp_flags & TCP_ACK) &&
        (packet->handle.status & (is_request(packet) ? STATE_ESTABLISHED : STATE_ANSWERED)))
        own->ack = packet->ack;
    return progress;
}
