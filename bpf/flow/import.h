// Importing a flow from layout 1's table, on its first packet after the hooks have switched, or else when the
// agent asks. Nothing adds to the old table by then, so its entries can be read in place. If two CPUs import
// the same flow, the one that wins the original tuple keeps its copy, and only then deletes the old entries.
#pragma once

#include "../send/next_hop.h"
#include "../table/end.h"
#include "../table/layout_1.h"
#include "../table/pages.h"
#include "../table/port_filter.h"
#include "open.h"
#include "reserve.h"
#include "state.h"

// Turns the key of any of a flow's entries into the key of its forward entry.
__noinline int find_forward_entry(struct flow_key *key) {
#pragma nounroll
    for (int step = 0; key && step < 3; step++) {
        const struct layout_1_entry *entry = layout_1_entry(*key);
        if (!entry || entry->role == LAYOUT_1_FORWARD)
            return entry != NULL;
        struct flow_key from = entry->role == LAYOUT_1_SNAT ? *key : entry->to;
        if (entry->role == LAYOUT_1_SNAT_REVERSE)
            *key = from;
        else
            reverse_key(key, &from, from.side);
    }
    return false;
}

// Reads the entry with `key` into one direction of the flow. Returns the second of its last packet, or 0.
__noinline int import_direction(struct packet *packet, const struct flow_key *key, bool requests) {
    const struct layout_1_entry *entry = packet && key ? layout_1_entry(*key) : NULL;
    if (!entry)
        return 0;
    struct flow_direction *own =
        requests ? &packet->new_directions[DIRECTION_REQUESTS] : &packet->new_directions[DIRECTION_REPLIES];
    own->bytes = entry->bytes;
    own->bytes_reported = entry->bytes_reported;
    own->expected = entry->from_ifindex | (entry->flags & LAYOUT_1_FROM_POD ? EXPECTED_POD : 0);
    own->seq = key->protocol == IPPROTO_UDP ? entry->epoch : entry->first_seq;
    if (entry->last_ack)
        own->ack = entry->last_ack;
    if (!requests)
        packet->flow.return_ifindex = entry->to_ifindex;
    if (entry->flags & LAYOUT_1_TO_POD) {
        struct next_hop hop = hop_to(entry->macs, entry->macs + ETH_ALEN, entry->to_ifindex);
        hop.into_pod = true;
        write_hop(packet, &own->hop, hop);
    }
    return (int)entry->last_seen;
}

// Fills packet->flow from the forward entry with `key`. Returns the entry's flags << 16 | its state, or -1.
__noinline int import_forward_entry(struct packet *packet, const struct flow_key *key) {
    const struct layout_1_entry *entry = packet && key ? layout_1_entry(*key) : NULL;
    if (!entry)
        return -1;
    const struct flow_key *to = &entry->to;
    bool masquerades =
        !same_address(&to->source, &key->source) || (entry->path == PATH_NODE && entry->service_id);
    packet->flow = (struct flow){
        .client = key->source,
        .frontend = key->destination,
        .backend = to->destination,
        .masquerade = to->source,
        .client_port = key->source_port,
        .frontend_port = key->destination_port,
        .backend_port = to->destination_port,
        .inner_port = to->source_port,
        .masquerade_port = to->source_port,
        .protocol = key->protocol,
        .path = entry->path,
        .flags = FLOW_HAS_ORIGINAL | (masquerades ? FLOW_MASQUERADES | FLOW_HAS_MASQUERADE : FLOW_HAS_INNER) |
                 (entry->flags & LAYOUT_1_TO_NODE) * (FLOW_TO_NODE / LAYOUT_1_TO_NODE) |
                 (entry->flags & (LAYOUT_1_COUNTED | LAYOUT_1_SIDELINES)) / (LAYOUT_1_COUNTED / FLOW_COUNTED),
        .service_id = entry->service_id,
        .created = entry->created,
    };
    // Layout 1 did not record whether a flow was really the node's, nor whether its socket was bound.
    if (entry->path == PATH_NODE)
        packet->flow.flags |= FLOW_BOUND | FLOW_MAYBE_UNHOOKED;
    packet->new_directions[DIRECTION_REQUESTS] = (struct flow_direction){};
    packet->new_directions[DIRECTION_REPLIES] = (struct flow_direction){.ack = entry->first_seq + 1};
    packet->imported[LAYOUT_1_SNAT] = *to;
    reverse_key(&packet->imported[LAYOUT_1_REVERSE], to, to->side);
    return entry->flags << 16 | entry->state;
}
_Static_assert(LAYOUT_1_SIDELINES / LAYOUT_1_COUNTED == FLOW_SIDELINES / FLOW_COUNTED,
               "import_forward_entry shifts both");

// Adds the masquerade tuple of a flow through the stack.
__noinline int import_snat(struct packet *packet) {
    const struct layout_1_entry *snat = packet ? layout_1_entry(packet->imported[LAYOUT_1_SNAT]) : NULL;
    if (!snat)
        return 0;
    struct flow_key *reply = &packet->imported[LAYOUT_1_SNAT_REVERSE];
    reverse_key(reply, &snat->to, SIDE_INGRESS);
    reply->destination_port = snat->snat_port;
    if (snat->flags & LAYOUT_1_IDENTITY_NAT)
        return 0;
    packet->flow.flags |= FLOW_MASQUERADES;
    const struct layout_1_entry *answer = snat->snat_port ? layout_1_entry(*reply) : NULL;
    if (!answer)
        return 0;
    packet->flow.flags |= FLOW_HAS_MASQUERADE;
    packet->flow.masquerade = reply->destination;
    packet->flow.masquerade_port = reply->destination_port;
    packet->new_directions[DIRECTION_REPLIES].expected =
        answer->from_ifindex | (answer->flags & LAYOUT_1_FROM_POD ? EXPECTED_POD : 0);
    return 0;
}

// Converts layout 1's flags and state to a status. Layout 1 did not record whether a FIN was acknowledged.
// Nearly all are, so that is assumed.
__noinline int import_state(__u32 old, bool is_udp, bool is_stream) {
    __u32 state = old & LAYOUT_1_ANSWERED ? STATE_ANSWERED : 0;
    if (old >> 16 & LAYOUT_1_SHORTCUT)
        state |= STATE_OFFERED | STATE_SHORTCUT;
    if (is_udp)
        return (int)(state | (!(old & LAYOUT_1_ANSWERED) ? PHASE_UDP_UNANSWERED
                              : is_stream                ? PHASE_UDP_STREAM
                                                         : PHASE_UDP_ANSWERED));
    if (old & (LAYOUT_1_CUT | LAYOUT_1_RESET))
        return (int)(state | (old & LAYOUT_1_CUT ? PHASE_CUT : PHASE_RESET));
    if (!(old & LAYOUT_1_ESTABLISHED))
        return (int)(state | (old & LAYOUT_1_ANSWERED ? PHASE_SYN_RECEIVED : PHASE_SYN_SENT));
    state |= STATE_ESTABLISHED | (old & LAYOUT_1_MAYBE_RESET ? STATE_MAYBE_RESET : 0) |
             (old & LAYOUT_1_CLIENT_FIN ? STATE_CLIENT_FIN | STATE_CLIENT_FIN_ACKED : 0) |
             (old & LAYOUT_1_BACKEND_FIN ? STATE_BACKEND_FIN | STATE_BACKEND_FIN_ACKED : 0);
    return (int)(state | phase_of_connection(state, false));
}

__noinline int delete_layout_1_entry(const struct flow_key *key) {
    if (!key)
        return 0;
    struct flow_key copy = *key;
#pragma unroll
    for (__u32 slot = 0; slot < 2; slot++) {
        void *table = layout_1_table(slot);
        if (table)
            bpf_map_delete_elem(table, &copy);
    }
    return 0;
}

// Imports the flow that has an entry with `key`, if there is one. Returns false if the table has no free
// slot, or another CPU is importing the same flow.
__noinline int import_flow(struct packet *packet, const struct flow_key *key) {
    if (!packet || !key)
        return true;
    struct flow_key *keys = packet->imported;
    keys[LAYOUT_1_FORWARD] = *key;
    keys[LAYOUT_1_SNAT_REVERSE] = (struct flow_key){};
    int old = find_forward_entry(&keys[LAYOUT_1_FORWARD])
                  ? import_forward_entry(packet, &keys[LAYOUT_1_FORWARD])
                  : -1;
    if (old < 0)
        return true;
    __u32 last_seen = import_direction(packet, &keys[LAYOUT_1_FORWARD], true);
    __u32 answered = import_direction(packet, &keys[LAYOUT_1_REVERSE], false);
    last_seen = answered > last_seen ? answered : last_seen;
    bool has_snat = old >> 16 & LAYOUT_1_HAS_SNAT_PAIR;
    if (has_snat)
        import_snat(packet);

    const struct flow *flow = &packet->flow;
    bool is_from_node = starts_on_egress(flow);
    __u32 expected = packet->new_directions[DIRECTION_REQUESTS].expected;
    __u64 status = source_status(flow, is_from_node ? LOOPBACK_IFINDEX : expected,
                                 !is_from_node && !(expected & EXPECTED_POD)) |
                   (__u32)import_state(old, flow->protocol == IPPROTO_UDP,
                                       last_seen - flow->created > UDP_STREAM_AGE_SECONDS);
    if (!insert_copy(packet, table_for_new_flows(), seen_at(status, last_seen)))
        return false;
    struct flow_page *page = page_of(&packet->handle);
    set_candidate(packet, FLOW_HAS_ORIGINAL);
    if (!page || !wins_original(packet)) {
        free_slot(&packet->handle, END_SILENTLY);
        return false;
    }
    unlock_flow(page, &packet->handle);
#pragma nounroll
    for (int role = LAYOUT_1_FORWARD; role <= (has_snat ? LAYOUT_1_SNAT_REVERSE : LAYOUT_1_REVERSE); role++)
        delete_layout_1_entry(&keys[role]);
    return true;
}
