// Counters of drops, connections and bytes. Every drop and every new flow is reported here.
#pragma once

#include "trace.h"

// Counts a dropped or refused packet by its reason and against its Service, and traces it.
__noinline int report_rejected(struct packet *packet, enum trace_verdict verdict, enum drop_reason reason) {
    increment_counter(&drops, reason);
    struct last_drop *last = only_entry(&last_drop);
    if (last)
        *last = (struct last_drop){.serial = last->serial + 1, .reason = reason};
    if (!packet)
        return 0;
    packet->is_rejected = true;
    struct service *service = service_of(packet->service_id);
    if (service)
        __sync_fetch_and_add(&service->turned_away, 1);
    trace_drop(packet, verdict, reason);
    return 0;
}

static __always_inline void report_drop(struct packet *packet, enum drop_reason reason) {
    report_rejected(packet, TRACE_DROPPED, reason);
}

static __always_inline int drop(struct packet *packet, enum drop_reason reason) {
    report_drop(packet, reason);
    return DROP;
}

static __always_inline void report_connection(__u64 service_id) {
    struct service *service = service_of(service_id);
    if (service)
        __sync_fetch_and_add(&service->connections, 1);
}

// Returns the bytes not yet added to the Service's counters, and marks them as added. If two CPUs try at
// once, the compare-and-swap gives the bytes to only one.
static __always_inline __u32 take_unreported(struct flow_direction *direction) {
    __u32 reported = ONCE(direction->bytes_reported);
    memory_barrier();
    __u32 bytes = ONCE(direction->bytes);
    if (bytes == reported ||
        __sync_val_compare_and_swap(&direction->bytes_reported, reported, bytes) != reported)
        return 0;
    return bytes - reported;
}

// A flow counts its own bytes, and adds them to its Service's counters once a second and when it closes.
static __always_inline void report_bytes(struct flow_record *record) {
    __u64 sent = take_unreported(&record->directions[DIRECTION_REQUESTS]);
    __u64 received = take_unreported(&record->directions[DIRECTION_REPLIES]);
    // The entry node counts a tunnelled flow's bytes, except the replies that pass it by.
    if (record->flow.flags & FLOW_TUNNELLED) {
        bool is_entry = record->flow.path == PATH_TUNNEL;
        sent = is_entry ? sent : 0;
        received = is_entry == !(record->flow.flags & FLOW_DIRECT_RETURN) ? received : 0;
    }
    struct service *service = sent | received ? service_of(record->flow.service_id) : NULL;
    if (!service || (record->flow.flags & FLOW_PROBE))
        return;
    __sync_fetch_and_add(&service->bytes_to_backends, sent);
    __sync_fetch_and_add(&service->bytes_from_backends, received);
}
