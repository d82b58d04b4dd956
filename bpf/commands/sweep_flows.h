// The agent and the commands run this program to count the flows. It also frees expired flows, so that their
// Services' counters are updated before the slots are reused, counts the handshakes that have had no answer,
// and gives untracked flows their conntrack entries.
#pragma once

#include "../lib/node.h"
#include "../packet/held.h"
#include "../report/counters.h"
#include "../shortcut/tracking.h"
#include "../table/end.h"
#include "../table/handshake.h"
#include "../table/pages.h"
#include "../steps/socket_handshake.h"
#include "../tunnel/firewall.h"
#include "walk.h"

// The pages in one run. They take about a tenth of a millisecond, or a few milliseconds if every flow has
// expired.
#define SWEPT_PAGES 512
// Long enough for a pod whose veth is being recreated to send again.
#define GONE_POD_SECONDS 10
// A run stops after the page in which this many flows have got an entry, so that their replays fit in the
// backlog.
#define TRACKED_FLOWS 48
// A flow that goes idle has not added its last bytes to its Service's counters, so the sweep does that after
// this time.
#define SILENT_SECONDS 1

// Replies to a pod that is gone pass no hook, so the backend's resets would never close the flow.
static __always_inline bool pod_is_gone(const struct flow_record *record) {
    __u32 expected = record->directions[DIRECTION_REQUESTS].expected;
    return (expected & EXPECTED_POD) && !device_exists(expected & ~EXPECTED_POD);
}

// A tunnelled flow's conntrack entry has the timeout of a live connection, and would outlast the flow.
__noinline int expire_entry(struct __sk_buff *skb, const struct flow *flow) {
    struct flow_key request = {};
    struct flow_key reply;
    if (!flow)
        return 0;
    tuple_of(&request, flow, FLOW_HAS_INNER);
    reverse_key(&reply, &request, SIDE_INGRESS);
    return prolong_entry(skb, &reply, CLOSED_ENTRY_SECONDS, false);
}

__noinline int sweep_flow(struct __sk_buff *skb, struct flow_walk *walk, struct flow_handle *handle,
                          __u32 now) {
    const struct flow_config *settings = only_entry(&flow_config);
    struct flow_record *record = handle ? record_of(handle) : NULL;
    if (!walk || !settings || !record)
        return 0;
    if (is_overdue(record, handle->status, now))
        settle_handshake(handle, now, HANDSHAKE_UNANSWERED);
    __u64 status = handle->status;
    __s64 idle = idle_seconds(status, now);
    bool is_over = !is_live(settings, status, now) ||
                   ((walk->tasks & SWEEP_TASK_CHECK_PODS) && idle >= GONE_POD_SECONDS && !is_closed(status) &&
                    pod_is_gone(record));
    if (is_over && record->flow.path == PATH_TUNNEL)
        expire_entry(skb, &record->flow);
    if (is_over && end_flow(handle)) {
        count_event(EVENT_FLOW_EXPIRED);
    } else if (is_closed(status)) {
        walk->closed++;
    } else {
        walk->open++;
        walk->half_open += phase_of(status) <= PHASE_UDP_UNANSWERED;
        if (idle >= SILENT_SECONDS && idle <= SILENT_SECONDS + 1 && !(status & STATE_LOCKED))
            report_bytes(record);
    }
    return 0;
}

struct sweep {
    struct flow_walk walk;
    struct __sk_buff *skb;
    __u32 now;
    __u32 tracked;
};

// An answered UDP flow gets no entry, because it is most likely over, like a DNS query.
static __always_inline bool awaits_entry(__u64 status) {
    return is_untracked(status) && !is_closed(status) && phase_of(status) != PHASE_UDP_ANSWERED;
}

static long sweep_page(__u32 count, struct sweep *sweep) {
    (void)count;
    struct flow_handle first = next_page(&sweep->walk);
    const struct flow_page *page = page_of(&first);
#pragma nounroll
    for (__u32 index = 0; page && index < PAGE_FLOWS; index++) {
        struct flow_handle handle = {first.table, first.slot + index, ONCE(page->statuses[index])};
        if (phase_of(handle.status) != PHASE_FREE)
            sweep_flow(sweep->skb, &sweep->walk, &handle, sweep->now);
        if (HAS_CONNTRACK && awaits_entry(handle.status) && (sweep->walk.tasks & SWEEP_TASK_TRACK)) {
            sweep->walk.left_untracked += track_idle_flow(sweep->skb, &handle);
            sweep->tracked++;
        }
    }
    return advance_walk(&sweep->walk, tables.pages[TABLE_PREVIOUS] + tables.pages[TABLE_OWN]) ||
           sweep->tracked >= TRACKED_FLOWS;
}

// The frame holds a struct flow_walk.
SEC("tc")
int sweep_flows(struct __sk_buff *skb) {
    struct sweep sweep = {.skb = skb, .now = now_seconds()};
    if (bpf_skb_load_bytes(skb, ETH_HLEN, &sweep.walk, sizeof(sweep.walk)))
        return -EINVAL;
#pragma nounroll
    for (__u32 ring = 0; sweep.walk.next_page == 0 && ring < HELD_RINGS; ring++)
        sweep_ring(ring, sweep.now);
    if (sweep.walk.next_page == 0)
        sweep_socket_syns(sweep.now);
    bpf_loop(SWEPT_PAGES, sweep_page, &sweep, 0);
    return (int)bpf_skb_store_bytes(skb, ETH_HLEN, &sweep.walk, sizeof(sweep.walk), 0);
}
