// Opening a flow: allocating its slot, reserving its tuples and publishing it.
#pragma once

#include "../lib/node.h"
#include "../report/counters.h"
#include "../report/trace.h"
#include "../service/member.h"
#include "../table/allocate.h"
#include "../table/conflict.h"
#include "../table/end.h"
#include "../table/find.h"
#include "../table/handshake.h"
#include "../table/index.h"
#include "../table/pages.h"
#include "../table/port_filter.h"
#include "rebind.h"
#include "reserve.h"
#include "sideline.h"

static __always_inline __u32 expected_device(const struct device_link *link) {
    return link->kind == DEVICE_POD ? link->ifindex | EXPECTED_POD : link->ifindex;
}

// A bridge may flood a request to all its ports, so only the first reply shows which port has the backend.
// Until then, the bridge itself is expected.
static __always_inline __u32 expected_backend_device(const struct device_link *link) {
    return is_bridged_pod(link) ? link->routed_ifindex : expected_device(link);
}

// Initialises packet->flow from the packet, as a flow that translates nothing yet.
static __always_inline void prepare_flow(struct packet *packet, enum flow_path path, __u64 service_id) {
    const struct flow_key *key = &packet->ip.key;
    struct flow *flow = &packet->flow;
    *flow = (struct flow){.path = path, .service_id = service_id};
    flow->client = key->source;
    flow->backend = flow->frontend = key->destination;
    flow->masquerade_port = flow->inner_port = flow->client_port = key->source_port;
    flow->backend_port = flow->frontend_port = key->destination_port;
    flow->protocol = key->protocol;
    flow->created = packet->now;
    packet->first_state = 0;
    flow->return_ifindex = packet->device.routed_ifindex;
    packet->new_directions[DIRECTION_REQUESTS] = (struct flow_direction){
        .bytes = packet->ip.length, .expected = expected_device(&packet->device), .seq = packet->seq};
    // The replies to a pod that has no hook are not seen, so its handshakes cannot be judged.
    if (service_id && !(packet->device.flags & DEVICE_FLAG_UNHOOKED))
        packet->new_directions[DIRECTION_REQUESTS].ack = handshake_clock();
    packet->new_directions[DIRECTION_REPLIES] = (struct flow_direction){.ack = packet->seq + 1};
}

// The source bits of a flow's status. A pod is identified by its veth, because it can forge its address. An
// outside IPv6 client is identified by its /64.
static __always_inline __u64 source_status(const struct flow *flow, __u32 ifindex, bool is_outside) {
    const struct flow_config *settings = only_entry(&flow_config);
    __u64 source = ifindex % STATUS_SOURCE_OUTSIDE;
    if (is_outside && settings) {
        __u64 network = is_v4(&flow->client) ? flow->client.halves[1] : flow->client.halves[0];
        source = mix(mix(settings->hash_key[0], network), 0) >> 48 | STATUS_SOURCE_OUTSIDE;
    }
    return source << STATUS_SOURCE_SHIFT;
}

// Writes packet->flow and its directions to a new slot, and links its original tuple. The slot stays locked.
// Returns a drop reason, or DROP_NONE.
static __always_inline enum drop_reason insert_flow(struct packet *packet, __u32 table, __u64 status,
                                                    bool has_share) {
    struct flow *flow = &packet->flow;
    enum drop_reason reason =
        allocate_slot(packet, table, hash_of(flow, FLOW_HAS_ORIGINAL), status, has_share);
    struct flow_record *record = reason ? NULL : record_of(&packet->handle);
    if (!record)
        return reason ? reason : DROP_TABLE_FULL;
    add_to_port_filter(flow,
                       (flow->flags & (FLOW_MASQUERADES | FLOW_VIA_CONNTRACK)) || (status & STATE_OFFERED));
    __builtin_memcpy(record->directions, packet->new_directions, sizeof(record->directions));
    if (add_tuple(packet, record, FLOW_HAS_ORIGINAL))
        return DROP_NONE;
    free_slot(&packet->handle, END_SILENTLY);
    return DROP_TABLE_FULL;
}

// Like insert_flow, for a flow from another table. The flow keeps all its tuples, and its source's share does
// not apply.
__noinline int insert_copy(struct packet *packet, __u32 table, __u64 status) {
    if (!packet)
        return false;
    __u32 tuples = packet->flow.flags;
    packet->flow.flags &= ~(FLOW_HAS_ORIGINAL | FLOW_HAS_INNER | FLOW_HAS_MASQUERADE | FLOW_HAS_SOCKET);
    struct flow_record *record =
        insert_flow(packet, table, status, false) ? NULL : record_of(&packet->handle);
    if (!record)
        return false;
    if ((!(tuples & FLOW_HAS_INNER) || add_tuple(packet, record, FLOW_HAS_INNER)) &&
        (!(tuples & FLOW_HAS_MASQUERADE) || add_tuple(packet, record, FLOW_HAS_MASQUERADE))) {
        if ((tuples & FLOW_HAS_SOCKET) &&
            link_tuple(&packet->handle, hash_of(&record->flow, FLOW_HAS_SOCKET)))
            record->flow.flags |= FLOW_HAS_SOCKET;
        release_tuples(&packet->handle, &record->flow, ~tuples & FLOW_HAS_ORIGINAL);
        return true;
    }
    free_slot(&packet->handle, END_SILENTLY);
    return false;
}

// Whether this flow keeps the original tuple that it has just linked. Two packets of one socket can race to
// open a flow, as A and AAAA queries do. If each CPU sees the other's locked flow, the one with the higher
// slot withdraws, and the other waits for it to do so.
static __always_inline bool wins_original(struct packet *packet) {
#pragma nounroll
    for (int attempt = 0; attempt < FIND_ATTEMPTS; attempt++) {
        if (!is_candidate_taken(packet, ANY_ROLE, PRESSURE_NONE))
            return true;
        if (!(packet->conflict.status & STATE_LOCKED) ||
            (packet->conflict.slot < packet->handle.slot &&
             phase_of(packet->conflict.status) == phase_of(packet->handle.status)))
            break;
        wait_for_lock(&packet->conflict);
    }
    return false;
}

// Inserts the prepared flow, and leaves the flow to use in packet->flow: that is another CPU's if it won the
// race. With `exact`, the flow keeps its source port even if that is in use. Returns a drop reason, or
// DROP_NONE.
__noinline int open_flow(struct __sk_buff *skb, struct packet *packet, bool exact) {
    if (!packet)
        return DROP_TABLE_FULL;
    struct flow *flow = &packet->flow;
    bool inbound = packet->ip.key.side == SIDE_INGRESS;
    __u32 came_by = inbound ? packet->device.ifindex : ONCE(skb->ingress_ifindex);
    bool is_outside = inbound && packet->device.kind == DEVICE_UPLINK;
    __u64 status =
        seen_at(source_status(flow, came_by ? came_by : LOOPBACK_IFINDEX, is_outside), packet->now) |
        (flow->protocol == IPPROTO_UDP ? PHASE_UDP_UNANSWERED : PHASE_SYN_SENT) | packet->first_state;
    enum drop_reason reason = insert_flow(packet, table_for_new_flows(), status, true);
    struct flow_page *page = reason ? NULL : page_of(&packet->handle);
    if (!page)
        return reason;
    if (!wins_original(packet)) {
        free_slot(&packet->handle, END_SILENTLY);
        packet->first_state = 0;
        return find_flow(packet) == FOUND_FLOW ? DROP_NONE : DROP_UPDATE_RACE;
    }
    bool masquerades_now = (flow->flags & FLOW_MASQUERADES) && flow->path != PATH_STACK;
    if (exact ? !add_tuple(packet, &page->records[index_in_page(&packet->handle)], FLOW_HAS_INNER)
              : !reserve_source_port(skb, packet, masquerades_now ? FLOW_HAS_MASQUERADE : FLOW_HAS_INNER)) {
        free_slot(&packet->handle, END_SILENTLY);
        return DROP_NO_SOURCE_PORT;
    }
    page->records[index_in_page(&packet->handle)].flow.masquerade_port = flow->masquerade_port;
    if (flow->path == PATH_NODE && masquerades_now && read_socket_tuple(skb, packet))
        add_socket_tuple(packet, &page->records[index_in_page(&packet->handle)]);
    if (flow->flags & FLOW_COUNTED)
        count_connection(flow, 1);
    // Cached verdicts do not cover the source port that the flow was given.
    if (bpf_ntohs(flow->inner_port) < VERDICT_FIRST_PORT)
        packet->handle.status &= ~(__u64)STATE_SHORTCUT;
    unlock_flow(page, &packet->handle);

    set_role(packet, ROLE_FORWARD);
    packet->bytes_before = 0;
    if (flow->flags & FLOW_SECOND_CHOICE)
        record_first_attempt(packet);
    count_event(EVENT_FLOW_OPENED);
    if (flow->flags & FLOW_VIA_CONNTRACK)
        count_event(EVENT_CONNTRACK_FLOW_OPENED);
    if (is_untracked(packet->handle.status))
        count_event(EVENT_UNTRACKED_FLOW_OPENED);
    if (!(flow->flags & (FLOW_PROBE | FLOW_SETTLED | FLOW_DECLINED))) // The last two were counted before.
        report_connection(flow->service_id);
    trace_flow(packet);
    return DROP_NONE;
}
