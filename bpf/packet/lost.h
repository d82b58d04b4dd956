// Notes about early fragments that could not be held. The datagram's first fragment reads them when it
// arrives.
#pragma once

#include "../lib/checked_read.h"
#include "fragments.h"
#include "packet.h"

// How long an early fragment is held, and therefore how long its loss matters.
#define HELD_SECONDS 2
#define FRAGMENT_UNIT 8
#define NO_START 0xffffff

// Encodes where an early fragment starts as one number that sorts by offset. The low byte is the fragment's
// length if it ends the datagram within one FRAGMENT_UNIT, and otherwise 0.
static __always_inline __u32 start_at(__u16 offset, __u32 length, bool more_fragments) {
    return offset << 8 | (more_fragments || length > FRAGMENT_UNIT ? 0 : length);
}

__noinline int lost_start_in(const struct datagram_notes *notes, const struct fragment_key *datagram,
                             __u32 now) {
    bool is_current = notes && datagram && (__s32)(now - notes->lost_second) <= HELD_SECONDS &&
                      same_words(&notes->lost_from, datagram, sizeof(*datagram));
    return is_current ? (int)notes->lost_start : NO_START;
}

// Notes that the datagram cannot be completed. There is no lock: if a note is torn or overwritten, the
// datagram's fragments merely wait for the kernel's reassembly timeout.
__noinline int note_loss(const struct fragment_key *datagram, __u32 start, __u32 now) {
    struct datagram_notes *notes = datagram ? notes_of(hash_datagram(datagram)) : NULL;
    if (!notes)
        return 0;
    notes->lost_start = at_most(start, lost_start_in(notes, datagram, now));
    notes->lost_from = *datagram;
    notes->lost_second = now;
    return 0;
}

// Returns and clears the lowest start among the lost fragments of the packet's datagram, or returns NO_START.
__noinline int consume_loss(const struct packet *packet) {
    struct datagram_notes *notes = packet ? notes_of(hash_datagram(&packet->datagram)) : NULL;
    int start = notes ? lost_start_in(notes, &packet->datagram, packet->now) : NO_START;
    if (notes && start != NO_START)
        notes->lost_start = NO_START;
    return start;
}
