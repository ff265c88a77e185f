// The path to a peer whose heap this rank's stores and atomics reach. That includes the rank
// itself. path.h describes each member.
#pragma once

#include "heap.h"
#include "paths/targets.h"
#include "routing/packer.h"
#include "sync/counters.h"
#include "testing/mirror.h"

namespace ll_ep {

struct MappedPath {
  static constexpr bool SHARES_MEMORY = true;
  const Rank& me;
  int peer;
  u8* heap;  // the peer's

  DEVICE int sender() const { return index_at(me, peer); }

  DEVICE ManifestTarget manifest_target(const Packer&, u32 epoch, u32) const {
    u8* manifest = manifest_from(me, heap, sender(), epoch);
    return {manifest, at(manifest, me.entries)};
  }

  DEVICE TokenTarget token_target(const Packer&, u32, const TokenOffsets& offsets, int,
                                  const RowLayout&) const {
    return {heap + offsets.data, heap + offsets.scales, heap + offsets.routes};
  }

  DEVICE void describe_dispatch(u32 epoch, u32 tag, const ManifestTarget&, MessageRows) const {
    set_tag(DISPATCH, epoch, tag);
  }

  DEVICE u8* outputs_target(u32 epoch, const OutputRange& range) const {
    return combine_inbox(me, heap, sender(), epoch) + range.first_place * range.stride;
  }

  DEVICE void describe_combine(u32 epoch, u32 tag, const OutputRange&, u32) const {
    set_tag(COMBINE, epoch, tag);
  }

  // The fence covers the stores of the whole block, by way of the barrier before it.
  DEVICE void signal_arrival(Kind kind, u32 epoch, u32 share) const {
    share += answer_across_wire(me);
    release_fence();
    add_to_flag(arrival_counter(heap, kind, sender(), epoch), arrival_word(share));
  }

  // For a polled call, by one block and before its rows.
  DEVICE void signal_ahead(Kind kind, u32 epoch) const {
    add_to_flag(arrival_counter(heap, kind, sender(), epoch), arrival_word(EPOCH_TICKS));
  }

  DEVICE u64 collect_arrival(Kind, u32, u64 counted, u64, u32) const { return counted; }

  DEVICE const u8* received_row(const Peer*, u32 epoch, const TokenBitmap*, int token,
                                u64 stride) const {
    return me.heap + dispatch_inbox_offset(me, peer, epoch) + token * stride;
  }

  DEVICE u32 chunk_of(u8*, u32, int) const { return 0; }

  DEVICE int awaited_rank(Kind, u32) const { return peer; }

  // Credits come with the peer's sends, which is soon enough unless two calls are outstanding.
  // Only then is its own counter read, across the link.
  DEVICE bool has_received(Kind kind, const CreditWords& credits, u32 calls) const {
    return has_reached(credits.given, calls) ||
           has_reached(load_flag(progress_counter(heap, kind, RECEIVE)) / EPOCH_TICKS, calls);
  }

  DEVICE void attach_credit(Kind kind, u32 received) const {
    store_flag(credit_words(heap, kind, sender()), received);
  }

  DEVICE void notify(u64* word, u64 value) const {
    store_flag((u64*)(heap + ((u8*)word - me.heap)), value);
  }

 private:
  // Other blocks may be adding to the count, so the tag is replaced by atomics.
  DEVICE void set_tag(Kind kind, u32 epoch, u32 tag) const {
    keep_flag_bits(arrival_counter(heap, kind, sender(), epoch), ~TAG_BITS);
    set_flag_bits(arrival_counter(heap, kind, sender(), epoch), tag);
  }
};

}  // namespace ll_ep
