// Most flows are over by their first look, and a timer of its own is a quarter of what such a flow costs. So
// new flows wait in a queue that has one timer, and only those that outlive it get theirs.
#pragma once

#include "expiry.h"

// The callback runs in a softirq, so a long queue is taken in pieces.
#define YOUNG_FLOWS_PER_RUN 256
#define BUSY_PAUSE_NANOSECONDS 200000
#define IDLE_PAUSE_NANOSECONDS (NANOSECONDS / 4)

// There is no memory for a timer, so the flow waits a round in the queue. If that is full too, an open
// connection is left without an end, which is better than cutting it.
static __always_inline void wait_without_timer(struct young_flow *young, const struct flow_entry *head,
                                               __u32 now) {
    young->created = now;
    if (bpf_map_push_elem(&young_flows, young, 0) && head && !(head->status & STATE_ESTABLISHED))
        remove_flow(&young->head, young->id);
}

// Returns whether a flow was due.
__noinline int look_at_oldest(__u32 now) {
    struct young_flow young = {};
    if (bpf_map_peek_elem(&young_flows, &young) || (__s32)(now - young.created) < FIRST_LOOK_SECONDS ||
        bpf_map_pop_elem(&young_flows, &young))
        return false;
    struct flow_entry *head = flow_get_own(&young.head, young.id);
    __u32 seconds = head ? expire_if_due(&young.head, head, young.id) : 0;
    if (seconds && start_expiry(&young.head, seconds))
        wait_without_timer(&young, head, now);
    return true;
}

static int look_at_young_flows(void *array, __u32 *slot, struct young_timer *shared) {
    (void)array;
    (void)slot;
    __u32 now = now_seconds();
    int count = 0;
#pragma nounroll
    while (count < YOUNG_FLOWS_PER_RUN && look_at_oldest(now))
        count++;
    struct young_flow young = {};
    if ((int)bpf_map_peek_elem(&young_flows, &young) != -ENOENT)
        bpf_timer_start(&shared->timer,
                        count == YOUNG_FLOWS_PER_RUN ? BUSY_PAUSE_NANOSECONDS : IDLE_PAUSE_NANOSECONDS, 0);
    return 0;
}

// Once a second, which also hands the timer to the newest programs. It then runs until the queue is empty.
static __always_inline bool keep_timer_running(__u32 now) {
    struct young_timer *shared = only_entry(&young_timer);
    if (!shared || shared->started == now)
        return shared != NULL;
    bpf_timer_init(&shared->timer, &young_timer, CLOCK_MONOTONIC);
    if (bpf_timer_set_callback(&shared->timer, look_at_young_flows) ||
        bpf_timer_start(&shared->timer, IDLE_PAUSE_NANOSECONDS, 0))
        return false;
    shared->started = now;
    return true;
}

// For the head that was just made of packet->flow. Returns an error if nothing will ever end it.
__noinline int watch_new_flow(const struct packet *packet) {
    if (!packet)
        return -EFAULT;
    struct young_flow young = {.head = packet->ip.key, .id = packet->flow.id, .created = packet->now};
    if (!bpf_map_push_elem(&young_flows, &young, 0) && keep_timer_running(packet->now))
        return 0;
    return start_expiry(&packet->ip.key, FIRST_LOOK_SECONDS);
}
