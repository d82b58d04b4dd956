// Deciding how a flow's handshake ended, and counting that once for its backend and its Service.
//
// The backend's first reply settles a handshake, by the compare-and-swap that sets STATE_ANSWERED. Anything
// else settles it by setting FLOW_SETTLED under the flow's lock, so the two cannot both count. A flow that is
// evicted before either says nothing about its backend.
#pragma once

#include "../report/counters.h"
#include "../service/evidence.h"
#include "find.h"
#include "pages.h"

// Flows keep whole seconds, so this is a wait of 2 to 3 seconds: long enough for a client to repeat a lost
// SYN.
#define UNANSWERED_SECONDS 3
#define MICROSECONDS 1000000ULL

// Never 0, which marks a flow that was not timed.
static __always_inline __u32 handshake_clock(void) {
    return (__u32)(bpf_ktime_get_ns() / 1000) | 1;
}

// When the first request came. Valid only until the flow is answered.
static __always_inline __u32 handshake_start(const struct flow_record *record) {
    return ONCE(record->directions[DIRECTION_REQUESTS].ack);
}

// A flow is not timed if it is not a Service's, if an older version opened it, or if its replies pass no
// hook.
static __always_inline bool is_unsettled(const struct flow_record *record, __u64 status) {
    return !(status & STATE_ANSWERED) && !is_closed(status) && handshake_start(record) &&
           !(record->flow.flags & (FLOW_SETTLED | FLOW_PROBE));
}

// UDP is never overdue, because it may be one-way.
static __always_inline bool is_overdue(const struct flow_record *record, __u64 status, __u32 now) {
    return phase_of(status) == PHASE_SYN_SENT && (__s32)(now - record->flow.created) >= UNANSWERED_SECONDS;
}

// A pod is known by its veth, so that it cannot pose as many clients.
static __always_inline __u32 evidence_source(__u64 status) {
    return source_of(status) & STATUS_SOURCE_OUTSIDE ? STATUS_SOURCE_OUTSIDE : source_of(status);
}

static __always_inline void count_failed_handshake(const struct flow *flow, __u32 source, __u32 now,
                                                   enum handshake result) {
    struct service *service = service_of(flow->service_id);
    if (service && result == HANDSHAKE_REFUSED)
        __sync_fetch_and_add(&service->refused, 1);
    else if (service && flow->protocol != IPPROTO_UDP)
        __sync_fetch_and_add(&service->unanswered, 1);
    // With no agent to sweep, a flow may be found long after it failed, and is then no news of its backend.
    if ((__s32)(now - flow->created) <= EVIDENCE_RECENT_SECONDS)
        record_failure(flow, source, now, result);
}

static __always_inline void count_error_about(const struct flow *flow) {
    struct service *service = service_of(flow->service_id);
    if (service)
        __sync_fetch_and_add(&service->icmp_errors, 1);
    record_icmp_error(flow);
}

// Settles a handshake that has had no reply. HANDSHAKE_NONE counts it nowhere. Returns whether it was
// settled.
__noinline int settle_handshake(struct flow_handle *handle, __u32 now, enum handshake result) {
    struct flow_page *page = handle ? page_of(handle) : NULL;
    if (!page)
        return false;
    struct flow_record *record = &page->records[index_in_page(handle)];
    if (!is_unsettled(record, handle->status) || !lock_flow(page, handle))
        return false;
    record->flow.flags |= FLOW_SETTLED;
    if (result != HANDSHAKE_NONE)
        count_failed_handshake(&record->flow, evidence_source(handle->status), now, result);
    unlock_flow(page, handle);
    return true;
}

// Keeps the packet's copy of the flow current, because later steps write its flags back.
static __always_inline void settle_for_packet(struct packet *packet, enum handshake result) {
    if (settle_handshake(&packet->handle, packet->now, result))
        packet->flow.flags |= FLOW_SETTLED;
}

// For the packet that has just set STATE_ANSWERED. `start` is the handshake_start from before.
__noinline int count_first_reply(const struct packet *packet, __u32 start) {
    if (!packet || !start || (packet->flow.flags & (FLOW_SETTLED | FLOW_PROBE)))
        return 0;
    const struct flow *flow = &packet->flow;
    __u64 status = packet->handle.status;
    if (phase_of(status) == PHASE_RESET) {
        count_failed_handshake(flow, evidence_source(status), packet->now, HANDSHAKE_REFUSED);
        return 0;
    }
    __u32 took = (handshake_clock() - start) | 1;
    // A SYN-ACK that lost a race for the status has overwritten the start.
    bool is_plausible = took <= (packet->now - flow->created + 2) * MICROSECONDS;
    return record_answer(flow, evidence_source(status), packet->now, is_plausible ? took : 0);
}

// For an ICMP error about a request. One about the packet's size or hop limit leaves the handshake open.
__noinline int count_icmp_error(struct packet *packet) {
    if (!packet || !packet->flow.service_id || (packet->flow.flags & FLOW_PROBE))
        return 0;
    count_error_about(&packet->flow);
    if (packet->icmp_result != HANDSHAKE_NONE)
        settle_for_packet(packet, packet->icmp_result);
    return 0;
}

// A hook passes its verdict on a flow's packet through this. If veer itself dropped or refused a request, the
// silence that follows is not the backend's.
static __always_inline int excuse_backend(struct packet *packet, int verdict) {
    if (UNLIKELY(packet->is_rejected) && is_request(packet))
        settle_for_packet(packet, HANDSHAKE_NONE);
    return verdict;
}
