// Follows a dispatch that repeats the routing of another. Its caller reads the rows by the earlier
// one's places and may never combine them, so nothing else would show that they are wrong.
#pragma once

#include "platform/grid.h"
#include "routing/manifest.h"
#include "sync/failures.h"
#include "sync/handover.h"

namespace ll_ep {

DEVICE bool has_missed(u8* plan, int peer) {
  return *at<u32>(plan, plan::FIRST_PLACES, BY_ENTRY, peer) == ABSENT;
}

// Makes all rows NaN if the dispatch is spoilt, or has not heard from the same ranks as its origin.
DEVICE void dispatch_check_repeat(const Rank& me, const RepeatCheck& args) {
  constexpr u8 NAN_BYTE = 0xff;  // in every floating-point type that rows can have
  begin_kernel();
  wait_for_earlier_kernels();
  let_next_kernel_start();

  bool is_void = *at<u32>(args.last, plan::POISONED);
  for (int peer = thread(); peer < WORLD; peer += threads()) {
    const bool was_missed = has_missed(args.origin, peer);
    if (has_missed(args.first, peer) == was_missed && has_missed(args.last, peer) == was_missed)
      continue;
    if (block() == 0) report(me, status::REFUSED, peer, PEERS_CHANGED);
    is_void = true;
  }
  if (!sync_block_or(is_void)) return;
  for (u64 i = block() * threads() + thread(); i < args.bytes; i += grid_threads()) {
    args.x[i] = NAN_BYTE;
  }
}

}  // namespace ll_ep
