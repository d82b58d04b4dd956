// The agent runs these programs to move flows into the present table: from the previous table after a resize,
// and from layout 1's table after an upgrade.
#pragma once

#include "../flow/import.h"
#include "../flow/open.h"
#include "../table/end.h"
#include "../table/pages.h"
#include "walk.h"

#define MOVED_PAGES 64

// Moves one flow, and returns whether its old slot is now empty. Packets go on using the old flow while the
// new copy is locked. The old flow is locked only afterwards, which succeeds only if its status has not
// changed since it was copied.
__noinline int move_flow(struct packet *packet, struct flow_handle *old) {
    struct flow_page *page = old ? page_of(old) : NULL;
    if (!packet || !page)
        return false;
    const struct flow_record *record = &page->records[index_in_page(old)];
    old->status = ONCE(page->statuses[index_in_page(old)]);
    if (phase_of(old->status) == PHASE_FREE || (old->status & STATE_LOCKED))
        return !(old->status & STATE_LOCKED);
    memory_barrier();
    packet->flow = record->flow;
    __builtin_memcpy(packet->new_directions, record->directions, sizeof(record->directions));
    if (!insert_copy(packet, TABLE_OWN, old->status))
        return is_evictable(old->status) && end_flow(old);
    struct flow_page *new_page = page_of(&packet->handle);
    if (!new_page || !lock_flow(page, old)) {
        free_slot(&packet->handle, END_SILENTLY);
        return false;
    }
    // Copy the directions again, because packets write them without changing the status.
    __builtin_memcpy(new_page->records[index_in_page(&packet->handle)].directions, record->directions,
                     sizeof(record->directions));
    unlock_flow(new_page, &packet->handle);
    return free_slot(old, END_SILENTLY);
}

__noinline int move_page(struct flow_walk *walk) {
    struct packet *packet = agent_workspace();
    if (!walk)
        return 0;
    struct flow_handle old = next_page(walk);
#pragma nounroll
    for (__u32 index = 0; index < PAGE_FLOWS; index++, old.slot++)
        walk->open += !move_flow(packet, &old);
    return 0;
}

// The frame holds a struct flow_walk, in which `open` counts the flows that could not be moved.
SEC("tc")
int move_flows(struct __sk_buff *skb) {
    struct flow_walk walk;
    if (bpf_skb_load_bytes(skb, ETH_HLEN, &walk, sizeof(walk)))
        return -EINVAL;
#pragma nounroll
    for (int count = 0; previous_table() && count < MOVED_PAGES; count++) {
        move_page(&walk);
        if (advance_walk(&walk, tables.pages[TABLE_PREVIOUS]))
            break;
    }
    return (int)bpf_skb_store_bytes(skb, ETH_HLEN, &walk, sizeof(walk), 0);
}

#define IMPORTED_KEYS 64

// The frame holds up to IMPORTED_KEYS keys of layout 1's table. Returns how many could not be imported.
SEC("tc")
int import_flows(struct __sk_buff *skb) {
    struct packet *packet = agent_workspace();
    // Outside an upgrade, this constant lets the verifier skip the rest.
    if (!packet || !tables.imports_layout_1)
        return -EINVAL;
    struct flow_key key;
    __u64 left_behind = 0;
#pragma nounroll
    for (__u32 index = 0;
         index < IMPORTED_KEYS && !bpf_skb_load_bytes(skb, ETH_HLEN + index * sizeof(key), &key, sizeof(key));
         index++)
        left_behind += 1 - import_flow(packet, &key);
    return (int)left_behind;
}
