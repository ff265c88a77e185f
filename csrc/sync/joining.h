// A node's ranks decide, call by call, whether they join their outputs in sums for the whole node.
//
// That takes all of their sends, and a send must not depend on a peer's. So each rank waits for the
// others only for a while. Once one has lost patience, all put their own sums instead, which the
// tree makes into the same bits. The first proposal to reach the node's word is the verdict.
#pragma once

#include "routing/combine_mode.h"
#include "routing/nodes.h"
#include "sync/counters.h"
#include "sync/failures.h"

namespace ll_ep {

// For the combine that this rank has just sent. All lanes of a wave ask together.
struct Joining {
  const Rank& me;
  u64 call;  // counts from 1, and unlike an epoch does not wrap around
  u64 seen;  // in the node's word: twice the last call that was decided, plus 1 if it was joined

  // A word for each slot, in the heap of the node's first rank.
  static DEVICE u64* verdicts(const Rank& me) {
    return at<u64>(me.peers[first_rank(node_of(me.index))].heap, heap::VERDICTS);
  }

  // `earlier` may have been loaded at any time.
  static DEVICE Joining of(const Rank& me, const SlotPair& earlier) {
    const u64 call = load_flag(progress_counter(me.heap, COMBINE, SEND)) / EPOCH_TICKS;
    return {me, call, earlier.of(call - 1)};
  }

  DEVICE u32 epoch() const { return call - 1; }

  // Whether the node's outputs can be read, and may be joined. A barrier must follow.
  DEVICE bool wait(u32 own_tag, u64 patience_ns) {
    if (wave_or(seen == 2 * call)) return false;
    // A rank that has lost a peer sends without its credit, so the word may still be in use.
    if (!all_offer(own_tag, patience_ns) && (has_lost_any(me) || !propose(false))) return false;
    acquire_fence();  // makes them visible to the block, by way of the next barrier
    return true;
  }

  // Returns the verdict.
  DEVICE bool propose(bool joins) {
    if (lane() == 0) {
      u64* word = verdicts(me) + slot_of(epoch());
      release_fence();  // a rank that learns of the outputs from this word may read them
      ROLLED
      while (seen / 2 < call) replace_flag(word, seen, 2 * call + joins), seen = load_flag(word);
    }
    const bool is_joined = wave_or(lane() == 0 && seen == 2 * call + 1);
    sync_wave();  // the other lanes' fences come after this one's load
    return is_joined;
  }

 private:
  // Whether each rank's combine arrives in time, is like this one, and offers its outputs.
  DEVICE bool all_offer(u32 own_tag, u64 patience_ns) const {
    constexpr u32 ABSENTEE = 1, OBJECTOR = 2;
    const int node = node_of(me.index);
    ROLLED
    for (const u64 start_ns = now_ns();;) {
      u32 found = 0;
      for (int i = lane(); i < ranks_in(node); i += WAVE) {
        const u64 word =
            load_flag(arrival_counter(me.heap, COMBINE, first_rank(node) + i, epoch()));
        const bool offers = is_joint(tag_in(word)) && !are_unlike(tag_in(word), own_tag);
        found |= count_in(word) != count_after(epoch()) ? ABSENTEE : offers ? 0 : OBJECTOR;
      }
      found = wave_or(found);
      if (found != ABSENTEE) return found == 0;
      const u64 waited_ns = greater(now_ns(), start_ns) - start_ns;
      if (wave_or(waited_ns >= patience_ns)) return false;
      relax(waited_ns);
    }
  }
};

}  // namespace ll_ep
