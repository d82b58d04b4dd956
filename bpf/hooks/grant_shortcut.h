// Attached nowhere. The agent runs it with a struct shortcut_offer for a packet (see send/shortcut.h).
#pragma once

#include "../flow/expiry.h"

static __always_inline void flag_entry(const struct flow_key *key, __u32 id, __u16 flags) {
    struct flow_entry *entry = flow_get_own(key, id);
    if (entry)
        entry->flags |= flags;
}

// A flow without SNAT has no entry where its requests leave or its replies arrive, and a shortcut needs both.
// Inlined like its caller, because three frames of their own exceed the stack that Linux 6.1 allows.
static __always_inline bool add_unchanging_pair(const struct shortcut_offer *offer, __u64 service_id) {
    struct flow_key reply_key;
    reverse_key(&reply_key, &offer->tracked, SIDE_INGRESS);
    __u64 status = (__u64)offer->id << STATUS_ID_SHIFT;
    struct flow_draft draft = {
        .entry = {.id = offer->id,
                  .role = ROLE_SNAT_REPLY,
                  .flags = ENTRY_UNCHANGING,
                  .service_id = service_id,
                  .status = status},
    };
    reverse_key(&draft.entry.to, &offer->tracked, SIDE_EGRESS);
    if (insert_draft(&reply_key, &draft))
        return false;
    reverse_key(&draft.entry.to, &reply_key, SIDE_INGRESS);
    draft.entry.role = ROLE_SNAT;
    draft.entry.status = status | (__u64)offer->tracked.source_port << STATUS_PORT_SHIFT;
    if (!insert_draft(&offer->tracked, &draft))
        return true;
    flow_delete(&reply_key);
    return false;
}

// False if the flow ended meanwhile, or its tuple is another's on that side.
static __always_inline bool ensure_snat_pair(struct shortcut_offer *offer) {
    struct flow_entry *head = flow_get_own(&offer->head, offer->id);
    if (!head || is_closed(head->status))
        return false;
    if (head->flags & ENTRY_HAS_SNAT_PAIR)
        return true;
    if (!add_unchanging_pair(offer, head->service_id))
        return false;
    flag_entry(&offer->head, offer->id, ENTRY_HAS_SNAT_PAIR);
    // A removal that starts after this check sees the flag; after an earlier one, the pair is ours to take
    // back.
    head = flow_get_own(&offer->head, offer->id);
    if (head && !(__sync_fetch_and_or(&head->status, 0) & STATE_REMOVED))
        return true;
    struct flow_key key = offer->tracked;
    remove_snat_pair(&key, offer->id);
    return false;
}

// Returns whether the flow has its shortcut.
SEC("tc")
int grant_shortcut(struct __sk_buff *skb) {
    struct shortcut_offer offer;
    if (bpf_skb_load_bytes(skb, 0, &offer, sizeof(offer)))
        return -EINVAL;
    struct flow_entry *snat =
        offer.granted && ensure_snat_pair(&offer) ? flow_get_own(&offer.tracked, offer.id) : NULL;
    // A pair with no port is that of a flow which the CNI masquerades first.
    bool granted = snat && snat_port(snat->status);
    struct flow_key key;
    if (granted) {
        snat->flags |= ENTRY_SHORTCUT;
        partner_key(&key, snat);
        key.destination_port = snat_port(snat->status);
        flag_entry(&key, offer.id, ENTRY_SHORTCUT);
        count_event(EVENT_SHORTCUT_GRANTED);
    }
    __u16 flags = granted ? ENTRY_OFFERED | ENTRY_SHORTCUT : ENTRY_OFFERED;
    reverse_key(&key, &offer.tracked, SIDE_EGRESS);
    flag_entry(&key, offer.id, flags);
    flag_entry(&offer.head, offer.id, flags);
    return granted;
}
