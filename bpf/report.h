// Every drop and every new flow is reported here.
#pragma once

#include "trace.h"

// Counts a packet that goes no further, against the Service of packet->flow.
__noinline int report_turned_away(const struct packet *packet, enum trace_verdict verdict,
                                  enum drop_reason reason) {
    count_in(&drops, reason);
    if (!packet)
        return 0;
    struct service *service = service_of(packet->flow.service_id);
    if (service)
        __sync_fetch_and_add(&service->turned_away, 1);
    trace_drop(packet, verdict, reason);
    return 0;
}

static __always_inline void report_drop(const struct packet *packet, enum drop_reason reason) {
    report_turned_away(packet, TRACE_DROPPED, reason);
}

static __always_inline int drop(const struct packet *packet, enum drop_reason reason) {
    report_drop(packet, reason);
    return DROP;
}

static __always_inline void report_connection(__u64 service_id) {
    struct service *service = service_of(service_id);
    if (service)
        __sync_fetch_and_add(&service->connections, 1);
}

// A flow counts bytes in its own entries, and hands them to its Service once a second and when it ends.
static __always_inline void report_bytes(struct flow_entry *entry) {
    __u64 bytes = ONCE(entry->bytes);
    __s64 unreported = (__s64)(bytes - __sync_lock_test_and_set(&entry->bytes_reported, bytes));
    struct service *service = unreported ? service_of(entry->service_id) : NULL;
    if (service)
        __sync_fetch_and_add(entry->role == ROLE_HEAD ? &service->bytes_to_backends
                                                      : &service->bytes_from_backends,
                             unreported);
}
