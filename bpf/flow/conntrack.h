// What netfilter knows of a tuple. Read only, and only in the object built WITH_CONNTRACK: where conntrack is
// a module, resolving its functions takes CAP_SYS_ADMIN.
#pragma once

#include "../packet/packet.h"

enum conntrack_answer {
    CONNTRACK_NOTHING, // Or a TCP connection that is over.
    CONNTRACK_REQUEST,
    CONNTRACK_REPLY,
    CONNTRACK_TRANSLATED, // A request that it sends elsewhere: to packet->conntrack_backend.
};

// Returns the size that the kernel expects with it.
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

#ifdef WITH_CONNTRACK
#define HAS_CONNTRACK true

#define CONNTRACK_STATUS_DST_NAT (1 << 5)
#define CONNTRACK_TCP_TIME_WAIT 7
#define CONNTRACK_TCP_CLOSE 8

// The fields that are read; libbpf finds their offsets in the running kernel.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct nf_conntrack_tuple_hash {
    struct nf_conntrack_tuple {
        struct nf_conntrack_man {
            union nf_inet_addr {
                __u32 all[4];
            } u3;
            union nf_conntrack_man_proto {
                __be16 all;
            } u;
        } src;
    } tuple;
};

struct nf_conn {
    struct nf_conntrack_tuple_hash tuplehash[2];
    unsigned long status;
    union nf_conntrack_proto {
        struct ip_ct_tcp {
            struct ip_ct_tcp_state {
                __u32 td_maxack;
            } seen[2];
            __u8 state;
        } tcp;
    } proto;
};
#pragma clang attribute pop

struct bpf_ct_opts {
    __s32 netns_id;
    __s32 error;
    __u8 l4proto;
    __u8 dir;
    __u8 reserved[2];
};

struct nf_conn *bpf_skb_ct_lookup(struct __sk_buff *skb, struct bpf_sock_tuple *tuple, __u32 tuple_size,
                                  struct bpf_ct_opts *options, __u32 options_size) __ksym;
void bpf_ct_release(struct nf_conn *connection) __ksym;

static __always_inline void read_translation(const struct nf_conn *connection, struct packet *packet) {
    struct member_key *backend = &packet->conntrack_backend;
    backend->port = connection->tuplehash[1].tuple.src.u.all;
    backend->address.words[0] = connection->tuplehash[1].tuple.src.u3.all[0];
    backend->address.words[1] = connection->tuplehash[1].tuple.src.u3.all[1];
    backend->address.words[2] = connection->tuplehash[1].tuple.src.u3.all[2];
    backend->address.words[3] = connection->tuplehash[1].tuple.src.u3.all[3];
    if (!packet->ip.is_v6)
        set_v4(&backend->address, backend->address.words[0]);
}

__noinline int ask_conntrack(struct __sk_buff *skb, struct packet *packet, const struct flow_key *key) {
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
    if (key->protocol == IPPROTO_TCP && (state == CONNTRACK_TCP_TIME_WAIT || state == CONNTRACK_TCP_CLOSE)) {
        answer = CONNTRACK_NOTHING;
    } else if (answer == CONNTRACK_REQUEST && (connection->status & CONNTRACK_STATUS_DST_NAT)) {
        read_translation(connection, packet);
        answer = CONNTRACK_TRANSLATED;
    }
    bpf_ct_release(connection);
    return answer;
}
#else
#define HAS_CONNTRACK false

static __always_inline int ask_conntrack(struct __sk_buff *skb, struct packet *packet,
                                         const struct flow_key *key) {
    asm volatile(""
                 :
                 : "r"(skb)); // Or the compiler stops passing it to a caller, which the verifier refuses.
    (void)packet;
    (void)key;
    return CONNTRACK_NOTHING;
}
#endif
