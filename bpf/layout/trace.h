// The filter that `veer trace` sets, and the records that it receives.
#pragma once

#include "flows.h"

enum trace_verdict {
    TRACE_OPENED = 1,
    TRACE_REFUSED = 2, // Dropped, and answered with a reset or an ICMP error.
    TRACE_DROPPED = 4,
};

enum trace_flag {
    TRACE_FLAG_AT_CONNECT = 1, // Translated by a socket hook, before the socket has a source.
    TRACE_FLAG_SNAT_LATER = 2, // The source will change at the device that the kernel routes the flow to.
    TRACE_FLAG_TUNNELLED = 4,
    TRACE_FLAG_DIRECT_RETURN = 8,
};

// Written by the listener, which is `veer trace`. A mask of zeros matches everything.
struct trace_filter {
    __u32 lease_until; // 0 while nobody listens. The listener renews it every second.
    // A random id, which tells this listener's records from those that the last listener left unread.
    __u32 listener;
    __u32 records_per_second;
    __be16 port;   // 0 for any.
    __u8 verdicts; // enum trace_verdict
    __u8 spare_byte;
    struct address network;
    struct address mask;
    __u8 name[128]; // As in struct service.
    __u8 name_mask[128];
    __u64 spare[4];
};

// Written by the programs.
struct trace_tally {
    __u32 second;
    __u32 records; // How many records were made in that second.
    __u64 over_rate;
    __u64 overflowed;
    __u64 spare;
};

struct trace_record {
    __u64 nanoseconds;
    __u32 listener;
    __u8 verdict; // enum trace_verdict
    __u8 reason;  // enum drop_reason
    __u8 path;    // enum flow_path
    __u8 flags;   // enum trace_flag
    struct flow_key packet;
    struct flow_key to; // The translated tuple, if a flow was opened.
    __u8 name[128];
};
