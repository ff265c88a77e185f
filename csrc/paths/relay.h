// The path to a peer on another node, where each node has a relay for each rank outside it. path.h
// describes each member.
//
// This rank's tokens are put to its relay in the peer's node, and the peer reads them there. So the
// relay lends its NIC and its heap, and need not run anything.
//
// Outputs are put straight to the peer. But if this node joins them in sums, the peer's relay here
// reads them from staging, and its one signal speaks for all of the node; see sync/joining.h.
#pragma once

#include "paths/put.h"
#include "routing/combine_mode.h"
#include "routing/nodes.h"

namespace ll_ep {

// Where a rank of this node has staged its outputs for one of the sources that this one serves.
DEVICE const u8* offered_outputs(const Rank& me, int served, int index, u32 epoch) {
  const u8* heap = me.peers[first_rank(node_of(me.index)) + index].heap;
  return heap + *offer_word(me.heap, served, index, epoch);
}

struct RelayPath : PutPath {
  // A peer's own word is not signalled while its relay speaks for it, so its lap may be of any age.
  // But a node's ranks all speak for themselves in the same calls, and each such call flips their
  // parity. So the peer's signal is this call's if its parity is the relay's.
  struct Signals {
    SlotPair own, relays;

    DEVICE Signals(const Rank& me, Kind kind, int peer) {
      if (kind == DISPATCH) return;
      own = signal_word(me.heap, kind, peer, 0);
      relays = signal_word(me.heap, kind, relay_for(me.index, node_of(peer)), 0);
    }

    DEVICE u64 of(u32 epoch) const {
      const u64 peers = own.of(epoch), relayed = relays.of(epoch);
      if (!announces(relayed, epoch) || is_joint(tag_in(relayed))) return relayed;
      return parity_of(peers) == parity_of(relayed) ? peers : no_signal_for(epoch);
    }
  };

  // The first rank of another node gets the one copy of a token for all of that node.
  static DEVICE int holder_of_token(const Rank& me, int rank) {
    return node_of(rank) == node_of(me.index) ? rank : first_rank(node_of(rank));
  }

  // So a row travels with all its choices, from which each rank picks its own.
  static DEVICE int expert_to_send(u32 expert, int) { return expert; }
  static DEVICE Route route_to_send(Route route, bool) { return route; }
  static DEVICE Route route_received(const Rank& me, Route route) {
    return route_on(me.index, route.target, route.weight);
  }

  static DEVICE void describe_node(u8* head, NodeHeader header) { *node_header_of(head) = header; }

  DEVICE void describe_dispatch(u32 epoch, u32 tag, const ManifestTarget& target,
                                MessageRows rows) const {
    describe_message(served_index(me.index, node_of(peer)), epoch, tag, target, rows);
  }

  // Tells the peer's relay where this rank has staged the peer's outputs.
  DEVICE void offer_outputs(u32 epoch, const u8* staged) const {
    u8* heap = me.peers[peers_relay()].heap;
    *offer_word(heap, served(), index_in_node(me.index), epoch) = u64(staged) - u64(me.heap);
  }

  DEVICE u64* word_to_signal(Kind kind, u32 epoch) const {
    if (kind == COMBINE) return PutPath::word_to_signal(kind, epoch);
    return relay_signal_word(me.heap, me.index, epoch);
  }

  DEVICE u64 next_signal(Kind kind, const Message& message, u64 last) const {
    const u64 own = PutPath::next_signal(kind, message, last);
    if (kind == DISPATCH) return own;
    const Credits credits = {least_credit_in_node(COMBINE), least_credit_in_node(DISPATCH)};
    if (!is_joint(message.tag)) return with_parity(own, !parity_of(last));
    return with_parity(signal_for(message.epoch, message.tag, credits), parity_of(last));
  }

  // dispatch_fetch has collected a dispatch's.
  DEVICE u64 collect_arrival(Kind kind, u32 epoch, u64 counted, u64 signal, u32 chunks) const {
    return kind == DISPATCH ? counted
                            : PutPath::collect_arrival(kind, epoch, counted, signal, chunks);
  }

  // The peer's dispatch at its relay in this node: the signal, and where its manifests begin.
  DEVICE SlotPair relayed_signals(bool once_flushed) const {
    u8* heap = me.peers[peers_relay()].heap;
    return once_flushed ? flushed_signal_word(heap, peer, 0) : relay_signal_word(heap, peer, 0);
  }
  DEVICE u8* relayed_message(const Peer* peers, u32 epoch) const {
    return peers[peers_relay()].heap + message_offset(me, served(), epoch);
  }

  DEVICE const u8* received_row(const Peer* peers, u32 epoch, const TokenBitmap* bitmaps, int token,
                                u64 stride) const {
    const u32 index = bitmaps ? index_of(bitmaps[FOR_NODE], token) : 0;
    return row_below(relayed_message(peers, epoch), index, stride);
  }

  DEVICE u32 chunk_of(u8* manifest, u32, int token) const {
    const u32 index = index_of(bitmap_in(manifest, token)[FOR_NODE], token);
    return index / MessageRows::in_chunk(node_header_of(manifest)->node_tokens);
  }

  DEVICE u64 dispatch_signal(u32 epoch) const {
    return load_flag(relay_signal_word(me.peers[peers_relay()].heap, peer, epoch));
  }

  // A dispatch that has landed keeps a rank waiting only if the relay has yet to flush it.
  DEVICE int awaited_rank(Kind kind, u32 epoch) const {
    if (kind == DISPATCH) {
      return has_landed(dispatch_signal(epoch), epoch) ? peers_relay() : peer;
    }
    const int relay = relay_for(me.index, node_of(peer));
    return has_landed(load_flag(signal_word(me.heap, kind, relay, epoch)), epoch) ? peer : relay;
  }

 private:
  DEVICE int peers_relay() const { return relay_for(peer, node_of(me.index)); }
  DEVICE int served() const { return served_index(peer, node_of(me.index)); }

  // All lanes of a wave ask together.
  DEVICE u32 least_credit_in_node(Kind kind) const {
    const int node = node_of(me.index);
    WaveArray<u32, NODE_RANKS> credits;
    credits.each([&](int i, u32& given) {
      given =
          load_flag(credit_words(me.heap, kind, first_rank(node) + lesser(i, ranks_in(node) - 1)));
    });
    u32 least = epoch_of(me, kind, RECEIVE);
    UNROLLED
    for (int i = 0; i < NODE_RANKS; ++i) {
      if (const u32 given = credits[i]; has_reached(least, given)) least = given;
    }
    return least;
  }
};

}  // namespace ll_ep
