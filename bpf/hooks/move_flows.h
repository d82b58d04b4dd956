// Attached nowhere. The agent runs it to move flows into a table of another size, which user space cannot do:
// only a program can start a timer.
#pragma once

#include "../flow/young.h"

#define ENTRIES_PER_RUN 4096

struct move {
    int moved;
    int error;
    int queued;
};

// Packets go on changing and deleting the entry meanwhile. It moves in the one step that sets MOVE_DONE, and
// if its status has changed by then, the next run tries again. Returns whether a head moved, or an error.
__noinline int move_entry(const struct flow_key *key) {
    void *previous = flow_table(TABLE_PREVIOUS);
    if (!key || !previous)
        return -EINVAL;
    struct flow_value *old = look_in(previous, key);
    if (!old)
        return 0;
    __u64 status = ONCE(old->entry.status);
    __u64 claimed = status | MOVE_CLAIMED;
    if ((status & (STATE_REMOVED | MOVE_DELETED)) ||
        __sync_val_compare_and_swap(&old->entry.status, status, claimed) != status)
        return 0;

    struct flow_draft draft = {.entry = old->entry};
    draft.entry.status = status;
    int error = insert_in_current(key, &draft);
    // The key is taken only if two flows raced for it while the tables were switched.
    bool has_place = !error || error == -EEXIST;
    if (has_place &&
        __sync_val_compare_and_swap(&old->entry.status, claimed, claimed | MOVE_DONE) == claimed) {
        delete_from(previous, key);
        return draft.entry.role == ROLE_HEAD;
    }
    if (!error)
        delete_from(flow_table(TABLE_CURRENT), key);
    if (__sync_fetch_and_and(&old->entry.status, ~(__u64)MOVE_CLAIMED) & MOVE_DELETED)
        delete_from(previous, key);
    return has_place ? 0 : error;
}

static long move_one(void *table, const struct flow_key *live_key, struct flow_value *value,
                     struct move *move) {
    (void)table;
    (void)value;
    struct young_flow flow = {.head = *live_key};
    int result = move_entry(&flow.head);
    if (result < 0) {
        move->error = result;
        return 1;
    }
    bool lacks_timer = result && start_expiry(&flow.head, FIRST_LOOK_SECONDS);
    const struct flow_entry *head = lacks_timer ? flow_get(&flow.head) : NULL;
    if (head) {
        flow.id = head->id;
        wait_without_timer(&flow, head, now_seconds());
        move->queued = true;
    }
    return ++move->moved >= ENTRIES_PER_RUN;
}

// Returns how many entries it met, so 0 when it is done, or a negative error.
SEC("tc")
int move_flows(struct __sk_buff *skb) {
    (void)skb;
    struct move move = {};
    void *previous = flow_table(TABLE_PREVIOUS);
    if (previous)
        bpf_for_each_map_elem(previous, move_one, &move, 0);
    if (move.queued)
        keep_timer_running(now_seconds());
    return move.error ? move.error : move.moved;
}
