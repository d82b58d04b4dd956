// What this node's own traffic shows about each backend (see service/evidence.h).
#pragma once

#include "address.h"

enum evidence_size {
    EVIDENCE_BACKENDS = 8192,
    EVIDENCE_SOCKET_SYNS = 2048,
    EVIDENCE_RECENT_HANDSHAKES = 20,
    EVIDENCE_RECENT_SECONDS = 300, // A pause this long ends a backend's recent history.
    EVIDENCE_RESULT_BITS = 2,
};

// How a flow's first request ended. For UDP, the first reply is the answer.
enum handshake {
    HANDSHAKE_NONE,
    HANDSHAKE_ANSWERED,
    HANDSHAKE_REFUSED,    // By a reset, or by an ICMP port unreachable.
    HANDSHAKE_UNANSWERED, // Silence, or an ICMP error that says that the backend cannot be reached.
};

struct evidence_key {
    __u64 service_id;
    struct address address;
    __be16 port;
    __u16 spare;
    __u32 id; // The member's evidence_id.
};

// An answer writes only the fields up to `answered_second`, so that it usually touches one cache line.
struct evidence {
    __u64 recent; // An enum handshake for each of the last handshakes, with the latest in the low bits.
    __u64 answered;
    __u64 handshake_microseconds; // The sum, over the answered handshakes.
    __u32 smoothed_microseconds;
    __u32 answered_second;
    __u32 failed_second;
    __u32 failing_since; // When the first flow that failed after the last answer began.
    // The latest failures in a row that had one source, which has had no answer since. The source is that of
    // a flow's status, and all outside clients count as one.
    __u32 source_failures;
    __u16 source;
    __u8 answers_others;    // Another source was answered after the first of those failures.
    __u8 fails_answered;    // One of `answered_sources` has failed, and three answers have not followed.
    __u64 answered_sources; // A bit for each source that was answered lately. Some share one.
    struct address client;  // The client of the last flow that failed.
    __u64 refused;
    __u64 unanswered;
    __u64 icmp_errors;
};
