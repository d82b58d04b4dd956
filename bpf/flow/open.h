// Putting a new flow in the table.
#pragma once

#include "claim.h"
#include "sideline.h"
#include "young.h"

// A bridge may flood a request to all its ports, so only the first answer tells which pod is the backend.
static __always_inline void expect_answers(struct packet *packet) {
    if (is_bridged_pod(&packet->device))
        packet->reply.from_ifindex = packet->device.routed_ifindex;
    else
        expect_from(&packet->reply, &packet->device);
}

// Starts packet->reply as the partner of packet->flow: it turns an answer back into one to this packet.
static __always_inline void draft_reply(struct packet *packet, enum flow_role role) {
    const struct flow_entry *flow = &packet->flow;
    packet->reply = (struct flow_entry){
        .id = flow->id,
        .path = flow->path,
        .role = role,
        .to_ifindex = packet->device.routed_ifindex,
        .service_id = flow->service_id,
        .created = packet->now,
        .last_seen = packet->now,
        .status = (__u64)flow->id << STATUS_ID_SHIFT,
    };
    reverse_key(&packet->reply.to, &packet->ip.key, packet->ip.key.side);
}

// Starts packet->flow and packet->reply as a flow that changes nothing yet.
__noinline int draft_flow(struct packet *packet, enum flow_path path, __u64 service_id) {
    if (!packet)
        return 0;
    __u32 id = bpf_get_prandom_u32() | 1;
    packet->flow = (struct flow_entry){
        .id = id,
        .to = packet->ip.key,
        .path = path,
        .role = ROLE_HEAD,
        .service_id = service_id,
        .created = packet->now,
        .last_seen = packet->now,
        .first_seq = packet->seq,
        .bytes = packet->ip.length,
        .status = (__u64)id << STATUS_ID_SHIFT,
    };
    // Only a flow through the stack is undone on the way out.
    packet->flow.to.side = path == PATH_STACK ? SIDE_EGRESS : SIDE_INGRESS;
    expect_from(&packet->flow, &packet->device);
    draft_reply(packet, ROLE_REPLY);
    return 0;
}

// Its address and port are chosen at the device that the kernel routes the flow to.
static __always_inline int insert_pending_snat(struct packet *packet) {
    struct flow_entry *snat = &packet->reply;
    draft_reply(packet, ROLE_SNAT);
    snat->to = packet->flow.to;
    snat->to.side = SIDE_INGRESS;
    return flow_insert(&packet->flow.to, snat);
}

// The head goes in last, so no packet ever finds half a flow.
static __always_inline int insert_head(struct packet *packet, struct flow_usage *usage) {
    int error = packet->flow.flags & ENTRY_HAS_SNAT_PAIR ? insert_pending_snat(packet) : 0;
    if (!error)
        error = flow_insert(&packet->ip.key, &packet->flow);
    if (error) {
        remove_followers(&packet->flow.to, packet->flow.id, packet->flow.flags);
        return error;
    }
    __sync_fetch_and_add(&usage->flows, 1);
    __sync_fetch_and_add(&usage->half_open, 1);
    if (packet->flow.flags & ENTRY_COUNTED)
        count_connection(&packet->flow, 1);
    if (packet->flow.flags & ENTRY_SECOND_CHOICE)
        remember_suspect(packet);
    if (!watch_new_flow(packet))
        return 0;
    remove_flow(&packet->ip.key, packet->flow.id);
    return -ENOMEM;
}

// Inserts the drafted flow, and leaves in packet->flow the one to use. Returns why it could not, or
// DROP_NONE. With `exact`, the flow keeps its source port whoever else has it.
__noinline int open_flow(struct __sk_buff *skb, struct packet *packet, bool exact) {
    const struct config *settings = only_entry(&config);
    struct flow_usage *usage = only_entry(&flow_usage);
    if (!packet || !settings || !usage)
        return DROP_NO_MEMORY;
    if (usage->flows >= settings->max_flows)
        return DROP_TABLE_FULL;
    if (usage->half_open >= settings->max_half_open)
        return DROP_HALF_OPEN_LIMIT;

    partner_key(&packet->spare_key, &packet->flow);
    int error = exact ? flow_insert(&packet->spare_key, &packet->reply) : 0;
    if (error == -EEXIST) // Such a flow changes nothing, so the packet can do without it.
        return DROP_NONE;
    enum drop_reason reason = exact ? reason_for(error) : claim_reply_tuple(skb, packet);
    if (reason)
        return reason;

    error = insert_head(packet, usage);
    // Two packets of one socket raced, as A and AAAA queries do: the loser joins the winner's flow.
    if (error == -EEXIST)
        return flow_read(&packet->ip.key, &packet->flow) ? DROP_NONE : DROP_UPDATE_RACE;
    if (error)
        return reason_for(error);
    count_event(EVENT_FLOW_OPENED);
    report_connection(packet->flow.service_id);
    trace_flow(packet);
    return DROP_NONE;
}

// The port is published in the status word, where a racing packet or the flow's removal makes it fail.
__noinline int publish_snat(const struct packet *packet) {
    if (!packet)
        return false;
    const struct flow_entry *flow = &packet->flow;
#pragma nounroll
    for (int attempt = 0; attempt < STATE_ATTEMPTS; attempt++) {
        struct flow_entry *live = flow_get(&packet->ip.key);
        if (!live)
            return false;
        __u64 status = ONCE(live->status);
        if (status & MOVE_DONE)
            continue;
        if ((status & ~(__u64)MOVE_CLAIMED) != (__u64)flow->id << STATUS_ID_SHIFT)
            return false;
        live->to.source = flow->to.source;
        __u64 allocated = status | (__u64)flow->to.source_port << STATUS_PORT_SHIFT;
        if (__sync_val_compare_and_swap(&live->status, status, allocated) == status)
            return true;
    }
    return false;
}

// Gives the pending SNAT entry in packet->flow this device's address and a port.
// Returns why it could not, or DROP_NONE.
__noinline int allocate_snat(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return DROP_NO_MEMORY;
    struct flow_entry *flow = &packet->flow;
    if (!take_source_address(packet->device.ifindex, &flow->to.source))
        return DROP_NO_SOURCE_ADDRESS;
    draft_reply(packet, ROLE_SNAT_REPLY);
    expect_answers(packet);
    enum drop_reason reason = claim_reply_tuple(skb, packet);
    if (reason)
        return reason;

    if (publish_snat(packet))
        return DROP_NONE;
    partner_key(&packet->spare_key, flow);
    flow_delete(&packet->spare_key);
    if (!flow_read(&packet->ip.key, flow) || !snat_port(flow->status))
        return DROP_UPDATE_RACE;
    flow->to.source_port = snat_port(flow->status);
    return DROP_NONE;
}
