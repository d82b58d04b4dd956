// Stepping through the pages of both tables, for the programs that visit every flow over several runs.
#pragma once

#include "../table/pages.h"

// The first slot of the walk's next page.
static __always_inline struct flow_handle next_page(const struct flow_walk *walk) {
    __u32 previous_pages = tables.pages[TABLE_PREVIOUS];
    if (walk->next_page < previous_pages)
        return (struct flow_handle){.table = TABLE_PREVIOUS, .slot = walk->next_page * PAGE_FLOWS};
    return (struct flow_handle){.table = TABLE_OWN, .slot = (walk->next_page - previous_pages) * PAGE_FLOWS};
}

// Moves on to the next page. Returns whether the walk is complete.
static __always_inline bool advance_walk(struct flow_walk *walk, __u32 pages) {
    if (++walk->next_page >= pages)
        walk->next_page = 0;
    return walk->next_page == 0;
}
