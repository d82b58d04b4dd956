// Internet checksum arithmetic. A "change" is what an edit adds to the sum of the bytes.
#pragma once

#include "packet.h"

#define TCP_CHECKSUM_OFFSET 16
#define UDP_CHECKSUM_OFFSET 6

#define SUM_CHUNK_BYTES 256
#define MAX_DATAGRAM_BYTES 65536

static __always_inline __u16 fold(__u64 sum) {
    sum = (sum & 0xffffffff) + (sum >> 32);
    sum = (sum & 0xffff) + (sum >> 16);
    sum = (sum & 0xffff) + (sum >> 16);
    return (sum & 0xffff) + (sum >> 16);
}

static __always_inline __u16 updated_checksum(__u16 checksum, __u16 change) {
    return ~fold((__u64)(__u16)~checksum + change);
}

// The ffff of a v4-mapped address adds nothing to a checksum, so both families are summed alike.
static __always_inline __u64 address_sum(const struct address *address) {
    return (__u64)address->words[0] + address->words[1] + address->words[2] + address->words[3];
}

static __always_inline __u16 change_of(__u64 old_sum, __u64 new_sum) {
    return fold(new_sum + (__u16)~fold(old_sum));
}

// Ones' complement arithmetic has two forms of zero.
static __always_inline bool is_no_change(__u16 change) {
    return change == 0 || change == 0xffff;
}

static __always_inline __u16 address_change(const struct flow_key *from, const struct flow_key *to) {
    return change_of(address_sum(&from->source) + address_sum(&from->destination),
                     address_sum(&to->source) + address_sum(&to->destination));
}

static __always_inline __u32 both_ports(const struct flow_key *key) {
    return *(const __u32 *)&key->source_port;
}

static __always_inline __u16 port_change(const struct flow_key *from, const struct flow_key *to) {
    return change_of(both_ports(from), both_ports(to));
}

static __always_inline __u16 pseudo_header_sum(const struct flow_key *key, __u8 protocol, __u32 length) {
    return fold(address_sum(&key->source) + address_sum(&key->destination) + bpf_htonl(protocol) +
                bpf_htonl(length));
}

static __always_inline __u32 checksum_offset(__u8 protocol) {
    return protocol == IPPROTO_TCP ? TCP_CHECKSUM_OFFSET : UDP_CHECKSUM_OFFSET;
}

// The sum of up to SUM_CHUNK_BYTES of the frame.
static __always_inline __u16 sum_chunk(void *context, bool in_xdp, struct packet *packet, __u32 offset,
                                       __u64 length) {
    if (length >= SUM_CHUNK_BYTES)
        length = SUM_CHUNK_BYTES;
    else
        __builtin_memset(packet->buffer, 0, SUM_CHUNK_BYTES);
    if (!IS_USABLE_LENGTH(length, SUM_CHUNK_BYTES) ||
        load_bytes(context, in_xdp, offset, packet->buffer, length))
        return 0;
    return fold((__u32)bpf_csum_diff(NULL, 0, (__be32 *)packet->buffer, SUM_CHUNK_BYTES, 0));
}

__noinline int sum_skb_chunk(struct __sk_buff *skb, struct packet *packet, __u32 offset, __u32 length) {
    return packet ? sum_chunk(skb, false, packet, offset, length) : 0;
}

__noinline int sum_xdp_chunk(struct xdp_md *frame, struct packet *packet, __u32 offset, __u32 length) {
    return packet ? sum_chunk(frame, true, packet, offset, length) : 0;
}

// A sender that relies on checksum offload leaves only the pseudo-header's sum in the checksum field, and no
// helper tells whether it did. Returns the full checksum of such a packet, and 0 for any other packet. `key`
// is the tuple now in the packet's headers.
static __always_inline __u16 missing_checksum(void *context, bool in_xdp, struct packet *packet,
                                              const struct flow_key *key) {
    __u32 length = l4_length(packet);
    __u16 pseudo = pseudo_header_sum(key, key->protocol, length);
    __u16 field;
    if (load_bytes(context, in_xdp, packet->ip.l4 + checksum_offset(key->protocol), &field, sizeof(field)) ||
        field != pseudo)
        return 0;
    __u64 sum = 0;
#pragma nounroll
    for (__u32 done = 0; done < MAX_DATAGRAM_BYTES; done += SUM_CHUNK_BYTES) {
        __u32 left = ONCE(packet->ip.length) - (packet->ip.l4 - packet->ip.l3);
        if (done >= left)
            break;
        __u32 offset = packet->ip.l4 + done;
        sum += (__u32)(in_xdp ? sum_xdp_chunk(context, packet, offset, left - done)
                              : sum_skb_chunk(context, packet, offset, left - done));
    }
    // The field is a valid full checksum that equals the pseudo-header's sum by chance.
    if (fold(sum + pseudo) == 0xffff)
        return 0;
    __u16 checksum = ~fold(sum);
    return checksum ? checksum : 0xffff;
}
