// Handling a packet that has no flow: opening a flow to a Service, remapping a source port that clashes, or
// rejecting the packet. Each step returns a tc verdict, REFUSE, LEAVE, or CONTINUE with packet->flow set.
#pragma once

#include "../conntrack/entries.h"
#include "../flow/import.h"
#include "../flow/open.h"
#include "../flow/path.h"
#include "../lib/node.h"
#include "../report/counters.h"
#include "../service/backend.h"
#include "../service/balance.h"
#include "../service/firewall.h"
#include "../service/forwarding.h"
#include "../service/frontend.h"
#include "../service/member.h"
#include "../shortcut/verdict.h"
#include "../table/conflict.h"
#include "../table/index.h"
#include "../table/layout_1.h"
#include "../table/port_filter.h"
#include "../tunnel/entry.h"
#include "existing_flow.h"
#include "own_ports.h"
#include "probe.h"
#include "query.h"

static __always_inline int open_or_drop(struct __sk_buff *skb, struct packet *packet, bool exact) {
    enum drop_reason reason = open_flow(skb, packet, exact);
    if (!reason && collides_with_node_flow(skb, packet)) // A flow of the node's had the tuple first.
        reason = DROP_NO_HOOK;
    return reason ? drop(packet, reason) : CONTINUE;
}

// UDP has no SYN that identifies a new flow, so conntrack is asked. The packet may be a reply to one that the
// CNI masqueraded to a node port's number. Or it may belong to a flow that kube-proxy opened, and whose
// backend is still a member.
static __always_inline bool belongs_to_netfilter(struct __sk_buff *skb, struct packet *packet) {
    if (!HAS_CONNTRACK)
        return false;
    const struct flow_key *key = &packet->ip.key;
    struct decision *decision = &packet->decision;
    if (key->protocol != IPPROTO_UDP || key->side != SIDE_INGRESS || !find_frontend(decision))
        return false;
    enum conntrack_answer answer = use_conntrack(skb, packet, key, ENTRY_READ);
    // An entry with DNAT alone would be left from a tunnelled flow, and its replies would not come back here.
    bool has_source = !decision->frontend.forwarding || (packet->entry.status & CONNTRACK_STATUS_SRC_NAT);
    return answer == CONNTRACK_REPLY ||
           (answer == CONNTRACK_TRANSLATED && has_source && !is_outside_client_barred(decision) &&
            is_member(decision->frontend.service_id, &packet->entry.backend, packet->entry.backend_port));
}

// Whether a socket hook has already chosen this connection's backend, whose address may happen to be a
// frontend too.
static __always_inline bool was_connected_to_backend(struct __sk_buff *skb) {
    struct bpf_sock *socket = skb->sk;
    if (socket)
        socket = bpf_sk_fullsock(socket);
    return socket && bpf_sk_storage_get(&socket_origins, socket, NULL, 0);
}

static __always_inline int reject(struct packet *packet) {
    return packet->decision.outcome == OUTCOME_REFUSE ? REFUSE : drop(packet, packet->decision.reason);
}

// Chooses the way for a new flow to the frontend in packet->decision.
__noinline int find_way(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return WAY_CLOSED;
    struct decision *decision = &packet->decision;
    if (packet->ip.key.side == SIDE_INGRESS) {
        choose_way(decision,
                   (packet->device.flags & DEVICE_FLAG_FOREIGN_PROGRAMS) ||
                       (analysis_says(ANALYSIS_FOREIGN_PROGRAMS) && leaves_by_foreign_program(skb, packet)));
        if (is_unhooked(packet)) {
            decision->way =
                find_requirements(decision, ENTRY_REQUIRES) & REQUIRES(NO_ENTRY) ? WAY_CLOSED : WAY_CONNTRACK;
        }
    } else if (choose_way(decision, false) == WAY_NETFILTER &&
               ask_conntrack(skb, packet, &packet->ip.key) != CONNTRACK_NOTHING) {
        // The packet has already been through the rules, and they did not exempt it from tracking.
        decision->way = way_of_node_flow(decision);
    }
    return decision->way;
}

// Without conntrack, a pod that has no hook is served like the node, which skips the rules about its backend.
// That is not allowed if any rule filters, or if the CNI has masqueraded the packet.
static __always_inline bool cannot_serve_unhooked(const struct packet *packet) {
    return analysis_says(ANALYSIS_FILTERS) || is_local_address(&packet->ip.key.source);
}

// A second draw would starve the backends of a node that declines. follow_at_entry has noted the first, if
// any.
static __always_inline bool keeps_declined_backend(struct packet *packet) {
    struct backend *backend = &packet->decision.backend;
    backend->address = packet->tunnel.backend;
    backend->port = packet->tunnel.header.backend_port;
    return backend->port && decide_for_backend(&packet->decision);
}

// A checked request gets into the tunnel only if the route to its backend leads past an egress hook.
__noinline int require_way_for_checks(struct __sk_buff *skb, struct packet *packet) {
    if (!packet || !rules_watch_tunnel() || link_to_backend(skb, packet))
        return 0;
    packet->decision.forwarding = FORWARDING_MASQUERADE;
    packet->decision.fallback = FALLBACK_FIREWALL;
    packet->decision.masquerades = true;
    return 0;
}

// Applies the decision's forwarding to the prepared flow. Returns whether the flow is tunnelled.
__noinline int enters_tunnel(struct packet *packet) {
    if (!packet)
        return false;
    const struct decision *decision = &packet->decision;
    if (packet->passage == PASSAGE_DECLINED)
        packet->flow.flags |= FLOW_DECLINED;
    if (decision->fallback > FALLBACK_INSIDE_CLIENT)
        count_event(EVENT_TUNNEL_FALLBACK);
    if (!decision->forwarding || decision->way == WAY_CLOSED)
        return false;
    prepare_entry_flow(packet);
    count_event(EVENT_TUNNEL_OPENED);
    return true;
}

// Returns CONTINUE with a prepared flow, NEXT if the packet is not for a frontend, or the packet's verdict.
__noinline int prepare_for_service(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return NEXT;
    struct decision *decision = &packet->decision;
    bool from_node = packet->ip.key.side == SIDE_EGRESS;
    // Read these before the Service maps. If the maps change after this point, the flow's next packet checks
    // its backend again.
    __u32 epoch = current_epoch();
    __u32 generation = current_generation();
    bool lacks_hook = from_node && skb->ingress_ifindex;
    build_query(packet, lacks_hook ? ARRIVAL_POD : arrival_of(packet));
    decision->query.by_root = from_node && !bpf_get_socket_uid(skb);
    if (lacks_hook) {
        decision->query.device = REGION_DEVICE_POD;
        decision->query.device_flags = DEVICE_FLAG_POD_SOURCE;
    }
    if (belongs_to_netfilter(skb, packet) || (from_node && was_connected_to_backend(skb)))
        return NEXT;

    bool is_probe = UNLIKELY(probe_is_running(packet)) && is_probe_request(skb, packet);
    if (is_probe && !decide_for_backend(decision))
        return drop_for_probe(DROP_PROBE_REQUEST);
    bool has_backend =
        is_probe || (UNLIKELY(packet->passage == PASSAGE_DECLINED) && keeps_declined_backend(packet));
    enum outcome outcome = has_backend ? OUTCOME_TRANSLATE : decide(decision, FOR_A_FLOW);
    if (outcome == OUTCOME_PASS || (is_port_range(&decision->frontend) && is_nodes_own(skb, packet)))
        return NEXT;
    packet->service_id = decision->frontend.service_id;
    choose_forwarding(decision, &packet->tunnel.chosen);
    if (UNLIKELY(decision->forwarding))
        require_way_for_checks(skb, packet);
    enum way way = find_way(skb, packet);
    if (way == WAY_NETFILTER) {
        count_event(EVENT_LEFT_TO_NETFILTER);
        return LEAVE;
    }
    if (outcome != OUTCOME_TRANSLATE)
        return reject(packet);
    if (lacks_hook ? cannot_serve_unhooked(packet) : from_node && way == WAY_CLOSED)
        return drop(packet, lacks_hook ? DROP_NO_HOOK : DROP_FIREWALL);
    // A Service must not lend a pod this node's way into the tunnel (see tunnel/receive.h).
    if (UNLIKELY(is_tunnel_port(decision->query.protocol, decision->backend.port)) &&
        (is_peer(&decision->backend.address) || is_local_address(&decision->backend.address)))
        return drop(packet, DROP_TUNNEL_SOURCE);
    prepare_service_flow(packet, epoch);
    if (is_probe)
        mark_as_probe(packet);
    if (UNLIKELY(decision->frontend.forwarding) && enters_tunnel(packet))
        return CONTINUE;
    enum drop_reason reason = from_node ? choose_node_path(skb, packet) : choose_inbound_path(skb, packet);
    if (reason)
        return drop(packet, reason);
    if (packet->flow.path == PATH_STACK && !is_probe)
        consult_verdicts(skb, packet, generation);
    return CONTINUE;
}

// Preparing and opening are separate calls, because opening a flow needs nearly all the stack that Linux 6.1
// allows.
static __always_inline int open_service_flow(struct __sk_buff *skb, struct packet *packet) {
    int verdict = prepare_for_service(skb, packet);
    return verdict == CONTINUE ? open_or_drop(skb, packet, false) : verdict;
}

// Whether this is UDP that leaves from a node port's number, and that conntrack does not know. Such traffic
// gets a flow of its own, so that its replies are not mistaken for new requests to the node port.
static __always_inline bool leaves_from_node_port(struct __sk_buff *skb, struct packet *packet) {
    const struct flow_key *key = &packet->ip.key;
    return key->protocol == IPPROTO_UDP && key->side == SIDE_EGRESS && packet->device.kind == DEVICE_UPLINK &&
           (is_node_port(&key->source, key->protocol, key->source_port) ||
            was_masqueraded_into_range(skb, key)) &&
           is_local_address(&key->source) && !configured(CONFIG_DRAINING) &&
           ask_conntrack(skb, packet, &packet->other_side) == CONNTRACK_NOTHING;
}

// Gives a new connection that is not for a Service another source port, if an existing flow would capture its
// replies.
__noinline int remap_source_port(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return NEXT;
    const struct flow_key *key = &packet->ip.key;
    bool inbound = key->side == SIDE_INGRESS;
    struct flow_key *reply = &packet->other_side;
    reverse_key(reply, key, inbound ? SIDE_EGRESS : SIDE_INGRESS);
    if (layout_1_table(0))
        import_flow(packet, reply);
    packet->handle.slot = NO_SLOT;
    // A remapped connection would hold up `veer drain`, so during a drain it evicts even a flow in TIME-WAIT.
    bool clashes =
        may_have_flow(reply) && is_taken(packet, reply, hash_tuple(reply), ROLE_REVERSE | ROLE_SNAT_REVERSE,
                                         configured(CONFIG_DRAINING) ? PRESSURE_TIME_WAIT : PRESSURE_SCARCE);
    if (!clashes && !leaves_from_node_port(skb, packet))
        return NEXT;

    bool on_loopback = packet->device.kind == DEVICE_LOOPBACK;
    // On lo, both ends share one conntrack table, which must see the remapped packet as a separate
    // connection. PATH_NODE achieves that.
    prepare_flow(packet, inbound ? PATH_STACK : on_loopback ? PATH_NODE : PATH_ASIDE, 0);
    if (on_loopback)
        packet->flow.flags |= FLOW_TO_NODE;
    if (!inbound)
        packet->new_directions[DIRECTION_REPLIES].expected = expected_backend_device(&packet->device);
    if (clashes)
        count_event(EVENT_PORT_CLASH);
    return open_or_drop(skb, packet, !clashes);
}

// Whether a packet in mid-connection that has no flow was meant for a Service. A pod's connection to a load
// balancer's address may really be to the balancer, so it does not count. A packet from outside was sent here
// to be served, and would otherwise bounce between the node and its router.
__noinline int was_for_a_frontend(struct __sk_buff *skb, struct packet *packet) {
    struct device_link origin = {};
    if (!packet)
        return false;
    if (is_cluster_ip(&packet->ip.key.destination))
        return true;
    if (!skb->ingress_ifindex || !read_link(skb->ingress_ifindex, &origin) || origin.kind != DEVICE_UPLINK)
        return false;
    build_query(packet, ARRIVAL_UPLINK);
    return find_frontend_for_new_flow(&packet->decision);
}

// The last check of a packet that is leaving the node untranslated. Netfilter has already run, so a
// connection that kube-proxy translates never gets here.
__noinline int reject_unmatched(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return NEXT;
    const struct flow_key *key = &packet->ip.key;
    if (has_l4_header(packet) && !may_open_flow(packet)) {
        bool was_ours = was_ever_requested(key->destination_port) && configured(CONFIG_CATCH_ALL) &&
                        was_for_a_frontend(skb, packet);
        packet->decision.reason = DROP_UNKNOWN_FLOW;
        return was_ours ? REFUSE : NEXT;
    }
    packet->decision.query.destination = key->destination;
    if (decide_unmatched(&packet->decision) == OUTCOME_PASS)
        return NEXT;
    return packet->ip.fragment_offset ? drop(packet, DROP_STRAY_FRAGMENT) : reject(packet);
}
