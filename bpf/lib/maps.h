// The maps, apart from the Service tables (service_maps.h) and a few that are defined beside their only user.
// The agent sets the sizes marked SIZED_BY_AGENT before it loads the programs.
#pragma once

#include "../layout/decision.h"
#include "../layout/evidence.h"
#include "../layout/firewall.h"
#include "../layout/flows.h"
#include "../layout/node.h"
#include "../layout/probe.h"
#include "../layout/services.h"
#include "../layout/shortcuts.h"
#include "../layout/trace.h"
#include "../layout/tunnel.h"
#include "map.h"

#define SIZED_BY_AGENT 1
#define COUNTER_SLOTS 64
#define DATAGRAM_NOTES 1024
#define PORT_WORDS (65536 / 64)

#define HASH_MAP(key_type, value_type, size) MAP(HASH, key_type, value_type, size, BPF_F_NO_PREALLOC)

// Written by the agent.
MAP(ARRAY, __u32, struct config, 1, 0) config SEC(".maps");
HASH_MAP(__u32, struct device, 16384) devices SEC(".maps");
HASH_MAP(struct local_address_key, struct local_address, 65536) local_addresses SEC(".maps");
MAP(LPM_TRIE, struct local_route_key, __u32, 65536, BPF_F_NO_PREALLOC) local_routes SEC(".maps");
MAP(ARRAY, __u32, struct analysis, 2, 0) readings SEC(".maps");
MAP(ARRAY, __u32, struct firewall_lease, 1, 0) firewall_lease SEC(".maps");
MAP(ARRAY, __u32, struct verdict_lease, 1, 0) verdict_lease SEC(".maps");
HASH_MAP(struct peer_key, struct peer, TUNNEL_PEERS) peers SEC(".maps");
MAP(LPM_TRIE, struct peer_name, struct peer_address, TUNNEL_PEERS, BPF_F_NO_PREALLOC)
peer_addresses SEC(".maps");

// Written by both.
MAP(ARRAY, __u32, struct presence, 1, 0) presence SEC(".maps");

// Written by the programs.
MAP(LRU_HASH, struct fragment_key, struct fragment, 8192, 0) fragments SEC(".maps");
MAP(ARRAY, __u32, struct datagram_notes, DATAGRAM_NOTES, 0) datagram_notes SEC(".maps");
MAP(ARRAY, __u32, struct held_ring, HELD_RINGS, 0) held_fragments SEC(".maps");
MAP(ARRAY, __u32, struct tunnel_front, TUNNEL_FRONTS, 0) tunnel_fronts SEC(".maps");
MAP(LRU_HASH, __u32, struct first_attempt, 4096, 0) suspects SEC(".maps");
MAP(LRU_HASH, struct evidence_key, struct evidence, EVIDENCE_BACKENDS, 0) evidence SEC(".maps");
MAP(SK_STORAGE, int, struct socket_origin, 0, BPF_F_NO_PREALLOC) socket_origins SEC(".maps");
MAP(ARRAY, __u32, struct socket_syn, EVIDENCE_SOCKET_SYNS, 0) socket_syns SEC(".maps");
MAP(PERCPU_ARRAY, __u32, __u64, COUNTER_SLOTS, 0) drops SEC(".maps");
MAP(PERCPU_ARRAY, __u32, __u64, COUNTER_SLOTS, 0) events SEC(".maps");
// BPF_F_MMAPABLE is set only because it aligns the values with cache lines.
MAP(ARRAY, __u32, struct verdict_set, VERDICT_SETS, BPF_F_MMAPABLE) verdicts SEC(".maps");
MAP(ARRAY, __u32, struct shortcut_turns, 1, 0) shortcut_turns SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 1 << 16);
} lease_requests SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 1 << 16);
} busy_flows SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 1 << 16);
} handovers SEC(".maps");

// Shared with `veer trace`. The agent only pins them.
MAP(ARRAY, __u32, struct trace_filter, 1, 0) trace_filter SEC(".maps");
MAP(ARRAY, __u32, struct trace_tally, 1, 0) trace_tally SEC(".maps");
struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 1 << 18);
} trace_records SEC(".maps");

// Shared with `veer probe`. The agent only pins them.
MAP(ARRAY, __u32, struct probe_steering, 1, 0) probe_steering SEC(".maps");
MAP(PERCPU_ARRAY, __u32, struct last_drop, 1, 0) last_drop SEC(".maps");

// A bit for each port that a flow was ever sent to, by side and direction. It avoids most flow lookups that
// would miss (see table/port_filter.h).
struct port_filter {
    __u64 requests[2][PORT_WORDS];
    __u64 replies[2][PORT_WORDS];
};
MAP(ARRAY, __u32, struct port_filter, 1, 0) port_marks SEC(".maps");

// Connections that pass untranslated (see flow/direct.h).
#define DIRECT_SET_BITS 14
#define DIRECT_SET_SIZE 4
struct direct_connection {
    __u32 fingerprint;
    __u32 second;
};
struct direct_connections {
    // UDP has its own half. It has no FIN to free an entry, so it would push out idle TCP connections.
    struct direct_connection sets[2][1 << DIRECT_SET_BITS][DIRECT_SET_SIZE];
};
MAP(ARRAY, __u32, struct direct_connections, 1, 0) sightings SEC(".maps");

MAP(ARRAY, __u32, struct flow_config, 1, 0) flow_config SEC(".maps");

// BPF_F_MMAPABLE aligns the pages with cache lines.
struct flow_pages {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(key_size, sizeof(__u32));
    __uint(value_size, sizeof(struct flow_page));
    __uint(max_entries, SIZED_BY_AGENT);
    __uint(map_flags, BPF_F_MMAPABLE);
} flow_table SEC(".maps");

// The previous table is an inner map, so that the agent can remove it from the running programs once it is
// empty.
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
    __type(key, __u32);
    __uint(max_entries, 1);
    __array(values, struct flow_pages);
} previous_flow_table SEC(".maps");
