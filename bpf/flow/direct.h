// Remembering the connections that pass untranslated, so that no flow claims the tuple of one. Conntrack
// knows them too, but only once a firewall rule has turned it on, and only a moment after this hook.
#pragma once

#include "../packet/packet.h"
#include "../table/port_filter.h"

static __always_inline __u64 hash_end(const struct address *address, __be16 port) {
    return mix(mix(mix(0, address->halves[0]), address->halves[1]), port);
}

// The same for both directions.
static __always_inline __u64 hash_connection(const struct flow_key *key) {
    __u64 ends =
        hash_end(&key->source, key->source_port) + hash_end(&key->destination, key->destination_port);
    return mix(ends, key->protocol);
}

// Where the connection is remembered, or else the place to put it: an empty one, or the longest silent.
static __always_inline struct sighting *find_sighting(const struct flow_key *key, __u32 *fingerprint) {
    struct sightings *all = only_entry(&sightings);
    if (!all)
        return NULL;
    __u64 hash = hash_connection(key);
    *fingerprint = hash >> 32;
    __u64 index = mix(hash, 0) >> (64 - SIGHTING_SET_BITS);
    struct sighting *set = key->protocol == IPPROTO_UDP ? all->sets[1][index] : all->sets[0][index];
    struct sighting *oldest = set;
#pragma unroll
    for (int way = 0; way < SIGHTINGS_PER_SET; way++) {
        if (set[way].fingerprint == *fingerprint)
            return &set[way];
        if (set[way].second < oldest->second)
            oldest = &set[way];
    }
    return oldest;
}

// A bare ACK does not count, since it also follows the last FIN.
static __always_inline bool is_sign_of_life(const struct packet *packet) {
    return packet->ip.key.protocol != IPPROTO_TCP || (packet->tcp_flags & (TCP_SYN | TCP_PSH));
}

// For a packet that has no flow and gets none.
__noinline int note_direct_packet(const struct packet *packet) {
    if (!packet)
        return 0;
    const struct flow_key *key = &packet->ip.key;
    bool ends = packet->tcp_flags & (TCP_FIN | TCP_RST);
    if (!ends && !is_sign_of_life(packet))
        return 0;
    __u32 fingerprint = 0;
    struct sighting *sighting = find_sighting(key, &fingerprint);
    if (!sighting)
        return 0;
    if (sighting->fingerprint != fingerprint) {
        if (!ends && !looks_like_backends_reply(key)) // A flow's replies pass this hook untranslated too.
            *sighting = (struct sighting){.fingerprint = fingerprint, .second = packet->now};
    } else if (ends) {
        *sighting = (struct sighting){};
    } else if (sighting->second != packet->now) { // Rarely written, so that the CPUs can share the line.
        sighting->second = packet->now;
    }
    return 0;
}

__noinline int is_direct_connection(const struct flow_key *key, __u32 now) {
    const struct config *settings = only_entry(&config);
    __u32 fingerprint = 0;
    const struct sighting *sighting = key ? find_sighting(key, &fingerprint) : NULL;
    if (!settings || !sighting || sighting->fingerprint != fingerprint)
        return false;
    __u32 limit = key->protocol == IPPROTO_UDP ? settings->udp_idle_seconds : settings->tcp_idle_seconds;
    return (__s64)now - sighting->second <= limit;
}
