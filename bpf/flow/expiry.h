// The end of a flow. Kernel timers see to it, so flows expire whether or not the agent runs.
#pragma once

#include "state.h"

#define CLOCK_MONOTONIC 1

#define CLOSED_SECONDS 3
#define HALF_OPEN_SECONDS 10
#define UDP_EXCHANGE_SECONDS 30
#define HALF_CLOSED_SECONDS 3600
// An answered UDP flow that lasts longer than this is a stream, and gets the idle timeout.
#define UDP_STREAM_AGE_SECONDS 2

// Packets never touch the timer. It looks in after about the flow's age, which finds a short flow closed at
// its first look and costs a long one a look a minute.
#define FIRST_LOOK_SECONDS 5
#define LONGEST_LOOK_SECONDS 60
// Timers end on multiples of 33 ms, so that many share one interrupt.
#define TIMER_GRAIN_MASK ((1ULL << 25) - 1)

static __always_inline void remove_snat_pair(struct flow_key *key, __u32 id) {
    struct flow_entry *snat = NULL;
    __u64 status = 0;
#pragma nounroll
    for (int attempt = 0; attempt < MOVE_ATTEMPTS && !status; attempt++) {
        snat = flow_get(key);
        if (!snat)
            return;
        // Marked first, so that a port that is being allocated on another CPU is given back there.
        status = add_to_status(snat, id, STATE_REMOVED);
    }
    if (!status)
        return;
    struct address source = snat->to.source;
    flow_delete(key);
    if (!snat_port(status))
        return;
    key->source = key->destination;
    key->source_port = key->destination_port;
    key->destination = source;
    key->destination_port = snat_port(status);
    key->side = SIDE_INGRESS;
    flow_delete(key);
}

// Deletes all that a head leads to. `to` is that head's, and is used up.
static __always_inline void delete_followers(struct flow_key *to, __u32 id, __u32 flags) {
    struct flow_key key;
    reverse_key(&key, to, to->side);
    // The pair goes first: the reply entry is what keeps another flow from wanting its key.
    if (flags & ENTRY_HAS_SNAT_PAIR)
        remove_snat_pair(to, id);
    struct flow_entry *reply = flow_get_own(&key, id);
    if (reply) {
        report_bytes(reply);
        flow_delete(&key);
    }
}

__noinline int remove_followers(struct flow_key *to, __u32 id, __u32 flags) {
    if (to)
        delete_followers(to, id, flags);
    return 0;
}

// Of all who try at once, only one removes the flow.
__noinline int remove_flow(const struct flow_key *head_key, __u32 id) {
    struct flow_entry *head = head_key ? flow_get(head_key) : NULL;
    __u64 status = head ? advance(head, id, STATE_REMOVED) : 0;
    if (!status)
        return false;
    report_bytes(head);
    if (!(status & STATE_ANSWERED) && head->to.protocol != IPPROTO_UDP) {
        struct service *service = service_of(head->service_id);
        if (service)
            __sync_fetch_and_add(&service->unanswered, 1);
    }
    struct flow_key to = head->to;
    __u32 flags = head->flags;
    flow_delete(head_key);
    // Inline: this ends the deepest chain of calls, whose frames Linux 6.1 rounds up to 32 of its 512 bytes.
    delete_followers(&to, id, flags);
    return true;
}

static __always_inline __u32 idle_limit(const struct flow_entry *head, __u32 last_seen) {
    const struct config *settings = only_entry(&config);
    __u64 status = head->status;
    if (!settings || is_closed(status))
        return CLOSED_SECONDS;
    if (head->to.protocol == IPPROTO_UDP) {
        bool is_stream = (status & STATE_ANSWERED) && last_seen - head->created > UDP_STREAM_AGE_SECONDS;
        return is_stream ? settings->udp_idle_seconds
                         : at_most(UDP_EXCHANGE_SECONDS, settings->udp_idle_seconds);
    }
    if (!(status & STATE_ESTABLISHED))
        return HALF_OPEN_SECONDS;
    if (status & (STATE_BOTH_FINS | STATE_MAYBE_RESET))
        return at_most(HALF_CLOSED_SECONDS, settings->tcp_idle_seconds);
    return settings->tcp_idle_seconds;
}

static __always_inline long start_timer(struct bpf_timer *timer, __u32 seconds) {
    __u64 now = bpf_ktime_get_ns();
    return bpf_timer_start(timer, ((now + seconds * NANOSECONDS) | TIMER_GRAIN_MASK) - now, 0);
}

// Removes the flow if its time is up. Returns the seconds until the next look, or 0 if it is gone.
static __always_inline __u32 expire_if_due(const struct flow_key *head_key, struct flow_entry *head,
                                           __u32 id) {
    struct flow_key key;
    partner_key(&key, head);
    struct flow_entry *reply = flow_get_own(&key, id);
    __u32 last_seen = head->last_seen;
    // A backend repeats its SYN-ACK for half a minute, which must not keep a flood's flows that long.
    bool is_handshake = head->to.protocol != IPPROTO_UDP && !(head->status & STATE_ESTABLISHED);
    if (reply && !is_handshake && (__s32)(reply->last_seen - last_seen) > 0)
        last_seen = reply->last_seen;

    __u32 now = now_seconds();
    // One more than the limit, because the clock counts whole seconds.
    __s32 left = (__s32)(last_seen + idle_limit(head, last_seen) + 1 - now);
    if (left <= 0) {
        key = *head_key;
        if (remove_flow(&key, id)) {
            count_event(EVENT_FLOW_EXPIRED);
            return 0;
        }
        left = 1;
    }
    report_bytes(head);
    if (reply)
        report_bytes(reply);
    return at_most(left, at_most(now - head->created + 1, LONGEST_LOOK_SECONDS));
}

static int look_at_flow(void *table, struct flow_key *head_key, struct flow_value *value) {
    (void)table;
    __u32 seconds = expire_if_due(head_key, &value->entry, value->entry.id);
    if (seconds)
        start_timer(&value->timer, seconds);
    return 0;
}

// Gives a head its timer.
__noinline int start_expiry(const struct flow_key *head_key, __u32 seconds) {
    if (!head_key)
        return -EFAULT;
        // The tables may have been switched since.
#pragma unroll
    for (__u32 slot = TABLE_CURRENT; slot <= TABLE_PREVIOUS; slot++) {
        void *table = flow_table(slot);
        struct flow_value *value = look_in(table, head_key);
        if (!table || !value)
            continue;
        long error = bpf_timer_init(&value->timer, table, CLOCK_MONOTONIC);
        if (error && error != -EBUSY) // Busy: it has one, which may never have been started.
            return (int)error;
        bpf_timer_set_callback(&value->timer, look_at_flow);
        return (int)start_timer(&value->timer, seconds);
    }
    return 0;
}
