// The kernel's types and functions (kfuncs) for conntrack.
#pragma once

#include "../lib/common.h"

#include <bpf/bpf_core_read.h>

// Only the fields in use are declared. libbpf finds their offsets in the running kernel.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
union nf_inet_addr {
    __u32 all[4];
};

struct nf_conntrack_man {
    union nf_inet_addr u3;
    union nf_conntrack_man_proto {
        __be16 all;
    } u;
};

struct nf_conntrack_tuple_hash {
    struct nf_conntrack_tuple {
        struct nf_conntrack_man src;
        struct {
            union nf_inet_addr u3;
            union {
                __be16 all;
            } u;
        } dst;
    } tuple;
};

struct nf_hook_entries {
    __u16 num_hook_entries;
};

struct netns_nf {
    struct nf_hook_entries *hooks_ipv4[5];
    struct nf_hook_entries *hooks_ipv6[5];
};

// By direction: in, out and forward.
struct netns_xfrm {
    unsigned int policy_count[6];
    __u8 policy_default[3];
};

struct net {
    struct netns_nf nf;
    struct netns_xfrm xfrm;
};

struct nf_conn {
    struct nf_conntrack_tuple_hash tuplehash[2];
    unsigned long status;
    struct {
        struct net *net;
    } ct_net;
    __u32 mark;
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

// An entry that is not inserted yet.
struct nf_conn___init {
    struct nf_conn ct;
};

enum nf_nat_manip_type {
    NF_NAT_MANIP_SRC,
    NF_NAT_MANIP_DST,
};

struct bpf_ct_opts {
    __s32 netns_id;
    __s32 error;
    __u8 l4proto;
    __u8 dir;
    __u8 reserved[2];
};

struct nf_conn *bpf_skb_ct_lookup(struct __sk_buff *skb, struct bpf_sock_tuple *tuple, __u32 tuple_size,
                                  struct bpf_ct_opts *options, __u32 options_size) __ksym;
struct nf_conn___init *bpf_skb_ct_alloc(struct __sk_buff *skb, struct bpf_sock_tuple *tuple, __u32 tuple_size,
                                        struct bpf_ct_opts *options, __u32 options_size) __ksym;
int bpf_ct_set_nat_info(struct nf_conn___init *pending, union nf_inet_addr *address, int port,
                        enum nf_nat_manip_type end) __ksym;
int bpf_ct_set_status(const struct nf_conn___init *pending, __u32 status) __ksym;
void bpf_ct_set_timeout(struct nf_conn___init *pending, __u32 milliseconds) __ksym;
struct nf_conn *bpf_ct_insert_entry(struct nf_conn___init *pending) __ksym;
int bpf_ct_change_timeout(struct nf_conn *connection, __u32 milliseconds) __ksym;
int bpf_ct_change_status(struct nf_conn *connection, __u32 status) __ksym;
void bpf_ct_release(struct nf_conn *connection) __ksym;
