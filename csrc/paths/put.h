// The path to a peer that only puts and signals reach. A send writes to staging in this rank's own
// heap, and the kernels of kernels/put.h take it from there. path.h describes each member.
#pragma once

#include "heap.h"
#include "paths/targets.h"
#include "routing/manifest.h"
#include "sync/counters.h"
#include "transport/transport.h"

namespace ll_ep {

struct PutPath {
  static constexpr bool PACKS_ROWS = true;  // so that they travel in one message
  static constexpr bool SHARES_MEMORY = false;
  const Rank& me;
  int peer;

  DEVICE u8* manifest_target(u32) const { return staging(me, me.regions.staged_manifests, peer); }

  DEVICE TokenTarget token_target(const TokenOffsets&, int token, const RowLayout& layout) const {
    const TokenBitmap bitmap = *at<TokenBitmap>(me.heap, heap::STAGED_BITMAPS, peer, token / 32);
    u8* row = staging(me, me.regions.staged_tokens, peer) +
              u64(index_of(bitmap, token)) * layout.token_stride;
    return {row, row + layout.scales_at, row + layout.routes_at};
  }

  DEVICE u8* outputs_target(u32, u64) const { return staging(me, me.regions.staged_outputs, peer); }

  DEVICE u32& staged_tag(Kind kind) const {
    return *at<u32>(me.heap, heap::STAGED_TAGS, kind, peer);
  }
  DEVICE void set_tag(Kind kind, u32, u32 tag) const { staged_tag(kind) = tag; }

  DEVICE void signal_arrival(Kind, u32, u32) const {}  // the put kernel does

  // A NIC's writes are not atomic with the GPU's, so the peer signals a word of its own. One block
  // carries that over to the arrival counter, because confirming may take a trip through the NIC.
  DEVICE void collect_arrival(Kind kind) const {
    if (block() != 0) return;
    const u32 epoch = epoch_of(me, kind, RECEIVE);
    u64* signal = at<u64>(me.heap, heap::SIGNALS, kind, peer, slot_of(epoch));
    u64* counter = arrival_counter(me.heap, kind, peer, epoch);
    const u64 word = load_flag(signal), before = load_flag(counter);
    if (count_in(word) != count_after(epoch)) return;
    if (count_in(before) != count_after(epoch) - EPOCH_TICKS) return;  // collected, or closed
    if (!transport::confirm(signal, word)) return;
    release_fence();  // passes what was confirmed on to the other blocks
    replace_flag(counter, before, word);
  }

  DEVICE bool has_received(Kind, const SlotPair& credits, u32 calls) const {
    return has_reached(credits.of(calls - 1), calls);
  }

  DEVICE void attach_credit(Kind, u32) const {}

  // Signals may overtake each other, so each slot has a word of its own.
  DEVICE void return_credit(Kind kind, u32 epoch) const {
    notify(credit_words(me.heap, kind, me.index) + slot_of(epoch), epoch + 1);
  }

  DEVICE void notify(u64* word, u64 value) const {
    transport::signal(me, me.peers[peer], word, value);
  }
};

}  // namespace ll_ep
