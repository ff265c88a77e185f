// The path to a peer that only puts and signals reach. A send writes to staging in this rank's own
// heap and leaves a message in the outbox, which kernels/post.h takes from there. path.h describes
// each member.
#pragma once

#include "heap.h"
#include "paths/targets.h"
#include "routing/manifest.h"
#include "routing/packer.h"
#include "sync/counters.h"
#include "sync/signals.h"
#include "transport/transport.h"

namespace ll_ep {

DEVICE void count_put(const Rank& me, u64 bytes) {
  add_to_flag(at<u64>(me.heap, heap::TRAFFIC, 0), 1);
  add_to_flag(at<u64>(me.heap, heap::TRAFFIC, 1), bytes);
}

DEVICE void count_word(const Rank& me) { add_to_flag(at<u64>(me.heap, heap::TRAFFIC, 2), 1); }

// Takes a range of the outputs in staging to its place in a combine inbox. If it has more than
// `head` rows, and that is not 0, the others are a second chunk.
DEVICE Message message_of(const Rank& me, const u8* inbox, const u8* staged,
                          const OutputRange& range, u32 head, u32 tag, u32 epoch) {
  const u32 rows = range.end - range.begin;
  return {u64(inbox - me.heap) + range.first_place * range.stride,
          u64(staged - me.heap) + range.begin * range.stride,
          rows * range.stride,
          head * range.stride,
          0,
          head > 0 && rows > head ? 2u : 1u,
          tag,
          epoch};
}

struct PutPath {
  static constexpr bool SHARES_MEMORY = false;
  const Rank& me;
  int peer;

  struct Signals : SlotPair {
    DEVICE Signals(const Rank& me, Kind kind, int peer)
        : SlotPair(signal_word(me.heap, kind, peer, 0)) {}
  };

  // Each rank gets a copy of its own, with only its own choices, numbered as it numbers them.
  static DEVICE int holder_of_token(const Rank&, int rank) { return rank; }
  static DEVICE int expert_to_send(u32 expert, int holder) { return expert - first_expert(holder); }
  static DEVICE Route route_to_send(Route route, bool is_holders) {
    return is_holders ? route : Route{-1, 0};
  }
  static DEVICE Route route_received(const Rank&, Route route) { return route; }

  static DEVICE void describe_node(u8*, NodeHeader) {}

  DEVICE ManifestTarget manifest_target(const Packer& packer, u32 epoch, u32 node_entries) const {
    u8* manifests = staged_manifests(packer, epoch);
    return {head_in_message(me, manifests, index_in_node(peer)),
            entries_in_message(me, manifests, node_of(peer)) + node_entries};
  }

  DEVICE TokenTarget token_target(const Packer& packer, u32 epoch, const TokenOffsets&, int token,
                                  const RowLayout& layout) const {
    const u32 index = packer.index_of(node_of(peer), token);
    u8* row = row_below(staged_manifests(packer, epoch), index, layout.token_stride);
    return {row, row + layout.scales_at, row + layout.routes_at};
  }

  DEVICE void describe_dispatch(u32 epoch, u32 tag, const ManifestTarget& target,
                                MessageRows rows) const {
    describe_message(me.index, epoch, tag, target, rows);
  }

  // Null if the rows do not fit. The block that posts them stages them itself then.
  DEVICE u8* outputs_target(u32 epoch, const OutputRange& range) const {
    if (range.end * range.stride > room_for_outputs(me)) return nullptr;
    return staging(me, me.regions.staged_outputs, epoch) + range.begin * range.stride;
  }

  DEVICE void describe_combine(u32 epoch, u32 tag, const OutputRange& range, u32 head) const {
    const u8* inbox = combine_inbox(me, me.heap, me.index, epoch);
    const u8* staged = staging(me, me.regions.staged_outputs, epoch);
    outbox(me, COMBINE, peer) = message_of(me, inbox, staged, range, head, tag, epoch);
  }

  DEVICE void signal_arrival(Kind, u32, u32) const {}  // the put does

  DEVICE u64* word_to_signal(Kind kind, u32 epoch) const {
    return signal_word(me.heap, kind, me.index, epoch);
  }

  DEVICE u64 next_signal(Kind kind, const Message& message, u64) const {
    const Credits credits = {epoch_of(me, kind, RECEIVE), epoch_of(me, other_than(kind), RECEIVE)};
    return signal_for(message.epoch, message.tag, credits);
  }

  // A NIC's writes are not atomic with the GPU's, so the peer signals a word of its own. All blocks
  // must agree on whether that came in time. As long as none has doubted it, seeing the signal is
  // enough, since a block that doubts later will see it too. Otherwise the first block to change
  // the counter decides. If all blocks did that in every call, a receive would take 1 us longer.
  DEVICE u64 collect_arrival(Kind kind, u32 epoch, u64, u64 signal, u32 chunks) const {
    const u32 incomplete = count_after(epoch) - EPOCH_TICKS;
    if (landed_chunks(signal, epoch) < chunks) return arrival_word(incomplete);
    acquire_fence();  // the counter must be read after the signal
    u64* counter = arrival_counter(me.heap, kind, peer, epoch);
    const u64 complete = arrival_word(count_after(epoch), tag_in(signal));
    u64 counted = load_flag(counter);
    if (block() == 0) KnownCredits(me, kind, peer).take(signal);
    if (count_in(counted) == incomplete) {
      if (block() == 0) replace_flag(counter, counted, complete);
      return complete;
    }
    if (count_in(counted ^ DOUBTED) != incomplete) return counted;  // complete, or closed
    replace_flag(counter, counted, complete);
    return load_flag(counter);
  }

  DEVICE const u8* received_row(const Peer*, u32 epoch, const TokenBitmap* bitmap, int token,
                                u64 stride) const {
    const u32 index = bitmap ? index_of(*bitmap, token) : 0;
    return row_below(me.heap + message_offset(me, peer, epoch), index, stride);
  }

  DEVICE u32 chunk_of(u8* manifest, u32 tag, int token) const {
    return index_of(*bitmap_in(manifest, token), token) /
           MessageRows::in_chunk(size_in(tag, BY_TOKEN));
  }

  DEVICE u64 dispatch_signal(u32 epoch) const {
    return load_flag(signal_word(me.heap, DISPATCH, peer, epoch));
  }

  DEVICE int awaited_rank(Kind, u32) const { return peer; }

  // Credits come with the peer's puts, which is soon enough unless two calls are outstanding.
  DEVICE bool has_received(Kind kind, const CreditWords& credits, u32 calls) const {
    if (__builtin_expect(has_reached(credits.given, calls), 1)) return true;
    if (block() == 0) ask_for_credit(kind, credits, calls);
    return false;
  }

  DEVICE void attach_credit(Kind, u32) const {}  // the put does

  DEVICE void notify(u64* word, u64 value) const {
    count_word(me);
    transport::set(me, me.peers[peer], word, value);
  }

 protected:
  // A node's message ends with the entries of its last rank. `sender` is this rank's number among
  // those that put to the same heap.
  DEVICE void describe_message(int sender, u32 epoch, u32 tag, const ManifestTarget& target,
                               MessageRows rows) const {
    const int node = node_of(peer);
    if (index_in_node(peer) != ranks_in(node) - 1) return;
    const u8* begin = head_in_message(me, target.head, -index_in_node(peer)) - rows.bytes();
    const u8* end = (u8*)(target.entries + size_in(tag, BY_ENTRY));
    const u64 bytes = u64(end - begin + 15) / 16 * 16;
    outbox(me, DISPATCH, node) = {message_offset(me, sender, epoch) - rows.bytes(),
                                  u64(begin - me.heap),
                                  bytes,
                                  bytes - rows.bytes() + rows.chunk_bytes(),
                                  rows.chunk_bytes(),
                                  rows.chunks(),
                                  tag,
                                  epoch};
  }

 private:
  static constexpr u64 ASKED = 1;  // no counter is odd

  DEVICE u8* staged_manifests(const Packer& packer, u32 epoch) const {
    return staging(me, me.regions.staged_tokens, epoch) +
           packer.manifests_offset(me, node_of(peer));
  }

  // Reads the peer's own counter, with one get in flight at a time. The peer need do nothing for
  // that, and is still there, since it has yet to receive this call.
  DEVICE void ask_for_credit(Kind kind, const CreditWords& credits, u32 calls) const {
    if (credits.answer == ASKED) return;
    u64 *given = credit_words(me.heap, kind, peer), *answer = given + 1;
    const u32 received = credits.answer / EPOCH_TICKS;
    if (credits.answer != 0 && received - calls <= SLOTS) {
      replace_flag(given, credits.given, received);
      return;
    }
    store_flag(answer, ASKED);
    release_fence();  // the mark must not land after the answer
    count_word(me);
    transport::get(me, me.peers[peer], answer, progress_counter(me.heap, kind, RECEIVE));
  }
};

}  // namespace ll_ep
