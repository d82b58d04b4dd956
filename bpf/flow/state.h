// How far a connection has come. This decides only how long a flow is kept: no packet is judged by it.
#pragma once

#include "../report.h"
#include "../service/member.h"
#include "table.h"

#define STATE_ATTEMPTS 8
#define STATE_BOTH_FINS (STATE_CLIENT_FIN | STATE_BACKEND_FIN)

// How far a sequence number may be from what the other end last acknowledged. A forged reset must not shorten
// the life of a flow whose ends ignore it.
#define CERTAIN_WINDOW (1U << 16)
#define PLAUSIBLE_WINDOW (1U << 26)

static __always_inline bool is_closed(__u64 status) {
    return (status & (STATE_RESET | STATE_CUT | STATE_REMOVED)) ||
           (status & STATE_BOTH_FINS) == STATE_BOTH_FINS;
}

static __always_inline bool is_half_open(__u64 status) {
    return !(status & (STATE_ESTABLISHED | STATE_RESET | STATE_REMOVED));
}

// Returns the status from before, or 0 if this call changed nothing.
static __always_inline __u64 add_to_status(struct flow_entry *entry, __u32 id, __u64 bits) {
#pragma nounroll
    for (int attempt = 0; attempt < STATE_ATTEMPTS; attempt++) {
        __u64 status = ONCE(entry->status);
        if (id_of(status) != id || (status & (STATE_REMOVED | MOVE_DONE)) || (status & bits) == bits)
            return 0;
        if (__sync_val_compare_and_swap(&entry->status, status, status | bits) == status)
            return status;
    }
    return 0;
}

// The same for a head, which also settles the budgets: exactly one caller sees each change.
static __always_inline __u64 advance(struct flow_entry *head, __u32 id, __u64 state) {
    __u64 before = add_to_status(head, id, state);
    struct flow_usage *usage = only_entry(&flow_usage);
    if (!before || !usage)
        return 0;
    if (is_half_open(before) && !is_half_open(before | state))
        __sync_fetch_and_add(&usage->half_open, -1);
    if ((head->flags & ENTRY_COUNTED) && !is_closed(before) && is_closed(before | state))
        count_connection(head, -1);
    if (state & STATE_REMOVED)
        __sync_fetch_and_add(&usage->flows, -1);
    return before;
}

static __always_inline bool within(__u32 seq, __u32 expected, __u32 window) {
    return seq - expected + window < 2 * window;
}

static __always_inline __u64 state_after_close(const struct packet *packet, __u32 peer_ack) {
    const struct flow_entry *flow = &packet->flow;
    if (packet->ip.protocol == IPPROTO_SCTP) // An abort may carry either end's tag.
        return packet->seq == peer_ack || packet->seq == flow->last_ack ? STATE_RESET : 0;
    if (!within(packet->seq, peer_ack, PLAUSIBLE_WINDOW))
        return 0;
    if (packet->tcp_flags & TCP_RST)
        return within(packet->seq, peer_ack, CERTAIN_WINDOW) ? STATE_RESET : STATE_MAYBE_RESET;
    return flow->role == ROLE_HEAD ? STATE_CLIENT_FIN : STATE_BACKEND_FIN;
}

enum progress { NOTHING_NEW, MILESTONE, HEAD_MOVED };

// The milestone is the end of the handshake.
__noinline int track_client(const struct packet *packet) {
    if (!packet)
        return NOTHING_NEW;
    const struct flow_entry *flow = &packet->flow;
    __u64 state = 0;
    // Only a client that saw the answer knows what to acknowledge, so a blind flood stays half open.
    if ((flow->status & (STATE_ANSWERED | STATE_ESTABLISHED)) == STATE_ANSWERED &&
        (packet->tcp_flags & (TCP_ACK | TCP_RST)) == TCP_ACK && packet->ack - flow->last_ack < CERTAIN_WINDOW)
        state = STATE_ESTABLISHED;
    if (packet->tcp_flags & (TCP_FIN | TCP_RST)) {
        struct flow_key key;
        partner_key(&key, flow);
        const struct flow_entry *reply = flow_get_own(&key, flow->id);
        if (reply) // A move can lose the first acknowledgement.
            state |= state_after_close(packet, reply->last_ack ? reply->last_ack : flow->first_seq + 1);
    }
    struct flow_entry *head = state ? flow_get(&packet->ip.key) : NULL;
    if (!head)
        return NOTHING_NEW;
    if (!advance(head, flow->id, state))
        return has_moved(head) ? HEAD_MOVED : NOTHING_NEW;
    return state & STATE_ESTABLISHED ? MILESTONE : NOTHING_NEW;
}

// The milestone is the backend's first answer.
__noinline int track_backend(const struct packet *packet) {
    if (!packet)
        return NOTHING_NEW;
    const struct flow_entry *flow = &packet->flow;
    struct flow_key key;
    partner_key(&key, flow);
    struct flow_entry *head = flow_get_own(&key, flow->id);
    if (!head)
        return NOTHING_NEW;

    __u64 state = STATE_ANSWERED;
    if (key.protocol == IPPROTO_UDP) {
        state |= STATE_ESTABLISHED;
    } else if (head->status & STATE_ESTABLISHED) {
        state = packet->tcp_flags & (TCP_FIN | TCP_RST) ? state_after_close(packet, head->last_ack) : 0;
    } else if (packet->ack - head->first_seq > CERTAIN_WINDOW) {
        return NOTHING_NEW; // Not an answer to this SYN.
    } else if (packet->tcp_flags & TCP_RST) {
        state |= STATE_RESET;
    } else if (packet->tcp_flags & TCP_SYN) {
        head->last_ack = packet->seq + 1; // What the client has to acknowledge.
    } else if (packet->tcp_flags & TCP_FIN) {
        state |= STATE_BACKEND_FIN;
    }
    __u64 before = state ? advance(head, flow->id, state) : 0;
    if (!before)
        return has_moved(head) ? HEAD_MOVED : NOTHING_NEW;
    return before & STATE_ANSWERED ? NOTHING_NEW : MILESTONE;
}

static __always_inline bool track_state(const struct packet *packet, bool from_client) {
    enum progress progress = from_client ? track_client(packet) : track_backend(packet);
    if (progress == HEAD_MOVED)
        progress = from_client ? track_client(packet) : track_backend(packet);
    return progress == MILESTONE;
}

// Notes a packet in the entry that it matched. Returns whether it is a milestone: the backend's first answer,
// or the client's end of the handshake.
static __always_inline bool track(struct packet *packet, struct flow_entry *live) {
    const struct flow_entry *flow = &packet->flow;
    if (flow->role > ROLE_REPLY || packet->shape == SHAPE_ICMP_ERROR)
        return false;
    bool from_client = flow->role == ROLE_HEAD;
    bool established = flow->status & STATE_ESTABLISHED;

    live->bytes += packet->ip.length;
    if ((packet->tcp_flags & TCP_ACK) && (established || !from_client))
        live->last_ack = packet->ack;
    if (flow->last_seen != packet->now) {
        live->last_seen = packet->now;
        report_bytes(live);
    }

    bool is_udp = packet->ip.key.protocol == IPPROTO_UDP;
    bool is_control = packet->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST);
    if (from_client)
        return !is_udp && (is_control || !established) && track_state(packet, true);
    // A UDP reply entry keeps the fact too, which spares later replies the look at the head.
    if (is_udp ? established || (!add_to_status(live, flow->id, STATE_ESTABLISHED) && !has_moved(live))
               : !is_control)
        return false;
    return track_state(packet, false);
}
