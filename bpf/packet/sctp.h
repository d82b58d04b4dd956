// SCTP's CRC32c covers the ports but not the addresses. A CRC is linear, so a change of ports alters it by an
// amount that depends only on that change and on the packet's length: the payload is never read.
#pragma once

#include "checksum.h"
#include "packet.h"

#define SCTP_CRC_OFFSET 8
// Bit-reversed, as the CRC is: bit 31 is x^0.
#define CRC32C_POLYNOMIAL 0x82f63b78U
#define X_TO_THE_EIGHTH (1U << 23)

__noinline int crc32c_multiply(__u32 a, __u32 b) {
    __u32 product = 0;
#pragma nounroll
    for (int bit = 0; bit < 32; bit++) {
        __u32 take = (__s32)a >> 31;
        __u32 carry = -(b & 1);
        // Masks are used instead of branches, which the verifier would explore one by one.
        OPAQUE(take);
        OPAQUE(carry);
        product ^= b & take;
        b = b >> 1 ^ (CRC32C_POLYNOMIAL & carry);
        a <<= 1;
    }
    return (int)product;
}

__noinline int update_sctp_crc(struct __sk_buff *skb, struct packet *packet) {
    __u32 crc;
    if (!packet || bpf_skb_load_bytes(skb, packet->ip.l4 + SCTP_CRC_OFFSET, &crc, sizeof(crc)))
        return -EFAULT;
    if (!crc) // The CRC is left to offload.
        return 0;
    __u32 change = both_ports(&packet->ip.key) ^ both_ports(&packet->to);
    __u32 power = X_TO_THE_EIGHTH;
#pragma nounroll
    for (int bit = 0; bit < 16; bit++) {
        __u32 rest = (ONCE(packet->ip.length) - (packet->ip.l4 - packet->ip.l3)) >> bit;
        if (!rest)
            break;
        if (rest & 1)
            change = crc32c_multiply(change, power);
        power = crc32c_multiply(power, power);
    }
    crc ^= change;
    return (int)bpf_skb_store_bytes(skb, packet->ip.l4 + SCTP_CRC_OFFSET, &crc, sizeof(crc),
                                    BPF_F_RECOMPUTE_CSUM);
}
