// The bytes of fragments that wait for their datagram's first (see send/reorder.h).
//
// A piece's `state` is its lock, taken and given back with fully ordered atomics. What is read without the
// lock is only a hint, and is read again with it.
#pragma once

#include "fragments.h"

#define HELD_SECONDS 2
#define PIECE_FREE 0
#define PIECE_LOCKED 1
// Any other state is this plus the second in which the piece came.
#define PIECE_HELD 2

#define FRAGMENT_UNIT 8
#define NO_START 0xffffff

// Where an early fragment starts, as one number that sorts by offset. The low byte is its length if the
// datagram ends within its first unit, and otherwise 0.
static __always_inline __u32 start_at(__u16 offset, __u32 length, bool more_fragments) {
    return offset << 8 | (more_fragments || length > FRAGMENT_UNIT ? 0 : length);
}

static __always_inline __u32 start_of(const struct held_piece *piece) {
    return start_at(piece->offset, piece->length, piece->more_fragments);
}

static __always_inline __u32 lost_start_in(const struct datagram_notes *notes, __u64 hash, __u32 now) {
    bool is_current = notes->lost_from == hash && (__s32)(now - notes->lost_second) <= HELD_SECONDS;
    return is_current ? notes->lost_start : NO_START;
}

// Tells the first fragment that its datagram cannot be completed. This takes no lock: a note that is torn or
// overwritten only leaves the datagram's fragments to the kernel's timeout.
__noinline int note_loss(const struct fragment_key *datagram, __u32 start, __u32 now) {
    __u64 hash = datagram ? hash_datagram(datagram) : 0;
    struct datagram_notes *notes = notes_of(hash);
    if (!notes)
        return 0;
    notes->lost_start = at_most(start, lost_start_in(notes, hash, now));
    notes->lost_second = now;
    notes->lost_from = hash;
    return 0;
}

// The lowest start of what the packet's datagram has lost, or NO_START.
__noinline int take_loss(const struct packet *packet) {
    if (!packet)
        return NO_START;
    __u64 hash = hash_datagram(&packet->datagram);
    struct datagram_notes *notes = notes_of(hash);
    __u32 start = notes ? lost_start_in(notes, hash, packet->now) : NO_START;
    if (notes && start != NO_START)
        notes->lost_from = 0;
    return (int)start;
}

// A pod is known by its veth, so that it can push out only the pieces that share its ring. Each side has its
// own rings, because a fragment may be held on both and would then push out the rest of its datagram.
static __always_inline struct held_ring *ring_for(const struct packet *packet) {
    __u64 sender =
        packet->device.kind == DEVICE_POD ? packet->device.ifindex : packet->ip.key.source.halves[1];
    __u32 hash = mix(0, sender) >> 32;
    __u32 ring = packet->ip.key.side == SIDE_EGRESS
                     ? hash % HELD_EGRESS_RINGS
                     : HELD_EGRESS_RINGS + hash % (HELD_RINGS - HELD_EGRESS_RINGS);
    return bpf_map_lookup_elem(&held_fragments, &ring);
}

static __always_inline bool is_fresh(__u32 state, __u32 now) {
    return state >= PIECE_HELD && (__s32)(now + PIECE_HELD - state) <= HELD_SECONDS;
}

static __always_inline bool is_part_of(const struct held_piece *piece, const struct fragment_key *datagram) {
    return same_words(&piece->datagram, datagram, sizeof(*datagram));
}

__noinline int is_waiting(const struct held_piece *piece, const struct fragment_key *datagram, __u32 now) {
    return piece && datagram && is_fresh(ONCE(piece->state), now) && is_part_of(piece, datagram);
}

// True for one caller only, if the piece starts in the `length` bytes from `start` of that datagram.
__noinline int claim_piece(struct held_piece *piece, const struct fragment_key *datagram, __u32 now,
                           __u32 start, __u32 length) {
    if (!piece || !is_waiting(piece, datagram, now))
        return false;
    memory_barrier();
    return ONCE(piece->offset) - start < length && !__sync_lock_test_and_set(&piece->is_claimed, true);
}

static __always_inline bool lock_piece(struct held_piece *piece, __u32 state) {
    return state != PIECE_LOCKED && __sync_val_compare_and_swap(&piece->state, state, PIECE_LOCKED) == state;
}

static __always_inline void unlock_piece(struct held_piece *piece, __u32 state) {
    __sync_lock_test_and_set(&piece->state, state);
}

// Locks a piece if it is part of the packet's datagram.
__noinline int take_piece(struct held_piece *piece, const struct packet *packet) {
    if (!piece || !packet)
        return false;
    __u32 state = ONCE(piece->state);
    if (state < PIECE_HELD || !is_part_of(piece, &packet->datagram) || !lock_piece(piece, state))
        return false;
    if (is_part_of(piece, &packet->datagram))
        return true;
    unlock_piece(piece, state);
    return false;
}

// Locks a piece to empty it. One that stood for a dropped fragment makes that drop final.
static __always_inline bool discard_piece(struct held_piece *piece, __u32 state) {
    if (!lock_piece(piece, state))
        return false;
    if (state != PIECE_FREE && piece->replaces_fragment)
        count_in(&drops, DROP_STRAY_FRAGMENT);
    return true;
}

// How much a piece deserves to be pushed out, or 0 if it must stay.
__noinline int age_of(const struct held_piece *piece, __u64 serial, __u32 now) {
    if (!piece || (piece->is_claimed && is_fresh(ONCE(piece->state), now)) || piece->serial >= serial)
        return 0;
    return (int)at_most(serial - piece->serial, 0xffffff);
}

// Locks a free piece, or else the oldest, so that a sender who fills the ring rarely reaches another's piece
// in the moment for which it waits. Returns its slot, or -1.
__noinline int make_room(const struct packet *packet, __u64 serial) {
    struct held_ring *ring = packet ? ring_for(packet) : NULL;
    if (!ring)
        return -1;
    __u32 oldest = 0;
#pragma nounroll
    for (__u32 slot = 0; slot < HELD_RING_PIECES; slot++) {
        struct held_piece *piece = &ring->pieces[slot];
        if (ONCE(piece->state) == PIECE_FREE && lock_piece(piece, PIECE_FREE))
            return (int)slot;
        __u32 rank = (__u32)age_of(piece, serial, packet->now) * HELD_RING_PIECES + slot;
        oldest = rank > oldest ? rank : oldest;
    }
    __u32 slot = oldest % HELD_RING_PIECES;
    struct held_piece *piece = &ring->pieces[slot];
    __u32 state = ONCE(piece->state);
    if (oldest < HELD_RING_PIECES || !discard_piece(piece, state))
        return -1;
    if (is_fresh(state, packet->now))
        note_loss(&piece->datagram, start_of(piece), packet->now);
    return (int)slot;
}

// Keeps the fragment's bytes from `start` on, as many as fit a piece.
__noinline int hold_piece(struct __sk_buff *skb, struct packet *packet, __u32 start, bool is_dropped) {
    struct held_ring *ring = packet ? ring_for(packet) : NULL;
    if (!ring)
        return false;
    const struct datagram *ip = &packet->ip;
    // A fragment for a load balancer's address goes back and forth between the node and its router.
#pragma nounroll
    for (__u32 slot = 0; slot < HELD_RING_PIECES; slot++)
        if (ring->pieces[slot].offset == ip->fragment_offset + start &&
            is_waiting(&ring->pieces[slot], &packet->datagram, packet->now))
            return true;
    __u64 serial = __sync_fetch_and_add(&ring->count, 1);
    int slot = make_room(packet, serial);
    if (slot < 0)
        return false;
    struct held_piece *piece = &ring->pieces[(__u32)slot % HELD_RING_PIECES];
    __u64 length = at_most(l4_length(packet) - start, HELD_PIECE_BYTES);
    bool is_whole = IS_USABLE_LENGTH(length, HELD_PIECE_BYTES) &&
                    !bpf_skb_load_bytes(skb, ip->l4 + start, piece->bytes, length);
    piece->datagram = packet->datagram;
    piece->offset = ip->fragment_offset + start;
    piece->length = length;
    piece->protocol = ip->protocol;
    piece->more_fragments = ip->more_fragments || start + length < l4_length(packet);
    piece->replaces_fragment = is_dropped && start == 0;
    piece->is_claimed = false;
    piece->serial = serial;
    unlock_piece(piece, is_whole ? packet->now + PIECE_HELD : PIECE_FREE);
    return is_whole;
}

// Empties the pieces of one ring whose first fragment never came.
__noinline int sweep_ring(__u32 index, __u32 now) {
    struct held_ring *ring = bpf_map_lookup_elem(&held_fragments, &index);
#pragma nounroll
    for (__u32 slot = 0; ring && slot < HELD_RING_PIECES; slot++) {
        struct held_piece *piece = &ring->pieces[slot];
        __u32 state = ONCE(piece->state);
        if (state >= PIECE_HELD && !is_fresh(state, now) && discard_piece(piece, state))
            unlock_piece(piece, PIECE_FREE);
    }
    return 0;
}
