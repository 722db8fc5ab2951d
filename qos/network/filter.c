// The allow-lists, on the gateway's end of every sandbox's link. filter.py defines the constants.
//
// It keeps no state about connections, so a rule that goes stops its packets at once.

enum { ICMP = 1, TCP = 6, UDP = 17, FRAGMENT_HEADER = 44, ICMP6 = 58 };
enum { PASS = 0, DROP = 2, ETHERNET_BYTES = 14 };

struct peer {
    u8 family, protocol;
    u16 port;
    u32 address[4];
};

struct key {
    u32 bits, slot;
    struct peer peer;
};

// `bits` is the length of its range's prefix.
struct rule {
    u8 allows, bits;
};

struct denials {
    u64 total;
    struct {
        struct peer peer;
        u32 count;
    } kept[KEPT_DENIALS];
};

struct packet {
    struct peer from, to;
    // It starts a conversation, or is a datagram.
    u8 is_attempt;
    u8 is_error, is_later_fragment;
};

// Slot 0 holds the guarded ranges, which a wider rule does not open.
BPF_LPM_TRIE(rules, struct key, struct rule, MOST_RULES);
BPF_F_TABLE("hash", u32, struct denials, denials, SLOTS, BPF_F_NO_PREALLOC);

static __always_inline int parse(struct __sk_buff *skb, struct packet *packet) {
    u32 at = ETHERNET_BYTES;
    u8 head[14], protocol;
    if (bpf_skb_load_bytes(skb, at, head, sizeof head))
        return 0;
    if (skb->protocol == bpf_htons(0x0800)) {
        packet->from.family = packet->to.family = 4;
        bpf_skb_load_bytes(skb, at + 12, packet->from.address, 4);
        bpf_skb_load_bytes(skb, at + 16, packet->to.address, 4);
        protocol = head[9];
        packet->is_later_fragment = (head[6] & 0x1f) || head[7];
        at += 4 * (head[0] & 0xf);
    } else if (skb->protocol == bpf_htons(0x86dd)) {
        packet->from.family = packet->to.family = 6;
        bpf_skb_load_bytes(skb, at + 8, packet->from.address, 16);
        bpf_skb_load_bytes(skb, at + 24, packet->to.address, 16);
        protocol = head[6];
        at += 40;
        if (protocol == FRAGMENT_HEADER) {
            if (bpf_skb_load_bytes(skb, at, head, 8))
                return 0;
            protocol = head[0];
            packet->is_later_fragment = head[2] || (head[3] & 0xf8);
            at += 8;
        }
    } else {
        return 0;
    }
    if (packet->is_later_fragment)
        return 1;
    if (protocol == TCP ? bpf_skb_load_bytes(skb, at, head, 14) : bpf_skb_load_bytes(skb, at, head, 4))
        return 0;
    if (protocol == TCP || protocol == UDP) {
        packet->from.port = head[0] << 8 | head[1];
        packet->to.port = head[2] << 8 | head[3];
    }
    packet->is_error = protocol == ICMP ? head[0] == 3 || head[0] == 11
                                        : protocol == ICMP6 && head[0] < 128;
    packet->is_attempt = protocol == TCP ? (head[13] & 0x12) == 0x02 : !packet->is_error;
    packet->from.protocol = packet->to.protocol = protocol == ICMP6 ? ICMP : protocol;
    return 1;
}

// The narrowest range decides, and between equal ones the rule that names the port.
static __always_inline int allows(u32 slot, const struct peer *peer) {
    struct key key = {8 * (sizeof key - sizeof key.bits), slot, *peer};
    struct rule *rule = rules.lookup(&key);
    key.peer.port = 0;
    struct rule *for_any_port = rules.lookup(&key);
    if (!rule || (for_any_port && for_any_port->bits > rule->bits))
        rule = for_any_port;
    if (!rule || !rule->allows)
        return 0;
    key.slot = key.peer.protocol = 0;
    struct rule *guard = rules.lookup(&key);
    return !guard || rule->bits >= guard->bits;
}

// Zero for an address that is no sandbox's.
static __always_inline u32 slot_at(const struct peer *peer) {
    const u32 *words = peer->address;
    u32 number = peer->family == 4 ? bpf_ntohl(words[0]) - FIRST_ADDRESS4 : bpf_ntohl(words[3]);
    if (peer->family == 6 && (words[0] != bpf_htonl(PREFIX6) || words[1] || words[2]))
        return 0;
    return number >= FIRST_SLOT && number < SLOTS ? number : 0;
}

static __always_inline void count_denial(u32 slot, const struct peer *peer) {
    struct denials *own = denials.lookup(&slot);
    if (!own)
        return;
    lock_xadd(&own->total, 1);
    const u32 *wanted = (const u32 *)peer;
#pragma unroll
    for (int place = 0; place < KEPT_DENIALS; place++) {
        if (!own->kept[place].count)
            own->kept[place].peer = *peer;
        const u32 *kept = (const u32 *)&own->kept[place].peer;
        if (kept[0] == wanted[0] && kept[1] == wanted[1] && kept[2] == wanted[2] &&
            kept[3] == wanted[3] && kept[4] == wanted[4]) {
            lock_xadd(&own->kept[place].count, 1);
            return;
        }
    }
}

// Marks what may pass. The gateway's firewall refuses the rest, so that the sender knows at once.
// A reassembled datagram has the mark of its first fragment.
int from_sandbox(struct __sk_buff *skb) {
    struct packet packet = {};
    u32 slot = skb->ifindex - FIRST_INDEX;
    skb->mark = 0;
    if (!parse(skb, &packet) || slot_at(&packet.from) != slot)
        return DROP;
    if (packet.is_later_fragment)
        return PASS;
    // Two sandboxes must each name the other.
    u32 other = slot_at(&packet.to);
    if (allows(slot, &packet.to) && (!other || allows(other, &packet.from)))
        skb->mark = ALLOWED_MARK;
    else if (packet.is_attempt)
        count_denial(slot, &packet.to);
    return PASS;
}

// Stops the far end of a connection that is no longer allowed.
int to_sandbox(struct __sk_buff *skb) {
    struct packet packet = {};
    if (!skb->ingress_ifindex)
        return PASS; // The gateway's own: an answer of the proxy's, or a refusal.
    if (!parse(skb, &packet))
        return DROP;
    if (packet.is_later_fragment || packet.is_error)
        return PASS;
    return allows(skb->ifindex - FIRST_INDEX, &packet.from) ? PASS : DROP;
}
