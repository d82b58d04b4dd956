// Finding the flow that the agent names, for the programs that it runs on one flow.
#pragma once

#include "../table/find.h"
#include "../table/pages.h"

// Clears and sets bits of an open flow's status, and leaves the flow in the workspace. Returns false if the
// flow has ended.
__noinline int change_named_flow(struct packet *packet, const struct flow_name *name, __u64 clear,
                                 __u64 set) {
    if (!packet || !name)
        return false;
    packet->ip.key = name->original;
#pragma nounroll
    for (int attempt = 0; attempt < 2 * FIND_ATTEMPTS; attempt++) {
        struct flow_page *page = find_flow(packet) == FOUND_FLOW ? page_of(&packet->handle) : NULL;
        if (!page || packet->role != ROLE_FORWARD || packet->flow.created != name->created ||
            is_closed(packet->handle.status))
            return false;
        // An untracked flow is never offered, so this is a later flow with the same name as the one that was.
        if ((set & STATE_OFFERED) && is_untracked(packet->handle.status))
            return false;
        if (change_status(page, &packet->handle,
                          seen_at((packet->handle.status & ~clear) | set, packet->now)))
            return true;
    }
    return false;
}
