// How the blocks that stage a send's rows tell those that post them; see kernels/post.h.
//
// A large combine is staged in two passes, so that the NIC has the head of its rows to send while
// the rest are stored. Every other send has only the last pass.
#pragma once

#include "sync/counters.h"
#include "sync/handover.h"
#include "sync/wait.h"

namespace ll_ep {

enum Pass { HEAD_PASS, LAST_PASS };

// Each block of either kind adds its share to its own counter, once for each such pass.
struct PassCounters {
  u64 staged, posted;
};

DEVICE PassCounters& counters_of(const Rank& me, Kind kind, int pass) {
  return *at<PassCounters>(me.heap, heap::PASSES, kind, pass);
}

// Called by all threads of a staging block, before it signals its mapped peers: their fences take
// longer, and would hold this one up. Includes a barrier.
DEVICE void end_pass(const Rank& me, Kind kind, Pass pass) {
  if (!HAS_PUT_PEERS) return;
  sync_block();
  if (thread() != 0) return;
  device_release_fence();  // covers the stores of the whole block, by way of the barrier
  add_to_flag(&counters_of(me, kind, pass).staged, share_of(blocks()));
}

// The same for a combine's head. Posting it takes about twice as long while the other rows keep the
// memory busy, so they wait for that. They do so only briefly, as the posters may not have started.
DEVICE void end_head_pass(const Rank& me) {
  constexpr u64 PATIENCE_NS = 8000;
  const u64* posted = &counters_of(me, COMBINE, HEAD_PASS).posted;
  const u64 earlier = thread() == 0 ? load_flag(posted) / EPOCH_TICKS : 0;
  end_pass(me, COMBINE, HEAD_PASS);
  if (thread() == 0) {
    const u64 end_ns = now_ns() + PATIENCE_NS;
    ROLLED
    while (load_flag(posted) / EPOCH_TICKS <= earlier && now_ns() < end_ns) continue;
  }
  sync_block();
}

// Called by all threads of a posting block. It returns false if the block is to post no more. It
// may leave its work to another only before it has posted anything. Includes a barrier.
DEVICE bool wait_for_pass(const Rank& me, Kind kind, int pass, bool may_leave) {
  const PassCounters& counters = counters_of(me, kind, pass);
  bool stops = false;
  if (thread() == 0) {
    const u64 earlier = load_flag(&counters.posted) / EPOCH_TICKS;
    stops = !wait_for_blocks(
        me, kind, [&] { return load_flag(&counters.staged) / EPOCH_TICKS > earlier; },
        [&](u64 elapsed_ns) { return may_leave && hand_over(me, kind, elapsed_ns); });
    acquire_fence();  // makes the staged rows visible to the block, by way of the barrier
  }
  return !sync_block_or(stops);
}

DEVICE void note_posted(const Rank& me, Kind kind, int pass) {
  sync_block();
  if (thread() == 0) add_to_flag(&counters_of(me, kind, pass).posted, share_of(blocks()));
}

}  // namespace ll_ep
