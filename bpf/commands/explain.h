// `veer explain` runs this program with a struct decision as the packet, and reads the completed decision
// back. If the input names a backend, the result is for a flow that gets that backend.
#pragma once

#include "../packet/packet.h"
#include "../service/backend.h"
#include "../service/balance.h"
#include "../service/firewall.h"
#include "../service/forwarding.h"
#include "../service/frontend.h"
#include "../steps/own_ports.h"

SEC("tc")
int explain(struct __sk_buff *skb) {
    struct decision decision = {};
    if (bpf_skb_load_bytes(skb, 0, &decision.query, sizeof(decision.query)) ||
        bpf_skb_load_bytes(skb, offsetof(struct decision, backend), &decision.backend,
                           sizeof(decision.backend)))
        return -EINVAL;
    bool is_given = decision.backend.port;
    enum outcome outcome = is_given ? apply_policy(&decision) : decide(&decision, FOR_AN_EXPLANATION);
    if (is_given)
        decision.masquerades |= reply_needs_masquerade(&decision);
    if (outcome != OUTCOME_PASS && has_own_socket(skb, &decision))
        outcome = set_outcome(&decision, OUTCOME_PASS, DROP_NONE);
    struct packet *scratch = agent_workspace();
    choose_forwarding(&decision, scratch ? &scratch->tunnel.chosen : NULL);
    if (outcome == OUTCOME_PASS)
        decide_unmatched(&decision);
    else
        choose_way(&decision, decision.query.device_flags & DEVICE_FLAG_FOREIGN_PROGRAMS);
    return (int)bpf_skb_store_bytes(skb, 0, &decision, sizeof(decision), 0);
}
