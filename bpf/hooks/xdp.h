// The XDP hook, in front of an uplink's ingress hook. It forwards the plain packets of flows on PATH_BYPASS
// and PATH_TUNNEL, and drops new flows that a policy forbids. Everything else goes on to tc, which opens the
// flows and can handle any of their packets too.
#pragma once

#include "../flow/state.h"
#include "../lib/node.h"
#include "../report/counters.h"
#include "../service/firewall.h"
#include "../service/frontend.h"
#include "../steps/existing_flow.h"
#include "../table/find.h"
#include "../table/layout_1.h"
#include "../table/pages.h"
#include "../table/port_filter.h"
#include "xdp_frame.h"
#include "xdp_tunnel.h"

__noinline int drop_by_policy(struct packet *packet) {
    if (!packet || !may_open_flow(packet))
        return XDP_PASS;
    struct decision *decision = &packet->decision;
    build_query(packet, ARRIVAL_UPLINK);
    // The policy is applied twice, because the agent may be replacing the source ranges (see `decide`).
    for (int attempt = 0; attempt < 2; attempt++)
        if (apply_policy(decision) != OUTCOME_DROP)
            return XDP_PASS;
    // Only conntrack knows whether UDP to one of the node's addresses is a reply, so leave that to tc, which
    // asks it.
    if (packet->ip.protocol == IPPROTO_UDP && is_local_address(&packet->ip.key.destination))
        return XDP_PASS;
    if (decision->frontend.flags & FRONTEND_FLAG_OWN_ADDRESS) // So is the search for the node's own socket.
        return XDP_PASS;
    // A rule comes before the policy, such as another tool's DNAT.
    if (choose_way(decision, false) == WAY_NETFILTER)
        return XDP_PASS;
    packet->service_id = decision->frontend.service_id;
    report_drop(packet, decision->reason);
    return XDP_DROP;
}

static __always_inline bool needs_tc(const struct packet *packet, const struct flow_direction *own) {
    __u64 status = packet->handle.status;
    if (packet->flow.path != PATH_BYPASS || !came_by_expected_device(packet, own->expected) ||
        packet->ip.ttl <= 1 || is_syn(packet))
        return true;
    bool in_handshake = is_request(packet) ? !(status & STATE_ESTABLISHED) : packet->tcp_flags & TCP_SYN;
    if (phase_of(status) == PHASE_CUT || ((packet->flow.flags & FLOW_SIDELINES) && in_handshake))
        return true;
    return is_request(packet) && packet->ip.protocol == IPPROTO_UDP && own->seq != current_epoch();
}

SEC("xdp.frags")
int xdp_ingress(struct xdp_md *frame) {
    struct packet *packet = only_entry(&workspace);
    if (!packet || !parse_frame(frame, packet))
        return XDP_PASS;
    if (UNLIKELY(is_tunnel_port(packet->ip.protocol, packet->ip.key.destination_port)) &&
        is_for_own_tunnel(packet))
        return unwrap_frame(frame, packet);
    enum lookup_result result = may_have_flow(&packet->ip.key) ? find_flow_quickly(packet) : FOUND_NOTHING;
    // During an upgrade, the flow may still be in layout 1's table, from which only tc imports it.
    if (result == FOUND_NOTHING && !layout_1_table(0))
        return drop_by_policy(packet);
    struct flow_record *record = result == FOUND_FLOW ? record_of(&packet->handle) : NULL;
    if (!record)
        return XDP_PASS;
    if (UNLIKELY(packet->flow.path == PATH_TUNNEL))
        return is_request(packet) ? wrap_frame(frame, packet) : XDP_PASS;
    const struct flow_direction *own = direction_in(record, is_request(packet));
    if (needs_tc(packet, own) || !can_send_frame(packet, own) ||
        update_flow(packet, record) == PROGRESS_RACED)
        return XDP_PASS;
    return forward_frame(frame, packet);
}
