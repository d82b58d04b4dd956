// What `veer trace` asks for, and what it gets.
#pragma once

#include "flows.h"

enum trace_verdict {
    TRACE_OPENED = 1,
    TRACE_REFUSED = 2, // Dropped, and its sender told.
    TRACE_DROPPED = 4,
};

enum trace_flag {
    TRACE_FLAG_AT_CONNECT = 1, // By a socket hook, before the socket has a source.
    TRACE_FLAG_SNAT_LATER = 2, // Its source changes at the device that the kernel routes it to.
};

// Written by the listener. A mask of zeros lets everything through.
struct trace_filter {
    __u32 lease_until; // 0 while nobody listens. The listener renews it every second.
    __u32 listener;    // Random, to tell its records from those that the last one left unread.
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
    __u32 records; // In that second.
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
    struct flow_key to; // Of an opened flow.
    __u8 name[128];
};
