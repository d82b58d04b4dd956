// The cgroup socket hooks, which translate the node's own TCP once, at connect, so that its packets cost
// nothing. These hooks are optional: the egress hook handles whatever they skip, including refusals and
// drops.
#pragma once

#include "../report/counters.h"
#include "../report/trace.h"
#include "../service/backend.h"
#include "../service/balance.h"
#include "../service/firewall.h"
#include "../service/frontend.h"

#define ALLOW 1

// The hooks see every socket under their cgroup, including those of pods and of other nodes that share the
// kernel.
static __always_inline bool is_nodes_tcp(struct bpf_sock_addr *call) {
    const struct config *settings = only_entry(&config);
    return call->protocol == IPPROTO_TCP && settings && bpf_get_netns_cookie(call) == settings->netns_cookie;
}

// Source ranges and Maglev need the source address, which is chosen after this hook. The other options need
// to see the packets, and only tc asks whether a port range's port has a socket on this node.
static __always_inline bool needs_a_flow(const struct frontend *frontend) {
    return has_balancer_ranges(frontend) || frontend->algorithm != ALGORITHM_RANDOM ||
           (frontend->flags &
            (FRONTEND_FLAG_SIDELINE | FRONTEND_FLAG_DRAIN_DEADLINE | FRONTEND_FLAG_OWN_ADDRESS));
}

// Chooses a backend if the query's destination is a frontend that a socket hook may serve. Returns whether it
// did.
static __always_inline bool choose_at_connect(struct bpf_sock_addr *call, struct decision *decision) {
    decision->query.port = ONCE(call->user_port);
    decision->query.protocol = IPPROTO_TCP;
    decision->query.arrival = ARRIVAL_NODE;
    // A socket that failed to connect may be used again, so forget its earlier frontend.
    bpf_sk_storage_delete(&socket_origins, call->sk);
    if (!find_frontend_for_new_flow(decision) || needs_a_flow(&decision->frontend) ||
        decide(decision, FOR_A_FLOW) != OUTCOME_TRANSLATE)
        return false;
    choose_way(decision, false);
    struct socket_origin *origin =
        suits_socket_hook(decision)
            ? bpf_sk_storage_get(&socket_origins, call->sk, NULL, BPF_SK_STORAGE_GET_F_CREATE)
            : NULL;
    if (!origin)
        return false;
    origin->frontend = decision->query.destination;
    origin->frontend_port = decision->query.port;
    origin->backend = decision->backend.address;
    origin->backend_port = decision->backend.port;
    origin->service_id = decision->frontend.service_id;
    count_event(EVENT_SOCKET_CONNECTED);
    report_connection(decision->frontend.service_id);
    trace_connect(decision);
    return true;
}

// A socket that is bound to an address or a device would keep it, and so needs masquerading. A socket that is
// bound to a port may share that port with another connection to the same backend, and so needs remapping.
// Both are left to tc.
static __always_inline bool is_unbound(const struct bpf_sock *socket, bool is_v6) {
    if (socket->bound_dev_if || socket->src_port)
        return false;
    return is_v6 ? !(socket->src_ip6[0] | socket->src_ip6[1] | socket->src_ip6[2] | socket->src_ip6[3])
                 : !socket->src_ip4;
}

static __always_inline struct address read_user_v6(const struct bpf_sock_addr *call) {
    return (struct address){.words = {ONCE(call->user_ip6[0]), ONCE(call->user_ip6[1]),
                                      ONCE(call->user_ip6[2]), ONCE(call->user_ip6[3])}};
}

static __always_inline void write_user_v6(struct bpf_sock_addr *call, const struct address *address) {
    ONCE(call->user_ip6[0]) = address->words[0];
    ONCE(call->user_ip6[1]) = address->words[1];
    ONCE(call->user_ip6[2]) = address->words[2];
    ONCE(call->user_ip6[3]) = address->words[3];
}

SEC("cgroup/connect4")
int connect4(struct bpf_sock_addr *call) {
    struct decision decision = {};
    set_v4(&decision.query.destination, call->user_ip4);
    if (is_nodes_tcp(call) && is_unbound(call->sk, false) && choose_at_connect(call, &decision)) {
        call->user_ip4 = decision.backend.address.words[3];
        call->user_port = decision.backend.port;
    }
    return ALLOW;
}

// This hook also serves v4-mapped addresses, which is how every map stores IPv4.
SEC("cgroup/connect6")
int connect6(struct bpf_sock_addr *call) {
    struct decision decision = {.query.destination = read_user_v6(call)};
    if (is_nodes_tcp(call) && is_unbound(call->sk, true) && choose_at_connect(call, &decision)) {
        write_user_v6(call, &decision.backend.address);
        call->user_port = decision.backend.port;
    }
    return ALLOW;
}

// The getpeername hooks report the frontend instead of the backend, so that the application sees the address
// that it connected to.
static __always_inline const struct socket_origin *origin_of(struct bpf_sock_addr *call,
                                                             const struct address *peer) {
    const struct socket_origin *origin = bpf_sk_storage_get(&socket_origins, call->sk, NULL, 0);
    return origin && same_address(&origin->backend, peer) &&
                   origin->backend_port == (__be16)ONCE(call->user_port)
               ? origin
               : NULL;
}

SEC("cgroup/getpeername4")
int getpeername4(struct bpf_sock_addr *call) {
    struct address peer;
    set_v4(&peer, call->user_ip4);
    const struct socket_origin *origin = origin_of(call, &peer);
    if (origin) {
        call->user_ip4 = origin->frontend.words[3];
        call->user_port = origin->frontend_port;
    }
    return ALLOW;
}

SEC("cgroup/getpeername6")
int getpeername6(struct bpf_sock_addr *call) {
    struct address peer = read_user_v6(call);
    const struct socket_origin *origin = origin_of(call, &peer);
    if (origin) {
        write_user_v6(call, &origin->frontend);
        call->user_port = origin->frontend_port;
    }
    return ALLOW;
}
