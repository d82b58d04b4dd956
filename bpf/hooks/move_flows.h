// Attached nowhere. The agent runs it to move flows into a table of another size, which user space cannot do:
// only a program can start a timer.
#pragma once

#include "../flow/expiry.h"

#define ENTRIES_PER_RUN 4096

struct move {
    int moved;
    int error;
};

__noinline int move_entry(const struct flow_key *key) {
    void *previous = flow_table(TABLE_PREVIOUS);
    if (!key || !previous)
        return -EINVAL;
    const struct flow_value *old = look_in(previous, key);
    if (!old)
        return 0;
    struct flow_draft draft = {.entry = old->entry};
    COMPILER_BARRIER();
    if (old->entry.key_check != key_check(key))
        return 0;
    int error = insert_in_current(key, &draft);
    if (error && error != -EEXIST)
        return error;

    // Until the delete, packets still change the old entry.
    __u64 status = ONCE(old->entry.status);
    if (status != draft.entry.status || delete_from(previous, key)) {
        if (!error) // It ended or changed meanwhile. If it is still there, the next run moves it.
            delete_from(flow_table(TABLE_CURRENT), key);
        return 0;
    }
    return draft.entry.role == ROLE_HEAD;
}

static long move_one(void *table, const struct flow_key *live_key, struct flow_value *value,
                     struct move *move) {
    (void)table;
    (void)value;
    struct flow_key key = *live_key;
    int result = move_entry(&key);
    if (result < 0) {
        move->error = result;
        return 1;
    }
    if (result && start_expiry(&key)) {
        const struct flow_entry *head = flow_get(&key);
        if (head) // Without a timer it would stay for ever.
            remove_flow(&key, head->id);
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
    return move.error ? move.error : move.moved;
}
