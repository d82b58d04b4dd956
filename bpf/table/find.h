// Finding the flow that a packet belongs to, and the tuple that the packet is rewritten to.
#pragma once

#include "index.h"
#include "pages.h"
#include "port_filter.h"

#define FIND_ATTEMPTS 4

enum lookup_result { FOUND_NOTHING, FOUND_FLOW, FOUND_LOCKED };

// The two ends of one of a flow's tuples, in the direction of a request.
struct ends {
    const struct address *source;
    const struct address *destination;
    __be16 source_port;
    __be16 destination_port;
};

// The node's flows cache no next hop, so that field stores the socket's address (see flow/rebind.h).
static __always_inline struct address *socket_address_in(const struct flow_record *record) {
    return (struct address *)&record->directions[DIRECTION_REQUESTS].hop;
}

// `which` is one FLOW_HAS_ flag. For FLOW_HAS_SOCKET, `flow` must point into a flow_record and not to a copy.
static __always_inline struct ends ends_of(const struct flow *flow, __u32 which) {
    if (which == FLOW_HAS_ORIGINAL)
        return (struct ends){&flow->client, &flow->frontend, flow->client_port, flow->frontend_port};
    if (which == FLOW_HAS_SOCKET)
        return (struct ends){socket_address_in((const struct flow_record *)flow), &flow->frontend,
                             flow->inner_port, flow->frontend_port};
    if (which == FLOW_HAS_INNER)
        return (struct ends){&flow->client, &flow->backend, flow->inner_port, flow->backend_port};
    return (struct ends){&flow->masquerade, &flow->backend, flow->masquerade_port, flow->backend_port};
}

static __always_inline struct ends reversed(struct ends ends) {
    return (struct ends){ends.destination, ends.source, ends.destination_port, ends.source_port};
}

static __always_inline void set_ends(struct flow_key *key, struct ends ends, __u8 protocol) {
    key->source_port = ends.source_port;
    key->destination_port = ends.destination_port;
    key->protocol = protocol;
    key->source = *ends.source;
    key->destination = *ends.destination;
}

static __always_inline void tuple_of(struct flow_key *tuple, const struct flow *flow, __u32 which) {
    set_ends(tuple, ends_of(flow, which), flow->protocol);
    tuple->side = which != FLOW_HAS_ORIGINAL || starts_on_egress(flow) ? SIDE_EGRESS : SIDE_INGRESS;
}

static __always_inline __u64 hash_of(const struct flow *flow, __u32 which) {
    struct ends ends = ends_of(flow, which);
    return hash_ends(ends.source, ends.source_port, ends.destination, ends.destination_port, flow->protocol);
}

// Whether the flow has the tuple `which`, and `key` matches it: as a request if `is_request`, and otherwise
// as a reply.
static __always_inline bool has_tuple(const struct flow *flow, __u32 which, const struct flow_key *key,
                                      bool is_request) {
    struct ends ends = is_request ? ends_of(flow, which) : reversed(ends_of(flow, which));
    return ends.source_port == key->source_port && ends.destination_port == key->destination_port &&
           (flow->flags & which) && flow->protocol == key->protocol &&
           same_address(ends.source, &key->source) && same_address(ends.destination, &key->destination);
}

// The tuple with which the flow's requests leave the node.
static __always_inline __u32 external_tuple(const struct flow *flow) {
    return flow->flags & FLOW_HAS_MASQUERADE ? FLOW_HAS_MASQUERADE : FLOW_HAS_INNER;
}

// When conntrack translates, the hooks on both sides see the packets as they are on the wire.
static __always_inline enum flow_role role_via_conntrack(const struct flow *flow,
                                                         const struct flow_key *key) {
    if (flow->path == PATH_NODE && has_tuple(flow, FLOW_HAS_MASQUERADE, key, key->side == SIDE_EGRESS))
        return key->side == SIDE_EGRESS ? ROLE_FORWARD : ROLE_REVERSE;
    if (flow->path == PATH_NODE)
        return ROLE_NONE;
    if (key->side == SIDE_INGRESS)
        return has_tuple(flow, external_tuple(flow), key, false) ? ROLE_SNAT_REVERSE : ROLE_NONE;
    if (has_tuple(flow, FLOW_HAS_ORIGINAL, key, false))
        return ROLE_REVERSE;
    return has_tuple(flow, external_tuple(flow), key, true) ? ROLE_SNAT : ROLE_NONE;
}

// At the entry node, only a request that is being checked and the node's answer to it meet the egress hook,
// with either tuple (see tunnel/firewall.h).
static __always_inline enum flow_role role_at_entry(const struct flow *flow, const struct flow_key *key) {
    if (has_tuple(flow, FLOW_HAS_ORIGINAL, key, false))
        return key->side == SIDE_EGRESS ? ROLE_SNAT_REVERSE : ROLE_REVERSE;
    if (key->side == SIDE_INGRESS)
        return ROLE_NONE;
    if (has_tuple(flow, FLOW_HAS_INNER, key, true) || has_tuple(flow, FLOW_HAS_ORIGINAL, key, true))
        return ROLE_SNAT;
    return has_tuple(flow, FLOW_HAS_INNER, key, false) ? ROLE_SNAT_REVERSE : ROLE_NONE;
}

static __always_inline enum flow_role role_of(const struct flow *flow, __u64 status,
                                              const struct flow_key *key) {
    bool on_egress = key->side == SIDE_EGRESS;
    if (on_egress == starts_on_egress(flow) && has_tuple(flow, FLOW_HAS_ORIGINAL, key, true))
        return ROLE_FORWARD;
    bool through_stack = flow->path == PATH_STACK;
    bool masquerades = flow->flags & FLOW_MASQUERADES;
    // Only a flow through the stack has its replies translated on egress.
    if (on_egress && through_stack && has_tuple(flow, FLOW_HAS_INNER, key, false))
        return ROLE_REVERSE;
    if (UNLIKELY(flow->path == PATH_TUNNEL))
        return role_at_entry(flow, key);
    if (flow->flags & FLOW_VIA_CONNTRACK)
        return role_via_conntrack(flow, key);
    if (is_untracked(status))
        return !on_egress && has_tuple(flow, external_tuple(flow), key, false) ? ROLE_REVERSE : ROLE_NONE;
    if (through_stack && !masquerades && !(status & STATE_SHORTCUT) && !(flow->flags & FLOW_SAMPLE))
        return ROLE_NONE;
    if (on_egress)
        return through_stack && has_tuple(flow, FLOW_HAS_INNER, key, true) ? ROLE_SNAT : ROLE_NONE;
    if (masquerades ? has_tuple(flow, FLOW_HAS_MASQUERADE, key, false)
                    : has_tuple(flow, FLOW_HAS_INNER, key, false))
        return through_stack ? ROLE_SNAT_REVERSE : ROLE_REVERSE;
    return ROLE_NONE;
}

static __always_inline bool is_request(const struct packet *packet) {
    return packet->role & (ROLE_FORWARD | ROLE_SNAT);
}

static __always_inline struct flow_direction *direction_in(struct flow_record *record, bool requests) {
    return requests ? &record->directions[DIRECTION_REQUESTS] : &record->directions[DIRECTION_REPLIES];
}

// Sets the packet's role in packet->flow, and the tuple packet->to that follows from it.
static __always_inline void set_role(struct packet *packet, enum flow_role role) {
    const struct flow *flow = &packet->flow;
    bool is_masqueraded = (flow->flags & FLOW_MASQUERADES) && (role == ROLE_SNAT || flow->path != PATH_STACK);
    packet->role = role;
    packet->service_id = flow->service_id;
    if (role == ROLE_REVERSE)
        set_ends(&packet->to, reversed(ends_of(flow, FLOW_HAS_ORIGINAL)), flow->protocol);
    else if (role == ROLE_SNAT_REVERSE)
        set_ends(&packet->to, reversed(ends_of(flow, FLOW_HAS_INNER)), flow->protocol);
    else
        set_ends(&packet->to, ends_of(flow, is_masqueraded ? FLOW_HAS_MASQUERADE : FLOW_HAS_INNER),
                 flow->protocol);
}

// If the flow in that slot is the packet's, sets packet->handle and packet->flow. This is the reader's side
// of the sequence lock in pages.h.
static __always_inline enum lookup_result read_flow(struct packet *packet, __u32 table, __u32 slot) {
    const struct flow_config *settings = only_entry(&flow_config);
    const struct flow_page *page = page_at(table, slot / PAGE_FLOWS);
    if (!page || !settings)
        return FOUND_NOTHING;
    __u64 index = slot % PAGE_FLOWS;
    __u64 status = ONCE(page->statuses[index]);
    memory_barrier();
    packet->flow = page->records[index].flow;
    memory_barrier();
    bool is_whole = !(status & STATE_LOCKED) && !((status ^ ONCE(page->statuses[index])) & VERSION_MASK);
    // A writer overwrites a tuple that it keeps with the same bytes, so that tuple matches even in a torn
    // copy.
    enum flow_role role = role_of(&packet->flow, status, &packet->ip.key);
    if (role == ROLE_NONE || (is_whole && !is_live(settings, status, packet->now)))
        return FOUND_NOTHING;
    packet->handle = (struct flow_handle){.table = table, .slot = slot, .status = status};
    set_role(packet, role);
    return is_whole ? FOUND_FLOW : FOUND_LOCKED;
}

// Returns whether the slot holds the packet's flow. A locked match is noted in packet->conflict and the
// search goes on, because it may be a reservation that is about to be withdrawn.
__noinline int check_slot(struct packet *packet, __u32 table, __u32 slot) {
    enum lookup_result result = packet ? read_flow(packet, table, slot) : FOUND_NOTHING;
    if (result == FOUND_LOCKED) {
        packet->conflict = packet->handle;
        packet->conflict.status |= STATE_LOCKED;
    }
    return result == FOUND_FLOW;
}

__noinline int search_table(struct packet *packet, __u32 table, __u64 hash) {
    return packet && SEARCH_INDEX(table, hash, slot, check_slot(packet, table, slot));
}

// Looks up the packet's flow, and waits and retries if the only match is locked. A resize adds a flow to the
// own table before it removes the flow from the previous one, so searching the previous table first cannot
// miss it.
__noinline int find_flow(struct packet *packet) {
    if (!packet)
        return FOUND_NOTHING;
    __u64 hash = hash_tuple(&packet->ip.key);
#pragma nounroll
    for (int attempt = 0; attempt < FIND_ATTEMPTS; attempt++) {
        packet->conflict.status = 0;
        if (previous_table() && search_table(packet, TABLE_PREVIOUS, hash))
            return FOUND_FLOW;
        memory_barrier();
        if (search_table(packet, TABLE_OWN, hash))
            return FOUND_FLOW;
        if (!packet->conflict.status)
            return FOUND_NOTHING;
        wait_for_lock(&packet->conflict);
    }
    return FOUND_LOCKED;
}

// An inline version of find_flow for the common case: the first matching entry of the first bucket is the
// flow, or that bucket has no match and has not overflowed.
static __always_inline enum lookup_result find_flow_quickly(struct packet *packet) {
    __u64 hash = hash_tuple(&packet->ip.key);
    const struct flow_bucket *bucket = bucket_at(TABLE_OWN, hash, 0);
    if (!bucket || previous_table())
        return find_flow(packet);
    __u32 tag = hash_tag_of(TABLE_OWN, hash);
    __u32 mask = slot_mask(TABLE_OWN);
    __u32 slot = ~0U;
#pragma nounroll
    for (int entry = 0; entry < PAGE_BUCKET_ENTRIES && slot > mask; entry++)
        slot = ONCE(bucket->entries[entry]) ^ tag;
    if (slot > mask ? !ONCE(bucket->overflow) : read_flow(packet, TABLE_OWN, slot) == FOUND_FLOW)
        return slot > mask ? FOUND_NOTHING : FOUND_FLOW;
    return find_flow(packet);
}
