// The path to a peer whose heap this rank's stores and atomics reach. That includes the rank
// itself. path.h describes each member.
#pragma once

#include "heap.h"
#include "paths/targets.h"
#include "sync/counters.h"

namespace ll_ep {

struct MappedPath {
  static constexpr bool PACKS_ROWS = false;
  static constexpr bool SHARES_MEMORY = true;
  const Rank& me;
  u8* heap;  // the peer's

  DEVICE u8* manifest_target(u32 epoch) const { return manifest_from(me, heap, me.index, epoch); }

  DEVICE TokenTarget token_target(const TokenOffsets& offsets, int, const RowLayout&) const {
    return {heap + offsets.data, heap + offsets.scales, heap + offsets.routes};
  }

  DEVICE u8* outputs_target(u32 epoch, u64 offset) const {
    return combine_inbox(me, heap, me.index, epoch) + offset;
  }

  // Other blocks may be adding to the count, so the tag is replaced by atomics.
  DEVICE void set_tag(Kind kind, u32 epoch, u32 tag) const {
    keep_flag_bits(arrival_counter(heap, kind, me.index, epoch), ~TAG_BITS);
    set_flag_bits(arrival_counter(heap, kind, me.index, epoch), tag);
  }

  // The fence covers the stores of the whole block, by way of the barrier before it.
  DEVICE void signal_arrival(Kind kind, u32 epoch, u32 share) const {
    release_fence();
    add_to_flag(arrival_counter(heap, kind, me.index, epoch), arrival_word(share));
  }

  DEVICE void collect_arrival(Kind) const {}

  // Credits come with the peer's sends, which is soon enough unless two calls are outstanding.
  // Only then is its own counter read, across the link.
  DEVICE bool has_received(Kind kind, const SlotPair& credits, u32 calls) const {
    return has_reached(credits.even, calls) ||
           has_reached(load_flag(progress_counter(heap, kind, RECEIVE)) / EPOCH_TICKS, calls);
  }

  DEVICE void attach_credit(Kind kind, u32 received) const {
    store_flag(credit_words(heap, kind, me.index), received);
  }

  DEVICE void return_credit(Kind, u32) const {}

  DEVICE void notify(u64* word, u64 value) const {
    store_flag((u64*)(heap + ((u8*)word - me.heap)), value);
  }
};

}  // namespace ll_ep
