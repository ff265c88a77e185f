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

// Called by all threads of a staging block, after a barrier.
DEVICE void end_pass(const Rank& me, Kind kind, int pass) {
  if (!HAS_PUT_PEERS || thread() != 0) return;
  device_release_fence();  // covers the stores of the whole block, by way of the barrier
  add_to_flag(&counters_of(me, kind, pass).staged, share_of(blocks()));
}

// Called by all threads of a posting block. It returns false if the block has left, which it may do
// only before it has posted anything. Includes a barrier.
DEVICE bool wait_for_pass(const Rank& me, Kind kind, int pass, bool may_leave) {
  PassCounters& counters = counters_of(me, kind, pass);
  if (thread() == 0) {
    const u64 earlier = load_flag(&counters.posted) / EPOCH_TICKS;
    wait_for_blocks([&] { return load_flag(&counters.staged) / EPOCH_TICKS > earlier; },
                    [&](u64 elapsed_ns) { return may_leave && hand_over(me, kind, elapsed_ns); });
    acquire_fence();  // makes the staged rows visible to the block, by way of the barrier
  }
  sync_block();
  if (has_left()) return false;
  if (thread() == 0) add_to_flag(&counters.posted, share_of(blocks()));
  return true;
}

}  // namespace ll_ep
