// Making every fragment of a datagram follow the first fragment, in whatever order they arrive.
//
// A program cannot queue a packet, so it stores the payload of an early fragment, in pieces (see
// packet/held.h). Once the first fragment has its verdict, it is cloned for each piece. Each clone goes
// through the same hook again, which turns it into that piece.
//
// The early fragment itself passes unchanged unless it is for a cluster IP or was tunnelled, because it may
// not be for a Service at all. If it was for a Service, it would wait in the kernel's reassembly queue for 30
// seconds, and a few dozen a second would use up the node's memory for reassembly. So one more clone becomes
// a fragment that overlaps it, which makes the kernel discard the datagram (RFC 5722; Linux does the same for
// IPv4).
//
// A datagram that has lost a piece to a full ring is dropped whole, because its other fragments would wait in
// the same way.
//
// An early fragment stores its pieces and then looks for the first fragment's record. The first fragment
// writes its record and then looks for pieces. Each has a full barrier between its two steps, so if they run
// at once, at least one sees the other. If both do, the CPU that takes the piece sends the clone.
#pragma once

#include "../packet/checksum.h"
#include "../packet/fragments.h"
#include "../packet/held.h"
#include "../packet/lost.h"
#include "../packet/parse.h"
#include "../packet/rebuild.h"
#include "../report/counters.h"
#include "../service/frontend.h"
#include "../table/find.h"
#include "tag.h"

#define PIECES_PER_FRAGMENT (MAX_DATAGRAM_BYTES / HELD_PIECE_BYTES + 1)
// The `detail` of an overlap's clone is an early fragment's start, plus this flag if the datagram is a reply.
#define OVERLAP_IS_REPLY (NO_START + 1)

static __always_inline bool drops_early_fragments(const struct packet *packet) {
    return packet->tunnel_kind ||
           (configured(CONFIG_CATCH_ALL) && is_cluster_ip(&packet->ip.key.destination));
}

// False if the early fragments were passed on and needed no translation, so that their pieces need not be
// sent.
static __always_inline bool needs_pieces(const struct packet *packet) {
    return packet->fate != FATE_PASSED || drops_early_fragments(packet);
}

// Sends a clone of the packet through the same hook again. The hook finds `detail` in the last word of the
// control buffer.
static __always_inline void send_copy(struct __sk_buff *skb, const struct fragment_key *datagram, __u32 tag,
                                      __u32 detail) {
    __u32 own_tag = skb->tc_index;
    __u32 own_word = skb->cb[4];
    skb->cb[4] = detail;
    set_tag(skb, tag);
    bpf_clone_redirect(skb, datagram->ifindex, datagram->side == SIDE_EGRESS ? 0 : BPF_F_INGRESS);
    set_tag(skb, own_tag);
    skb->cb[4] = own_word;
}

// The details of a fragment that release_pieces needs. They are copied out of the workspace, because on
// egress a clone runs through the hook at once and overwrites it.
struct release {
    struct fragment_key datagram;
    __u32 offset;
    __u32 length;
    __u32 sends;
    __u32 lowest;
};

__noinline int release_piece(struct __sk_buff *skb, struct packet *packet, struct release *release,
                             struct held_piece *piece, __u32 slot) {
    if (!packet || !release || !piece ||
        !take_piece(piece, &release->datagram, packet->now, release->offset, release->length))
        return 0;
    if (release->sends) {
        release->lowest = at_most(start_of(piece), release->lowest);
        send_copy(skb, &release->datagram, TAG_FIRST_HELD + slot, 0);
    } else if (lock_datagram_piece(piece, packet)) {
        close_gap(packet, piece->offset, piece->length, piece->more_fragments);
        unlock_piece(piece, PIECE_FREE);
    }
    return 0;
}

// For a first fragment, sends a clone for each piece of its datagram. For a later fragment, does so for that
// fragment's own pieces. Returns the lowest start sent, or NO_START. On egress, the clones have overwritten
// the workspace by the time this returns.
__noinline int release_pieces(struct __sk_buff *skb, struct packet *packet) {
    struct held_ring *ring = packet ? ring_for(packet) : NULL;
    if (!ring)
        return NO_START;
    struct release release = {
        .datagram = packet->datagram,
        .offset = packet->ip.fragment_offset,
        .length = packet->ip.fragment_offset ? l4_length(packet) : MAX_DATAGRAM_BYTES,
        .sends = needs_pieces(packet),
        .lowest = NO_START,
    };
#pragma nounroll
    for (__u32 slot = 0; slot < HELD_RING_PIECES; slot++)
        release_piece(skb, packet, &release, &ring->pieces[slot], slot);
    return (int)release.lowest;
}

// Holds a fragment that came before its first fragment. Returns CONTINUE, or the hook's verdict.
__noinline int hold_fragment(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || packet->device.kind == DEVICE_LOOPBACK)
        return CONTINUE;
    bool is_dropped = drops_early_fragments(packet);
    bool is_held =
        l4_length(packet) > 0 && packet->ip.fragment_offset + l4_length(packet) <= MAX_DATAGRAM_BYTES;
#pragma nounroll
    for (__u32 piece = 0;
         piece < PIECES_PER_FRAGMENT && is_held && piece * HELD_PIECE_BYTES < l4_length(packet); piece++)
        is_held = hold_piece(skb, packet, piece * HELD_PIECE_BYTES, is_dropped);
    if (!is_held) {
        const struct datagram *ip = &packet->ip;
        note_loss(&packet->datagram, start_at(ip->fragment_offset, l4_length(packet), ip->more_fragments),
                  packet->now);
        return is_dropped ? drop(packet, DROP_STRAY_FRAGMENT) : CONTINUE;
    }
    count_event(EVENT_FRAGMENT_HELD);
    if (!find_first_fragment(packet)) // Unlocking the piece was the full barrier before this check.
        return is_dropped ? DROP : CONTINUE;
    // The first fragment has come meanwhile. If it took the piece, it has also sent an overlap, and this
    // fragment must pass so that there is something to overlap.
    return release_pieces(skb, packet) != NO_START || is_dropped ? DROP : NEXT;
}

// Turns a clone into the held piece in `slot`, and parses the result. Returns false if the piece is gone.
__noinline int become_piece(struct __sk_buff *skb, struct packet *packet, __u32 slot) {
    struct held_ring *ring = packet ? ring_for(packet) : NULL;
    struct held_piece *piece = ring ? &ring->pieces[slot % HELD_RING_PIECES] : NULL;
    if (!piece || !lock_datagram_piece(piece, packet))
        return false;
    struct datagram *ip = &packet->ip;
    __u32 length = piece->length;
    ip->fragment_offset = piece->offset;
    ip->protocol = piece->protocol;
    ip->more_fragments = piece->more_fragments;
#pragma nounroll
    for (__u32 word = 0; word < HELD_PIECE_BYTES / sizeof(__u64); word++)
        ((__u64 *)packet->buffer)[word] = ONCE(((__u64 *)piece->bytes)[word]);
    unlock_piece(piece, PIECE_FREE);
    if (!rebuild(skb, packet, length) && parse(skb, packet, ip->key.side))
        return true;
    report_drop(packet, DROP_REWRITE_FAILED);
    return false;
}

// Turns a clone into a fragment of zeros that straddles the start of the lowest early fragment. The kernel
// would treat an overlap further inside as a duplicate, and ignore it.
__noinline int become_overlap(struct __sk_buff *skb, struct packet *packet) {
    __u32 detail = skb->cb[4];
    __u16 offset = (detail >> 8) & -FRAGMENT_UNIT;
    __u32 tail = detail & 0xff;
    if (!packet || !offset || tail > FRAGMENT_UNIT)
        return false;
    packet->ip.fragment_offset = offset - FRAGMENT_UNIT;
    packet->ip.more_fragments = !tail;
    // A router would send an overlap for a load balancer's address back to the node, where it would be
    // translated like the other fragments. A TTL of 1 prevents that.
    if (!(detail & OVERLAP_IS_REPLY))
        packet->ip.ttl = 1;
    __builtin_memset(packet->buffer, 0, 2ULL * FRAGMENT_UNIT);
    return !rebuild(skb, packet, FRAGMENT_UNIT + (tail ? tail : FRAGMENT_UNIT));
}

// A hook's first step for any fragment. Returns CONTINUE, or the hook's verdict. A pod can forge any tag, but
// gets only the pieces that came in by its own veth.
__noinline int handle_fragment(struct __sk_buff *skb, struct packet *packet, enum tag tag) {
    if (!packet)
        return DROP;
    if (tag == TAG_OVERLAP)
        return become_overlap(skb, packet) ? NEXT : DROP;
    if (tag >= TAG_FIRST_HELD && tag < TAG_FIRST_HELD + HELD_RING_PIECES &&
        !become_piece(skb, packet, tag - TAG_FIRST_HELD))
        return DROP;
    if (packet->shape == SHAPE_STRAY_FRAGMENT)
        return hold_fragment(skb, packet);
    if (packet->shape != SHAPE_LATER_FRAGMENT)
        return CONTINUE;
    close_gap(packet, packet->ip.fragment_offset, l4_length(packet), packet->ip.more_fragments);
    return packet->fate == FATE_DROPPED ? drop(packet, DROP_STRAY_FRAGMENT) : CONTINUE;
}

static __always_inline bool keeps_addresses(const struct packet *packet) {
    return same_address(&packet->to.source, &packet->ip.key.source) &&
           same_address(&packet->to.destination, &packet->ip.key.destination);
}

static __always_inline enum fragment_fate fate_of(const struct packet *packet, int verdict) {
    if (verdict != CONTINUE)
        return verdict == NEXT ? FATE_PASSED : FATE_DROPPED;
    return keeps_addresses(packet) ? FATE_PASSED : FATE_TRANSLATED;
}

// Records a first fragment and releases its datagram's pieces. Call this once the fragment has its verdict,
// and before it is rewritten. The other fragments learn the ports only now, so that none of them looks for a
// flow that is still being opened. Returns the verdict to continue with.
__noinline int finish_first_fragment(struct __sk_buff *skb, struct packet *packet, int verdict) {
    if (!packet)
        return verdict;
    struct fragment_key datagram = packet->datagram;
    __u64 service_id = packet->service_id;
    enum drop_reason reason = packet->decision.reason;
    __u32 direction = verdict == CONTINUE && !is_request(packet) ? OVERLAP_IS_REPLY : 0;
    packet->fate = fate_of(packet, verdict);
    bool needs_overlap = packet->fate != FATE_PASSED && !drops_early_fragments(packet);
    __u32 lost = consume_loss(packet);
    if (lost != NO_START && packet->fate != FATE_DROPPED && needs_pieces(packet))
        verdict = drop(packet, DROP_STRAY_FRAGMENT);

    record_first_fragment(packet, fate_of(packet, verdict));
    full_barrier();
    __u32 lowest = at_most(release_pieces(skb, packet), lost);
    if (lowest != NO_START && needs_overlap)
        send_copy(skb, &datagram, TAG_OVERLAP, lowest | direction);
    if (lowest == NO_START || datagram.side != SIDE_EGRESS || verdict == DROP || verdict == NEXT)
        return verdict;

    bool is_restored =
        parse(skb, packet, SIDE_EGRESS) && (verdict == REFUSE || find_flow(packet) == FOUND_FLOW);
    packet->service_id = service_id;
    packet->decision.reason = reason;
    return is_restored ? verdict : drop(packet, DROP_UPDATE_RACE);
}
