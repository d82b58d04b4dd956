// Ending a flow: removing its tuples from the index, reporting its counters and freeing its slot.
#pragma once

#include "../report/counters.h"
#include "../report/trace.h"
#include "../service/member.h"
#include "find.h"
#include "handshake.h"
#include "index.h"
#include "pages.h"

// Called exactly once for a flow: by the CPU that closes it, or else by the one that ends it while it is
// open.
static __always_inline void report_close(const struct flow *flow, __u64 status) {
    if (flow->flags & FLOW_COUNTED)
        count_connection(flow, -1);
    if ((status & STATE_ANSWERED) || flow->protocol == IPPROTO_UDP ||
        (flow->flags & (FLOW_SETTLED | FLOW_PROBE)))
        return;
    struct service *service = service_of(flow->service_id);
    if (service)
        __sync_fetch_and_add(&service->unanswered, 1);
}

// Removes tuples of a locked flow from the index. `which` is a mask of FLOW_HAS_ flags.
static __always_inline void release_tuples(const struct flow_handle *handle, struct flow *flow, __u32 which) {
    which &= flow->flags;
    if (which & FLOW_HAS_ORIGINAL)
        unlink_tuple(handle, hash_of(flow, FLOW_HAS_ORIGINAL));
    if (which & FLOW_HAS_INNER)
        unlink_tuple(handle, hash_of(flow, FLOW_HAS_INNER));
    if (which & FLOW_HAS_MASQUERADE)
        unlink_tuple(handle, hash_of(flow, FLOW_HAS_MASQUERADE));
    flow->flags &= ~which;
}

static __always_inline void release_socket_tuple(const struct flow_handle *handle,
                                                 struct flow_record *record) {
    if (record->flow.flags & FLOW_HAS_SOCKET)
        unlink_tuple(handle, hash_of(&record->flow, FLOW_HAS_SOCKET));
    record->flow.flags &= ~FLOW_HAS_SOCKET;
}

static __always_inline enum event eviction_event(__u64 status) {
    if (is_closed(status))
        return EVENT_EVICTED_CLOSED;
    return phase_of(status) == PHASE_UDP_ANSWERED ? EVENT_EVICTED_UDP : EVENT_EVICTED_HALF_OPEN;
}

enum end_flags {
    END_SILENTLY = 1, // Report nothing: the flow was never counted, or has moved to another table.
    END_KEEPS_LOCK = 2,
};

// Empties a locked slot, and unlocks it unless END_KEEPS_LOCK is given.
__noinline int free_slot(struct flow_handle *handle, __u32 end_flags) {
    struct flow_page *page = handle ? page_of(handle) : NULL;
    if (!page)
        return false;
    struct flow_record *record = &page->records[index_in_page(handle)];
    release_tuples(handle, &record->flow, FLOW_HAS_ORIGINAL | FLOW_HAS_INNER | FLOW_HAS_MASQUERADE);
    release_socket_tuple(handle, record);
    if (!(end_flags & END_SILENTLY)) {
        report_bytes(record);
        if (!is_closed(handle->status))
            report_close(&record->flow, handle->status);
    }
    handle->status &= VERSION_MASK | STATE_LOCKED;
    if (!(end_flags & END_KEEPS_LOCK))
        unlock_flow(page, handle);
    return true;
}

// Fails if the status has changed since the handle was read, for example because a packet has just refreshed
// the flow.
static __always_inline bool end_flow(struct flow_handle *handle) {
    struct flow_page *page = page_of(handle);
    return page && lock_flow(page, handle) && free_slot(handle, 0);
}

// Frees the original tuple of the packet's flow for a new flow. The backend of a masqueraded connection may
// be in TIME-WAIT, so such a flow stays in the table to keep other clients from its remaining tuples.
static __always_inline bool supersede_flow(struct packet *packet) {
    struct flow_handle *handle = &packet->handle;
    if (packet->is_retry) // The backend is about to be replaced for its silence.
        settle_for_packet(packet, HANDSHAKE_UNANSWERED);
    packet->released = packet->to;
    packet->has_released = is_closed(handle->status);
    if (phase_of(handle->status) != PHASE_TIME_WAIT || !(packet->flow.flags & FLOW_HAS_MASQUERADE))
        return end_flow(handle);
    struct flow_page *page = page_of(handle);
    if (!page || !lock_flow(page, handle))
        return false;
    release_tuples(handle, &page->records[index_in_page(handle)].flow, FLOW_HAS_ORIGINAL);
    release_socket_tuple(handle, &page->records[index_in_page(handle)]);
    unlock_flow(page, handle);
    return true;
}
