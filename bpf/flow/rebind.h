// Keeping the node's own flows alive when the CNI's masquerade rule changes their source.
//
// That rule runs before the egress hook, and gives such a flow the address of the device that its frontend is
// routed to. When the route fails over, the same connection reaches the hook with another source. The
// socket's own address has not changed, so the flow is found by the socket's tuple, and takes the new source
// as its client.
#pragma once

#include "../conntrack/entries.h"
#include "../lib/node.h"
#include "../table/end.h"
#include "../table/find.h"
#include "../table/index.h"
#include "../table/pages.h"
#include "reserve.h"

// Sets packet->socket_tuple to the tuple of the packet's socket. Returns false unless the packet is from a
// socket of the node that is connected to the packet's destination.
__noinline int read_socket_tuple(struct __sk_buff *skb, struct packet *packet) {
    const struct bpf_sock *socket = skb->sk;
    if (!packet || !socket || skb->ingress_ifindex || socket->dst_port != packet->ip.key.destination_port)
        return false;
    struct flow_key *tuple = &packet->socket_tuple;
    tuple->source_port = bpf_htons(socket->src_port);
    tuple->destination_port = packet->ip.key.destination_port;
    tuple->protocol = packet->ip.key.protocol;
    tuple->side = SIDE_EGRESS;
    if (packet->ip.is_v6) {
#pragma unroll
        for (int word = 0; word < 4; word++) {
            tuple->source.words[word] = ONCE(socket->src_ip6[word]);
            tuple->destination.words[word] = ONCE(socket->dst_ip6[word]);
        }
    } else {
        set_v4(&tuple->source, ONCE(socket->src_ip4));
        set_v4(&tuple->destination, ONCE(socket->dst_ip4));
    }
    return same_address(&tuple->destination, &packet->ip.key.destination);
}

// Indexes a locked flow by its socket's tuple, after read_socket_tuple. That is not needed if the socket's
// tuple equals the original tuple.
static __always_inline void add_socket_tuple(struct packet *packet, struct flow_record *record) {
    const struct flow_key *tuple = &packet->socket_tuple;
    if (has_tuple(&packet->flow, FLOW_HAS_ORIGINAL, tuple, true) ||
        !link_tuple(&packet->handle, hash_tuple(tuple)))
        return;
    *socket_address_in(record) = tuple->source;
    record->flow.inner_port = packet->flow.inner_port = tuple->source_port;
    record->flow.flags = packet->flow.flags |= FLOW_HAS_SOCKET;
}

// Locks the flow in that slot, if it belongs to packet->socket_tuple.
__noinline int lock_sockets_flow(struct packet *packet, __u32 table, __u32 slot) {
    const struct flow_config *settings = only_entry(&flow_config);
    struct flow_page *page = page_at(table, slot / PAGE_FLOWS);
    if (!packet || !page || !settings)
        return false;
    const struct flow *flow = &page->records[slot % PAGE_FLOWS].flow;
    const struct flow_key *tuple = &packet->socket_tuple;
#pragma nounroll
    for (int attempt = 0; attempt < FIND_ATTEMPTS; attempt++) {
        __u64 status = ONCE(page->statuses[slot % PAGE_FLOWS]);
        memory_barrier();
        packet->handle = (struct flow_handle){.table = table, .slot = slot, .status = status};
        bool is_sockets = flow->flags & FLOW_HAS_SOCKET ? has_tuple(flow, FLOW_HAS_SOCKET, tuple, true)
                                                        : has_tuple(flow, FLOW_HAS_ORIGINAL, tuple, true);
        if (!is_sockets || flow->path != PATH_NODE || !flow->service_id || is_closed(status) ||
            !is_live(settings, status, packet->now))
            break;
        if (lock_flow(page, &packet->handle))
            return true;
    }
    return false;
}

__noinline int find_sockets_flow(struct packet *packet, __u32 table) {
    __u64 hash = packet ? hash_tuple(&packet->socket_tuple) : 0;
    return SEARCH_INDEX(table, hash, slot, lock_sockets_flow(packet, table, slot));
}

// For a packet from the node that matched no flow: if its socket has a flow, gives that flow the packet's
// source. Returns whether it did.
__noinline int rebind_flow(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || !has_l4_header(packet) || is_syn(packet) || !read_socket_tuple(skb, packet) ||
        !((previous_table() && find_sockets_flow(packet, TABLE_PREVIOUS)) ||
          find_sockets_flow(packet, TABLE_OWN)))
        return false;
    struct flow_page *page = page_of(&packet->handle);
    if (!page)
        return false;
    struct flow_record *record = &page->records[index_in_page(&packet->handle)];
    release_tuples(&packet->handle, &record->flow, FLOW_HAS_ORIGINAL);
    release_socket_tuple(&packet->handle, record);
    packet->flow = record->flow;
    packet->flow.client = packet->ip.key.source;
    packet->flow.client_port = packet->ip.key.source_port;
    packet->flow.return_ifindex = packet->device.routed_ifindex;
    add_tuple(packet, record, FLOW_HAS_ORIGINAL);
    add_socket_tuple(packet, record);
    unlock_flow(page, &packet->handle);
    return true;
}

// For a reply that will be delivered by that device. If the backend sends first after the route has failed
// over, conntrack no longer knows the flow's client address, so the reply is addressed to the socket's own.
// That address is not part of packet->flow, so the flow's version is checked again after reading it.
__noinline int address_reply_to_socket(struct __sk_buff *skb, struct packet *packet, __u32 ifindex) {
    struct flow_record *record = packet ? record_of(&packet->handle) : NULL;
    if (!record || (ifindex == packet->flow.return_ifindex && is_local_address(&packet->flow.client)) ||
        ask_conntrack(skb, packet, &packet->to) == CONNTRACK_REPLY)
        return 0;
    struct address address = *socket_address_in(record);
    memory_barrier();
    const struct flow_page *page = page_of(&packet->handle);
    if (!page ||
        ((ONCE(page->statuses[index_in_page(&packet->handle)]) ^ packet->handle.status) & VERSION_MASK))
        return 0;
    packet->to.destination = address;
    packet->to.destination_port = packet->flow.inner_port;
    return 0;
}
