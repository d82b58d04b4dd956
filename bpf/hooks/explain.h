// Attached nowhere. `veer explain` runs it with a struct decision for a packet, and reads the answer back.
#pragma once

#include "../service/backend.h"

SEC("tc")
int explain(struct __sk_buff *skb) {
    struct decision decision = {};
    if (bpf_skb_load_bytes(skb, 0, &decision.question, sizeof(decision.question)))
        return -EINVAL;
    if (decide(&decision, FOR_AN_EXPLANATION) == OUTCOME_PASS)
        judge_leftover(&decision);
    return (int)bpf_skb_store_bytes(skb, 0, &decision, sizeof(decision), 0);
}
