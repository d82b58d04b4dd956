// Looking up, removing and inserting entries in the kernel's connection tracking. Only the object built
// WITH_CONNTRACK has these calls, because resolving them takes CAP_SYS_ADMIN where conntrack is a module. The
// other object has stubs that find nothing.
#pragma once

#include "../table/pages.h"

enum conntrack_answer {
    CONNTRACK_NOTHING, // No entry, or the entry of a closed TCP connection.
    CONNTRACK_REQUEST,
    CONNTRACK_REPLY,
    CONNTRACK_TRANSLATED,   // A request whose destination conntrack translates.
    CONNTRACK_CLOSED_REPLY, // A reply in a closed TCP connection whose destination conntrack translated.
};

#define CONNTRACK_STATUS_EXPECTED (1 << 0)
#define CONNTRACK_STATUS_SEEN_REPLY (1 << 1)
#define CONNTRACK_STATUS_ASSURED (1 << 2)
#define CONNTRACK_STATUS_SRC_NAT (1 << 4)
#define CONNTRACK_STATUS_DST_NAT (1 << 5)

// Returns the size argument that the kernel expects with the tuple.
static __always_inline __u32 fill_socket_tuple(struct bpf_sock_tuple *tuple, const struct flow_key *key,
                                               bool is_v6) {
    if (is_v6) {
        __builtin_memcpy(&tuple->ipv6, key, sizeof(tuple->ipv6));
        return sizeof(tuple->ipv6);
    }
    tuple->ipv4.saddr = key->source.words[3];
    tuple->ipv4.daddr = key->destination.words[3];
    tuple->ipv4.sport = key->source_port;
    tuple->ipv4.dport = key->destination_port;
    return sizeof(tuple->ipv4);
}

enum entry_use {
    ENTRY_ASK,    // Only return the answer.
    ENTRY_READ,   // Also copy the entry to packet->entry.
    ENTRY_REMOVE, // Copy the entry, and then remove it.
};

#ifdef WITH_CONNTRACK
#include "kernel.h"

#define CONNTRACK_TCP_TIME_WAIT 7
#define CONNTRACK_TCP_CLOSE 8
// Long enough for the first packet to reach conntrack, which then sets its own timeout.
#define NEW_ENTRY_MILLISECONDS 2000

static __always_inline void read_address(struct address *address, const union nf_inet_addr *from,
                                         bool is_v6) {
    address->words[0] = from->all[0];
    address->words[1] = from->all[1];
    address->words[2] = from->all[2];
    address->words[3] = from->all[3];
    if (!is_v6)
        set_v4(address, address->words[0]);
}

// Whether conntrack and NAT are on. A flush of the rules turns both off, and entries then have no effect.
// Each of the two has a netfilter hook in prerouting and one in postrouting, and defragmentation has a third
// in prerouting. Counting hooks is a heuristic: other hooks can hide that NAT went off while the agent is
// down.
static __always_inline bool has_nat_hooks(const struct nf_conn *connection, bool is_v6) {
    const struct netns_nf *hooks = &connection->ct_net.net->nf;
    const struct nf_hook_entries *before = hooks->hooks_ipv4[0];
    const struct nf_hook_entries *after = hooks->hooks_ipv4[4];
    if (is_v6) {
        // Otherwise the compiler selects between two addresses, which the verifier cannot follow.
        COMPILER_BARRIER();
        before = hooks->hooks_ipv6[0];
        after = hooks->hooks_ipv6[4];
    }
    return before && after && before->num_hook_entries >= 3 && after->num_hook_entries >= 2;
}

#define IPSEC_BLOCKS_BY_DEFAULT 1

// Whether the node has any IPsec policy. A policy may select flows by port, and may reject unencrypted
// packets. A hook cannot tell which flows are affected.
static __always_inline bool has_ipsec_policy(const struct nf_conn *connection) {
    const struct net *net = connection->ct_net.net;
    if (!bpf_core_field_exists(net->xfrm))
        return false;
    const struct netns_xfrm *ipsec = &net->xfrm;
    return (ipsec->policy_count[0] | ipsec->policy_count[1] | ipsec->policy_count[2]) ||
           ((ipsec->policy_default[0] | ipsec->policy_default[1] | ipsec->policy_default[2]) &
            IPSEC_BLOCKS_BY_DEFAULT);
}

static __always_inline void read_entry(const struct nf_conn *connection, struct packet *packet) {
    struct conntrack_entry *entry = &packet->entry;
    bool is_v6 = packet->ip.is_v6;
    read_address(&entry->client, &connection->tuplehash[0].tuple.src.u3, is_v6);
    read_address(&entry->backend, &connection->tuplehash[1].tuple.src.u3, is_v6);
    read_address(&entry->source, &connection->tuplehash[1].tuple.dst.u3, is_v6);
    entry->client_port = connection->tuplehash[0].tuple.src.u.all;
    entry->backend_port = connection->tuplehash[1].tuple.src.u.all;
    entry->source_port = connection->tuplehash[1].tuple.dst.u.all;
    entry->status = connection->status;
    entry->mark = bpf_core_field_exists(connection->mark) ? connection->mark : 0;
    entry->has_hooks = has_nat_hooks(connection, is_v6);
    entry->has_ipsec = has_ipsec_policy(connection);
}

// Looks up `key` in conntrack, and returns an enum conntrack_answer. If there is no entry, packet->entry is
// left unchanged. A real entry's status is never 0, so a caller can clear the status first to detect that.
__noinline int use_conntrack(struct __sk_buff *skb, struct packet *packet, const struct flow_key *key,
                             enum entry_use use) {
    if (!packet || !key)
        return CONNTRACK_NOTHING;
    struct bpf_sock_tuple tuple = {};
    struct bpf_ct_opts options = {.netns_id = BPF_F_CURRENT_NETNS, .l4proto = key->protocol};
    __u32 size = fill_socket_tuple(&tuple, key, packet->ip.is_v6);
    struct nf_conn *connection = bpf_skb_ct_lookup(skb, &tuple, size, &options, sizeof(options));
    if (!connection)
        return CONNTRACK_NOTHING;

    enum conntrack_answer answer = options.dir ? CONNTRACK_REPLY : CONNTRACK_REQUEST;
    __u8 state = connection->proto.tcp.state;
    if (key->protocol == IPPROTO_TCP && (state == CONNTRACK_TCP_TIME_WAIT || state == CONNTRACK_TCP_CLOSE))
        answer = options.dir && (connection->status & CONNTRACK_STATUS_DST_NAT) ? CONNTRACK_CLOSED_REPLY
                                                                                : CONNTRACK_NOTHING;
    else if (answer == CONNTRACK_REQUEST && (connection->status & CONNTRACK_STATUS_DST_NAT))
        answer = CONNTRACK_TRANSLATED;
    if (use != ENTRY_ASK)
        read_entry(connection, packet);
    if (use == ENTRY_REMOVE)
        bpf_ct_change_timeout(connection, 0);
    bpf_ct_release(connection);
    // Look the expired entry up once more, which frees it. Otherwise an insertion would clash with it.
    if (use == ENTRY_REMOVE && (connection = bpf_skb_ct_lookup(skb, &tuple, size, &options, sizeof(options))))
        bpf_ct_release(connection);
    return answer;
}

static __always_inline long set_nat(struct nf_conn___init *pending, const struct address *address,
                                    __be16 port, bool is_v6, enum nf_nat_manip_type end) {
    struct address plain = *address;
    if (!is_v6)
        plain = (struct address){.words = {address->words[3]}};
    return bpf_ct_set_nat_info(pending, (union nf_inet_addr *)&plain, bpf_ntohs(port), end);
}

// The timeout of a new entry, in milliseconds. When a sweep gives a UDP flow its entry, no packet follows to
// extend the timeout, so that entry starts with a longer one.
static __always_inline __u32 first_timeout(const struct packet *packet) {
    const struct flow_config *settings = only_entry(&flow_config);
    return settings && is_untracked(packet->handle.status) && packet->flow.protocol == IPPROTO_UDP
               ? settings->timeouts[PHASE_UDP_UNANSWERED] * 1000
               : NEW_ENTRY_MILLISECONDS;
}

// Inserts an entry that translates packet->entry_from to packet->entry_to, with the status and mark in
// packet->entry. An untracked flow's entry has no NAT, nor has a tunnelled flow's if the two are equal.
// Returns whether the entry was inserted and will take effect.
__noinline int insert_entry(struct __sk_buff *skb, struct packet *packet) {
    if (!packet)
        return false;
    const struct flow_key *from = &packet->entry_from;
    const struct flow_key *to = &packet->entry_to;
    bool is_v6 = packet->ip.is_v6;
    struct bpf_sock_tuple tuple = {};
    struct bpf_ct_opts options = {.netns_id = BPF_F_CURRENT_NETNS, .l4proto = from->protocol};
    __u32 size = fill_socket_tuple(&tuple, from, is_v6);
    struct nf_conn___init *pending = bpf_skb_ct_alloc(skb, &tuple, size, &options, sizeof(options));
    if (!pending)
        return false;
    bool translates =
        !is_untracked(packet->handle.status) &&
        !(packet->flow.path == PATH_TUNNEL && same_address(&from->destination, &to->destination) &&
          from->destination_port == to->destination_port);
    if (translates)
        set_nat(pending, &to->destination, to->destination_port, is_v6, NF_NAT_MANIP_DST);
    if (from->source_port != to->source_port || !same_address(&from->source, &to->source))
        set_nat(pending, &to->source, to->source_port, is_v6, NF_NAT_MANIP_SRC);
    bpf_ct_set_status(pending,
                      packet->entry.status & (CONNTRACK_STATUS_SEEN_REPLY | CONNTRACK_STATUS_ASSURED));
    bpf_ct_set_timeout(pending, NEW_ENTRY_MILLISECONDS);
    struct nf_conn *connection = bpf_ct_insert_entry(pending);
    if (!connection)
        return false;
    if (bpf_core_field_exists(connection->mark))
        connection->mark = packet->entry.mark;
    bool is_in_force = !translates || has_nat_hooks(connection, is_v6);
    // Set the timeout again, because older kernels count an inserted entry's timeout from boot.
    bpf_ct_change_timeout(connection, is_in_force ? first_timeout(packet) : 0);
    bpf_ct_release(connection);
    return is_in_force;
}

// The kernel takes a signed number of milliseconds.
#define LONGEST_CONNTRACK_SECONDS (0x7fffffff / 1000)

// Sets the timeout of the entry for `key`, if there is one. With `is_answered`, the entry has seen a reply.
__noinline int prolong_entry(struct __sk_buff *skb, const struct flow_key *key, __u32 seconds,
                             bool is_answered) {
    if (!key)
        return 0;
    struct bpf_sock_tuple tuple = {};
    struct bpf_ct_opts options = {.netns_id = BPF_F_CURRENT_NETNS, .l4proto = key->protocol};
    __u32 size = fill_socket_tuple(&tuple, key, !is_v4(&key->source));
    struct nf_conn *connection = bpf_skb_ct_lookup(skb, &tuple, size, &options, sizeof(options));
    if (!connection)
        return 0;
    bpf_ct_change_timeout(connection, at_most(seconds, LONGEST_CONNTRACK_SECONDS) * 1000);
    if (is_answered)
        bpf_ct_change_status(connection,
                             connection->status | CONNTRACK_STATUS_SEEN_REPLY | CONNTRACK_STATUS_ASSURED);
    bpf_ct_release(connection);
    return 0;
}
#else
static __always_inline int prolong_entry(struct __sk_buff *skb, const struct flow_key *key, __u32 seconds,
                                         bool is_answered) {
    KEEP_ARGUMENT(skb);
    (void)key;
    (void)seconds;
    (void)is_answered;
    return 0;
}

static __always_inline int use_conntrack(struct __sk_buff *skb, struct packet *packet,
                                         const struct flow_key *key, enum entry_use use) {
    KEEP_ARGUMENT(skb);
    (void)key;
    (void)packet;
    (void)use;
    return CONNTRACK_NOTHING;
}

static __always_inline int insert_entry(struct __sk_buff *skb, struct packet *packet) {
    use_conntrack(skb, packet, NULL, ENTRY_ASK);
    return false;
}
#endif

static __always_inline enum conntrack_answer ask_conntrack(struct __sk_buff *skb, struct packet *packet,
                                                           const struct flow_key *key) {
    return use_conntrack(skb, packet, key, ENTRY_ASK);
}
