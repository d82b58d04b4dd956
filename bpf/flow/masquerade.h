// Masquerading: giving a flow the address of the device that its requests leave by, and changing that address
// when it is no longer usable.
#pragma once

#include "../lib/node.h"
#include "../packet/cpu_cache.h"
#include "../table/end.h"
#include "../table/find.h"
#include "../table/pages.h"
#include "open.h"
#include "reserve.h"

static __always_inline void use_source(struct packet *packet, const struct address *source,
                                       bool is_borrowed) {
    packet->flow.masquerade = *source;
    packet->flow.flags =
        (packet->flow.flags & ~FLOW_BORROWS_SOURCE) | (is_borrowed ? FLOW_BORROWS_SOURCE : 0);
}

static __always_inline bool has_frontend_as_source(const struct flow *flow) {
    return (flow->flags & FLOW_HAIRPIN) && same_address(&flow->frontend, &flow->masquerade);
}

static __always_inline bool has_source_of(struct packet *packet, __u32 ifindex) {
    if (has_frontend_as_source(&packet->flow))
        return true;
    const struct address *source = source_on(packet, ifindex);
    return source && same_address(source, &packet->flow.masquerade);
}

// Whether the flow keeps its masquerade address on that device. A UDP flow changes address when its route
// moves to another device, and gives up a borrowed address once the device has its own, because the backend
// may have no route to the old one. A TCP connection would survive neither change, so it keeps its address
// for as long as the node has it.
__noinline int keeps_source(struct packet *packet, __u32 ifindex) {
    const struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record || !(packet->flow.flags & FLOW_HAS_MASQUERADE))
        return false;
    const struct device *out = source_on(packet, ifindex) ? cached_device(packet, ifindex) : NULL;
    __u32 before = record->directions[DIRECTION_REPLIES].expected & ~EXPECTED_POD;
    bool moved = packet->flow.protocol == IPPROTO_UDP && out &&
                 ((before != ifindex && before != out->link.routed_ifindex) ||
                  ((packet->flow.flags & FLOW_BORROWS_SOURCE) && !borrows_source(packet, out)));
    return has_source_of(packet, ifindex) || (!moved && is_local_address(&packet->flow.masquerade));
}

// Gives the flow the masquerade address of that device and reserves a port, unless the flow keeps its source.
// Returns a drop reason, or DROP_NONE.
__noinline int change_source(struct __sk_buff *skb, struct packet *packet, __u32 ifindex) {
    if (keeps_source(packet, ifindex))
        return DROP_NONE;
    struct flow_page *page = packet ? page_of(&packet->handle) : NULL;
    const struct device *out = page ? cached_device(packet, ifindex) : NULL;
    const struct address *source = out ? source_in(packet, out) : NULL;
    if (out && has_frontend_as_source(&packet->flow))
        source = &packet->flow.frontend;
    if (!source)
        return DROP_NO_SOURCE_ADDRESS;
    struct flow_record *record = &page->records[index_in_page(&packet->handle)];
    struct flow *flow = &packet->flow;
    if (!lock_flow(page, &packet->handle))
        return DROP_UPDATE_RACE;
    if (flow->flags & FLOW_HAS_MASQUERADE)
        count_event(EVENT_SOURCE_CHANGED);
    release_tuples(&packet->handle, flow, FLOW_HAS_MASQUERADE);
    use_source(packet, source, borrows_source(packet, out));
    record->flow.flags = flow->flags;
    record->directions[DIRECTION_REPLIES].expected = expected_backend_device(&out->link);
    bool has_port = reserve_source_port(skb, packet, FLOW_HAS_MASQUERADE);
    unlock_flow(page, &packet->handle);
    set_role(packet, packet->role);
    return has_port ? DROP_NONE : DROP_NO_SOURCE_PORT;
}

// A quick check of whether the flow's masquerade address may have to be set or changed for that device.
static __always_inline bool needs_another_source(struct packet *packet, __u32 ifindex) {
    __u32 flags = packet->flow.flags;
    return (flags & (FLOW_MASQUERADES | FLOW_TO_NODE)) == FLOW_MASQUERADES && is_request(packet) &&
           !((flags & FLOW_HAS_MASQUERADE) && has_source_of(packet, ifindex));
}

// Masquerades a request that is about to leave by that device, if its flow needs that. Returns a drop reason,
// or DROP_NONE.
static __always_inline enum drop_reason masquerade(struct __sk_buff *skb, struct packet *packet,
                                                   __u32 ifindex) {
    if (!needs_another_source(packet, ifindex))
        return DROP_NONE;
    enum drop_reason reason = DROP_UPDATE_RACE;
#pragma nounroll
    for (int attempt = 0; attempt < FIND_ATTEMPTS && reason == DROP_UPDATE_RACE; attempt++) {
        if (attempt > 0 && find_flow(packet) != FOUND_FLOW)
            break;
        reason = change_source(skb, packet, ifindex);
    }
    return reason;
}
