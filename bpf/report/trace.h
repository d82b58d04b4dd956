// Records for `veer trace`. They are built in place in the ring buffer, because the callers have no stack to
// spare.
#pragma once

#include "../lib/service_maps.h"
#include "../packet/packet.h"

#define NAME_WORDS (sizeof(((struct service *)0)->name) / sizeof(__u64))

// This check is the whole cost of tracing while nobody listens. The verifier turns the lookup into
// arithmetic.
static __always_inline bool is_traced(void) {
    const struct trace_filter *filter = only_entry(&trace_filter);
    return filter && filter->lease_until;
}

static __always_inline struct service *service_of(__u64 service_id) {
    return lookup_inner(&service_table, &service_id);
}

// A listener that was killed cannot switch tracing off, so the first record after its lease has expired does
// that.
static __always_inline bool holds_lease(struct trace_filter *filter, __u32 now) {
    __u32 until = ONCE(filter->lease_until);
    if (now < until)
        return true;
    __sync_val_compare_and_swap(&filter->lease_until, until, 0);
    return false;
}

static __always_inline bool matches_address(const struct trace_filter *filter, const struct address *address,
                                            __be16 port) {
    return (!filter->port || port == filter->port) &&
           !(((address->halves[0] ^ filter->network.halves[0]) & filter->mask.halves[0]) |
             ((address->halves[1] ^ filter->network.halves[1]) & filter->mask.halves[1]));
}

// The filter matches by name, so that it covers every port and family of a Service, even one that does not
// exist yet.
static __always_inline bool matches_service(const struct trace_filter *filter,
                                            const struct service *service) {
    const __u64 *wanted = (const __u64 *)filter->name;
    const __u64 *mask = (const __u64 *)filter->name_mask;
    if (!service)
        return !mask[0];
#pragma nounroll
    for (__u32 word = 0; word < NAME_WORDS; word++)
        if ((((const __u64 *)service->name)[word] ^ wanted[word]) & mask[word])
            return false;
    return true;
}

// CPUs that race at the start of a second may let a few extra records through, which is harmless.
static __always_inline bool is_within_rate(struct trace_tally *tally, __u32 limit, __u32 now) {
    if (ONCE(tally->second) != now) {
        tally->records = 0;
        tally->second = now;
    }
    return ONCE(tally->records) < limit && __sync_fetch_and_add(&tally->records, 1) < limit;
}

// `to` is null unless a flow was opened. `what` packs the verdict, reason, path and flags, from the low byte
// up.
__noinline int trace(const struct flow_key *key, const struct flow_key *to, __u64 service_id, __u32 what) {
    struct trace_filter *filter = only_entry(&trace_filter);
    struct trace_tally *tally = only_entry(&trace_tally);
    __u32 now = now_seconds();
    if (!key || !filter || !tally || !holds_lease(filter, now) || !(filter->verdicts & what))
        return 0;
    if (!matches_address(filter, &key->source, key->source_port) &&
        !matches_address(filter, &key->destination, key->destination_port) &&
        !(to && matches_address(filter, &to->destination, to->destination_port)))
        return 0;
    const struct service *service = service_of(service_id);
    if (!matches_service(filter, service))
        return 0;
    if (!is_within_rate(tally, filter->records_per_second, now)) {
        __sync_fetch_and_add(&tally->over_rate, 1);
        return 0;
    }

    struct trace_record *record = bpf_ringbuf_reserve(&trace_records, sizeof(*record), 0);
    if (!record) {
        __sync_fetch_and_add(&tally->overflowed, 1);
        return 0;
    }
    record->nanoseconds = bpf_ktime_get_ns();
    record->listener = filter->listener;
    record->verdict = what;
    record->reason = what >> 8;
    record->path = what >> 16;
    record->flags = what >> 24;
    record->packet = *key;
    record->to = *(to ? to : key);
#pragma unroll
    for (__u32 word = 0; word < NAME_WORDS; word++)
        ((__u64 *)record->name)[word] = service ? ((const __u64 *)service->name)[word] : 0;
    bpf_ringbuf_submit(record, 0);
    return 0;
}

static __always_inline void trace_drop(const struct packet *packet, enum trace_verdict verdict,
                                       enum drop_reason reason) {
    if (is_traced())
        trace(&packet->ip.key, NULL, packet->service_id, verdict | reason << 8);
}

static __always_inline void trace_flow(const struct packet *packet) {
    const struct flow *flow = &packet->flow;
    if (!is_traced())
        return;
    __u32 flags = flow->path == PATH_STACK && (flow->flags & FLOW_MASQUERADES) ? TRACE_FLAG_SNAT_LATER : 0;
    // Masks and multiplications, because each branch here would multiply the verifier's work.
    flags |= (flow->flags & FLOW_TUNNELLED) / FLOW_TUNNELLED * TRACE_FLAG_TUNNELLED |
             (flow->flags & FLOW_DIRECT_RETURN) / FLOW_DIRECT_RETURN * TRACE_FLAG_DIRECT_RETURN;
    trace(&packet->ip.key, &packet->to, flow->service_id, TRACE_OPENED | flow->path << 16 | flags << 24);
}

static __always_inline void trace_connect(const struct decision *decision) {
    if (!is_traced())
        return;
    struct flow_key key = {
        .destination = decision->query.destination,
        .destination_port = decision->query.port,
        .protocol = IPPROTO_TCP,
    };
    struct flow_key to = {.destination = decision->backend.address,
                          .destination_port = decision->backend.port};
    trace(&key, &to, decision->frontend.service_id, TRACE_OPENED | TRACE_FLAG_AT_CONNECT << 24);
}
