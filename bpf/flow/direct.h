// Remembering direct connections, which pass untranslated, so that no flow reserves the tuple of one.
// Conntrack knows them too, but only if a firewall rule has turned it on, and only shortly after the ingress
// hook has run.
#pragma once

#include "../packet/packet.h"
#include "../table/port_filter.h"

static __always_inline __u64 hash_end(const struct address *address, __be16 port) {
    return mix(mix(mix(0, address->halves[0]), address->halves[1]), port);
}

// The hash is the same for both directions.
static __always_inline __u64 hash_connection(const struct flow_key *key) {
    __u64 ends =
        hash_end(&key->source, key->source_port) + hash_end(&key->destination, key->destination_port);
    return mix(ends, key->protocol);
}

// Returns the connection's entry, or else the entry to replace: an empty one, or the one idle longest.
static __always_inline struct direct_connection *find_direct_entry(const struct flow_key *key,
                                                                   __u32 *fingerprint) {
    struct direct_connections *all = only_entry(&sightings);
    if (!all)
        return NULL;
    __u64 hash = hash_connection(key);
    *fingerprint = hash >> 32;
    __u64 index = mix(hash, 0) >> (64 - DIRECT_SET_BITS);
    struct direct_connection *set = key->protocol == IPPROTO_UDP ? all->sets[1][index] : all->sets[0][index];
    struct direct_connection *oldest = set;
#pragma unroll
    for (int position = 0; position < DIRECT_SET_SIZE; position++) {
        if (set[position].fingerprint == *fingerprint)
            return &set[position];
        if (set[position].second < oldest->second)
            oldest = &set[position];
    }
    return oldest;
}

// A bare ACK does not count as activity, because one also follows the last FIN.
static __always_inline bool shows_activity(const struct packet *packet) {
    return packet->ip.key.protocol != IPPROTO_TCP || (packet->tcp_flags & (TCP_SYN | TCP_PSH));
}

// Records, refreshes or forgets the connection of a packet that has no flow and gets none.
__noinline int note_direct_packet(const struct packet *packet) {
    if (!packet)
        return 0;
    const struct flow_key *key = &packet->ip.key;
    bool ends = packet->tcp_flags & (TCP_FIN | TCP_RST);
    if (!ends && !shows_activity(packet))
        return 0;
    __u32 fingerprint = 0;
    struct direct_connection *entry = find_direct_entry(key, &fingerprint);
    if (!entry)
        return 0;
    if (entry->fingerprint != fingerprint) {
        // A flow's replies also pass this hook untranslated, and are not direct connections.
        if (!ends && !looks_like_backends_reply(key))
            *entry = (struct direct_connection){.fingerprint = fingerprint, .second = packet->now};
    } else if (ends) {
        *entry = (struct direct_connection){};
        // Write at most once a second, so that the CPUs can share the cache line.
    } else if (entry->second != packet->now) {
        entry->second = packet->now;
    }
    return 0;
}

__noinline int is_direct_connection(const struct flow_key *key, __u32 now) {
    const struct config *settings = only_entry(&config);
    __u32 fingerprint = 0;
    const struct direct_connection *entry = key ? find_direct_entry(key, &fingerprint) : NULL;
    if (!settings || !entry || entry->fingerprint != fingerprint)
        return false;
    __u32 limit = key->protocol == IPPROTO_UDP ? settings->udp_idle_seconds : settings->tcp_idle_seconds;
    return (__s64)now - entry->second <= limit;
}
