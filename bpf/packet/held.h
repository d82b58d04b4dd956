// Storage for the payload of fragments that arrive before their datagram's first fragment (see
// send/reorder.h). The payload is kept in pieces, in rings that all CPUs share.
//
// A piece's `state` is its lock, and is acquired and released with fully ordered atomics. Anything read
// without the lock is only a hint, and is read again under the lock.
//
// Apart from that, a CPU takes a piece, to send or to evict it, by a compare-and-swap of its serial number to
// 0. Only one CPU can succeed, and the swap fails if the piece has been refilled since the number was read.
//
// The body of each loop over a ring is a single call. Otherwise the verifier of Linux 6.1 would explore every
// path through the loop.
#pragma once

#include "../lib/checked_read.h"
#include "lost.h"
#include "packet.h"

#define PIECE_FREE 0
#define PIECE_LOCKED 1
// A held piece's state is this value plus the second in which it arrived.
#define PIECE_HELD 2

#define ALLOCATE_ATTEMPTS 8

static __always_inline __u32 start_of(const struct held_piece *piece) {
    return start_at(piece->offset, piece->length, piece->more_fragments);
}

// A pod's ring is chosen by its veth, not by an address that it could forge, so it can evict only the pieces
// in that ring. Each side has its own rings, because a fragment may be held on both sides and would then
// evict the rest of its own datagram.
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

// Whether the piece is held for that datagram, and starts within the `length` bytes from `start`.
__noinline int is_waiting(const struct held_piece *piece, const struct fragment_key *datagram, __u32 now,
                          __u32 start, __u32 length) {
    if (!piece || !datagram || !is_fresh(ONCE(piece->state), now))
        return false;
    memory_barrier();
    return is_part_of(piece, datagram) && ONCE(piece->offset) - start < length;
}

static __always_inline bool take_serial(struct held_piece *piece, __u64 serial) {
    return serial && __sync_val_compare_and_swap(&piece->serial, serial, 0) == serial;
}

// Takes the piece if is_waiting holds for it. The serial number is read first, so the swap fails if the piece
// was refilled during the check.
__noinline int take_piece(struct held_piece *piece, const struct fragment_key *datagram, __u32 now,
                          __u32 start, __u32 length) {
    if (!piece)
        return false;
    __u64 serial = ONCE(piece->serial);
    memory_barrier();
    return is_waiting(piece, datagram, now, start, length) && take_serial(piece, serial);
}

static __always_inline bool lock_piece(struct held_piece *piece, __u32 state) {
    return state != PIECE_LOCKED && __sync_val_compare_and_swap(&piece->state, state, PIECE_LOCKED) == state;
}

static __always_inline void unlock_piece(struct held_piece *piece, __u32 state) {
    __sync_lock_test_and_set(&piece->state, state);
}

// Locks a piece if it is part of the packet's datagram.
__noinline int lock_datagram_piece(struct held_piece *piece, const struct packet *packet) {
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

// Locks a piece in order to empty it. If the piece replaced a dropped fragment, that fragment is now lost for
// good, so the drop is counted here.
static __always_inline bool discard_piece(struct held_piece *piece, __u32 state) {
    if (!lock_piece(piece, state))
        return false;
    if (state != PIECE_FREE && piece->replaces_fragment)
        increment_counter(&drops, DROP_STRAY_FRAGMENT);
    return true;
}

// Locks a piece that is free or has waited too long.
__noinline int lock_spare_piece(struct held_piece *piece, __u32 now) {
    if (!piece)
        return false;
    __u32 state = ONCE(piece->state);
    return !is_fresh(state, now) && discard_piece(piece, state);
}

// How many pieces were added after the one with this serial number, given the ring's `count`. A piece that
// has been taken has age 0.
static __always_inline __u32 age_of(__u64 serial, __u64 count) {
    return serial && serial < count ? at_most(count - serial, 0xffffff) : 0;
}

// Returns the greater of `rank` and this piece's rank, which orders pieces by age and then by slot.
__noinline int higher_rank(const struct held_piece *piece, __u32 slot, __u64 count, __u32 rank) {
    __u32 own = piece ? age_of(ONCE(piece->serial), count) * HELD_RING_PIECES + slot : 0;
    return (int)(own > rank ? own : rank);
}

// Locks a free or expired piece, or else evicts the oldest. Evicting the oldest means that a sender who
// floods the ring rarely hits another sender's piece in the short time that it waits. Returns the slot, or -1
// if another CPU was quicker or every piece is taken.
__noinline int allocate_piece(const struct packet *packet, __u64 count) {
    struct held_ring *ring = packet ? ring_for(packet) : NULL;
    if (!ring)
        return -1;
    __u32 rank = 0;
#pragma nounroll
    for (__u32 slot = 0; slot < HELD_RING_PIECES; slot++) {
        if (lock_spare_piece(&ring->pieces[slot], packet->now))
            return (int)slot;
        rank = higher_rank(&ring->pieces[slot], slot, count, rank);
    }
    struct held_piece *piece = &ring->pieces[rank % HELD_RING_PIECES];
    __u64 serial = ONCE(piece->serial);
    memory_barrier();
    __u32 state = ONCE(piece->state);
    if (rank < HELD_RING_PIECES || age_of(serial, count) != rank / HELD_RING_PIECES ||
        state == PIECE_LOCKED || !take_serial(piece, serial) || !discard_piece(piece, state))
        return -1;
    if (is_fresh(state, packet->now))
        note_loss(&piece->datagram, start_of(piece), packet->now);
    return (int)(rank % HELD_RING_PIECES);
}

// Stores the fragment's payload from `start` on, as much as fits in one piece.
__noinline int hold_piece(struct __sk_buff *skb, struct packet *packet, __u32 start, bool is_dropped) {
    struct held_ring *ring = packet ? ring_for(packet) : NULL;
    if (!ring)
        return false;
    const struct datagram *ip = &packet->ip;
    // The piece may be held already: a fragment for a load balancer's address bounces between the node and
    // its router.
#pragma nounroll
    for (__u32 slot = 0; slot < HELD_RING_PIECES; slot++)
        if (is_waiting(&ring->pieces[slot], &packet->datagram, packet->now, ip->fragment_offset + start, 1))
            return true;
    __u64 serial = __sync_fetch_and_add(&ring->count, 1) + 1;
    int slot = -1;
#pragma nounroll
    for (int attempt = 0; attempt < ALLOCATE_ATTEMPTS && slot < 0; attempt++)
        slot = allocate_piece(packet, serial);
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
