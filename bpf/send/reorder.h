// Fragments that arrive before their datagram's first, which alone has the ports.
//
// A program cannot keep a packet, so it keeps the bytes. When the first fragment turns out to be a flow's, a
// copy of it goes through the same hook again for each piece that waits, and there becomes that piece. The
// early fragment itself passes on unchanged unless it is for a cluster IP, since it may be no Service's at
// all.
//
// A piece's `state` is its lock, taken and given back with fully ordered atomics. What is read without the
// lock is only a hint, and is read again with it.
#pragma once

#include "../table/find.h"
#include "../packet/parse.h"
#include "../packet/rebuild.h"
#include "../report.h"
#include "../service/frontend.h"
#include "tag.h"

#define HELD_SECONDS 2
#define PIECE_FREE 0
#define PIECE_LOCKED 1
// Any other state is this plus the second in which the piece came.
#define PIECE_HELD 2
#define PIECES_PER_FRAGMENT (MAX_DATAGRAM_BYTES / HELD_PIECE_BYTES + 1)

// A pod is known by its veth, so that it can push out only the pieces that share its ring.
static __always_inline struct held_ring *ring_for(const struct packet *packet) {
    __u64 sender =
        packet->device.kind == DEVICE_POD ? packet->device.ifindex : packet->ip.key.source.halves[1];
    __u32 ring = (mix(0, sender) >> 32) % HELD_RINGS;
    return bpf_map_lookup_elem(&held_fragments, &ring);
}

static __always_inline bool is_fresh(__u32 state, __u32 now) {
    return state >= PIECE_HELD && (__s32)(now + PIECE_HELD - state) <= HELD_SECONDS;
}

__noinline int is_waiting(const struct held_piece *piece, const struct fragment_key *datagram, __u32 now) {
    return piece && datagram && is_fresh(ONCE(piece->state), now) &&
           same_words((const __u64 *)&piece->datagram, (const __u64 *)datagram, sizeof(*datagram));
}

// Locks a piece to empty it. One that stood for a dropped fragment makes that drop final.
static __always_inline bool discard_piece(struct held_piece *piece, __u32 state) {
    if (state == PIECE_LOCKED || __sync_val_compare_and_swap(&piece->state, state, PIECE_LOCKED) != state)
        return false;
    if (state != PIECE_FREE && piece->replaces_fragment)
        count_in(&drops, DROP_STRAY_FRAGMENT);
    return true;
}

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
    struct held_piece *piece = &ring->pieces[__sync_fetch_and_add(&ring->next, 1) % HELD_RING_PIECES];
    if (!discard_piece(piece, ONCE(piece->state)))
        return false;
    __u64 length = at_most(l4_length(packet) - start, HELD_PIECE_BYTES);
    bool is_whole = IS_USABLE_LENGTH(length, HELD_PIECE_BYTES) &&
                    !bpf_skb_load_bytes(skb, ip->l4 + start, piece->bytes, length);
    piece->datagram = packet->datagram;
    piece->offset = ip->fragment_offset + start;
    piece->length = length;
    piece->protocol = ip->protocol;
    piece->more_fragments = ip->more_fragments || start + length < l4_length(packet);
    piece->replaces_fragment = is_dropped && start == 0;
    __sync_lock_test_and_set(&piece->state, is_whole ? packet->now + PIECE_HELD : PIECE_FREE);
    return is_whole;
}

// For a packet with SHAPE_STRAY_FRAGMENT. Returns NEXT or DROP.
__noinline int hold_fragment(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || packet->device.kind == DEVICE_LOOPBACK)
        return NEXT;
    bool is_dropped = configured(CONFIG_CATCH_ALL) && is_cluster_ip(&packet->ip.key.destination);
    bool is_held =
        l4_length(packet) > 0 && packet->ip.fragment_offset + l4_length(packet) <= MAX_DATAGRAM_BYTES;
#pragma nounroll
    for (__u32 piece = 0;
         piece < PIECES_PER_FRAGMENT && is_held && piece * HELD_PIECE_BYTES < l4_length(packet); piece++)
        is_held = hold_piece(skb, packet, piece * HELD_PIECE_BYTES, is_dropped);
    if (is_held)
        count_event(EVENT_FRAGMENT_HELD);
    if (!is_dropped)
        return NEXT;
    return is_held ? DROP : drop(packet, DROP_STRAY_FRAGMENT);
}

// For a packet whose flow is known. Where the addresses stay, early fragments were right as they passed.
static __always_inline bool leaves_fragments_behind(const struct packet *packet) {
    return packet->shape == SHAPE_FIRST_FRAGMENT &&
           !(same_address(&packet->to.source, &packet->ip.key.source) &&
             same_address(&packet->to.destination, &packet->ip.key.destination));
}

// For a first fragment. Returns CONTINUE or DROP.
__noinline int release_fragments(struct __sk_buff *skb, struct packet *packet) {
    const struct held_ring *ring = packet ? ring_for(packet) : NULL;
    if (!ring)
        return CONTINUE;
    struct fragment_key datagram = packet->datagram;
    bool on_egress = datagram.side == SIDE_EGRESS;
    bool has_released = false;
#pragma nounroll
    for (__u32 slot = 0; slot < HELD_RING_PIECES; slot++) {
        if (!is_waiting(&ring->pieces[slot], &datagram, packet->now))
            continue;
        set_tag(skb, TAG_FIRST_HELD + slot);
        bpf_clone_redirect(skb, datagram.ifindex, on_egress ? 0 : BPF_F_INGRESS);
        has_released = true;
    }
    set_tag(skb, TAG_NONE);
    // On egress the copies have been through the hook already, and through the workspace.
    if (has_released && on_egress && !(parse(skb, packet, SIDE_EGRESS) && find_flow(packet) == FOUND_FLOW))
        return drop(packet, DROP_UPDATE_RACE);
    return CONTINUE;
}

static __always_inline bool is_held_tag(enum tag tag) {
    return tag >= TAG_FIRST_HELD && tag < TAG_FIRST_HELD + HELD_RING_PIECES;
}

// Turns a copy of a first fragment into the piece that its tag names, and parses that. A pod can set any tag,
// but gets only a piece that came by its own veth. False if the piece is gone.
__noinline int become_piece(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    struct held_ring *ring = packet && packet->shape == SHAPE_FIRST_FRAGMENT ? ring_for(packet) : NULL;
    if (!ring)
        return false;
    struct held_piece *piece = &ring->pieces[(tag - TAG_FIRST_HELD) % HELD_RING_PIECES];
    __u32 state = ONCE(piece->state);
    if (state < PIECE_HELD || __sync_val_compare_and_swap(&piece->state, state, PIECE_LOCKED) != state)
        return false;
    bool is_ours = same_words((const __u64 *)&piece->datagram, (const __u64 *)&packet->datagram,
                              sizeof(packet->datagram));
    struct datagram *ip = &packet->ip;
    __u32 length = piece->length;
    ip->fragment_offset = piece->offset;
    ip->protocol = piece->protocol;
    ip->more_fragments = piece->more_fragments;
#pragma nounroll
    for (__u32 word = 0; word < HELD_PIECE_BYTES / sizeof(__u64); word++)
        ((__u64 *)packet->buffer)[word] = ONCE(((__u64 *)piece->bytes)[word]);
    __sync_lock_test_and_set(&piece->state, is_ours ? PIECE_FREE : state);
    if (!is_ours)
        return false;
    if (!rebuild(skb, packet, length) && parse(skb, packet, ip->key.side))
        return true;
    report_drop(packet, DROP_REWRITE_FAILED);
    return false;
}

// Empties the pieces of one ring whose first fragment never came.
__noinline int sweep_ring(__u32 index, __u32 now) {
    struct held_ring *ring = bpf_map_lookup_elem(&held_fragments, &index);
#pragma nounroll
    for (__u32 slot = 0; ring && slot < HELD_RING_PIECES; slot++) {
        struct held_piece *piece = &ring->pieces[slot];
        __u32 state = ONCE(piece->state);
        if (state >= PIECE_HELD && !is_fresh(state, now) && discard_piece(piece, state))
            __sync_lock_test_and_set(&piece->state, PIECE_FREE);
    }
    return 0;
}
