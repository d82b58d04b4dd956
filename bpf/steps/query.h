// Describing a packet to the decision for a new flow.
#pragma once

#include "../packet/packet.h"
#include "../service/firewall.h"

static __always_inline void build_query(struct packet *packet, enum arrival arrival) {
    const struct flow_key *key = &packet->ip.key;
    packet->decision.query = (struct flow_query){
        .client = key->source,
        .destination = key->destination,
        .client_port = key->source_port,
        .port = key->destination_port,
        .protocol = key->protocol,
        .arrival = arrival,
        .device_flags = packet->device.flags,
        .passage = packet->passage,
        .device = arrival == ARRIVAL_NODE ? REGION_DEVICE_NODE : region_device(&packet->device),
    };
    if (packet->is_retry) {
        packet->decision.query.avoid = packet->silent_backend.address;
        packet->decision.query.avoid_port = packet->silent_backend.port;
    }
}

static __always_inline enum arrival arrival_of(const struct packet *packet) {
    if (packet->ip.key.side == SIDE_EGRESS)
        return ARRIVAL_NODE;
    return packet->device.kind == DEVICE_POD ? ARRIVAL_POD : ARRIVAL_UPLINK;
}
