// Records of first fragments. Only the first fragment of a datagram has the ports, so it leaves a record for
// the others.
//
// The record is deleted once every fragment has passed, because the next datagram may have the same id and
// other ports. To detect that moment whatever the order, each fragment adds a hash of its end offset to a sum
// and subtracts a hash of its start offset. The start and the end of the whole datagram are left out, so the
// sum is zero once no gap remains.
//
// A lost or repeated fragment, an IPv6 extension header behind the fragment header, or two datagrams that
// share a sum can keep the sum from reaching zero. The record then just stays until it expires.
#pragma once

#include "../lib/checked_read.h"
#include "packet.h"

// The kernel's own reassembly timeout.
#define REASSEMBLY_SECONDS 30

static __always_inline void identify_datagram(struct packet *packet) {
    const struct flow_key *key = &packet->ip.key;
    packet->datagram = (struct fragment_key){
        .source = key->source,
        .destination = key->destination,
        .id = packet->ip.fragment_id,
        .ifindex = packet->device.ifindex,
        // An IPv6 fragment may name an extension header instead of the transport protocol.
        .protocol = packet->ip.is_v6 ? 0 : key->protocol,
        .side = key->side,
    };
}

static __always_inline __u64 hash_datagram(const struct fragment_key *datagram) {
    __u64 hash = mix(mix(datagram->id, datagram->source.halves[1]), datagram->destination.halves[1]);
    return mix(hash, (__u64)datagram->ifindex << 8 | datagram->side);
}

// Mixed twice, because otherwise the hashes of evenly spaced offsets could cancel out.
static __always_inline __u64 hash_edge(__u64 datagram_hash, __u32 offset) {
    return mix(mix(datagram_hash, offset), 0);
}

static __always_inline struct datagram_notes *notes_of(__u64 datagram_hash) {
    __u32 slot = (datagram_hash >> 32) % DATAGRAM_NOTES;
    return bpf_map_lookup_elem(&datagram_notes, &slot);
}

__noinline int record_first_fragment(struct packet *packet, enum fragment_fate fate) {
    if (!packet)
        return 0;
    __u64 hash = hash_datagram(&packet->datagram);
    struct datagram_notes *notes = notes_of(hash);
    if (notes)
        ONCE(notes->gaps) = hash_edge(hash, l4_length(packet));
    packet->fate = fate;
    struct fragment first = {
        .key = packet->datagram,
        .source_port = packet->ip.key.source_port,
        .destination_port = packet->ip.key.destination_port,
        .protocol = packet->ip.key.protocol,
        .fate = fate,
        .second = packet->now,
    };
    bpf_map_update_elem(&fragments, &first.key, &first, BPF_ANY);
    return 0;
}

static __always_inline bool is_too_old(const struct fragment *first, __u32 now) {
    const struct config *settings = only_entry(&config);
    __u16 second = first->fate == FATE_UNKNOWN && settings ? settings->layout_1_ended : first->second;
    // Another CPU's clock may be a second ahead.
    return (__u16)(now - second + 1) > REASSEMBLY_SECONDS + 1;
}

// Gives a later fragment the ports and the fate of its first fragment. Returns false if that has not come.
__noinline int find_first_fragment(struct packet *packet) {
    if (!packet)
        return false;
    struct fragment_key datagram = packet->datagram; // Linux 6.1 needs the map key on the stack.
    struct fragment first;
    if (!READ_CHECKED(&fragments, &datagram, &first) || is_too_old(&first, packet->now))
        return false;
    packet->ip.key.source_port = first.source_port;
    packet->ip.key.destination_port = first.destination_port;
    packet->ip.key.protocol = first.protocol;
    packet->fate = first.fate;
    packet->shape = SHAPE_LATER_FRAGMENT;
    return true;
}

// Notes that a part of the datagram, other than the first fragment, has been dealt with. Deletes the record
// if that was the last part.
__noinline int close_gap(struct packet *packet, __u32 offset, __u32 length, bool more_fragments) {
    if (!packet)
        return 0;
    struct fragment_key datagram = packet->datagram;
    __u64 hash = hash_datagram(&datagram);
    struct datagram_notes *notes = notes_of(hash);
    __u64 change = (more_fragments ? hash_edge(hash, offset + length) : 0) - hash_edge(hash, offset);
    if (notes && __sync_fetch_and_add(&notes->gaps, change) + change == 0)
        bpf_map_delete_elem(&fragments, &datagram);
    return 0;
}
