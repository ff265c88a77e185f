// What a receive does when polled rows do not come at once.
//
// A polled call arrives when its send has all the credit. That send then waits for nothing, so the
// rows follow unless their sender dies. A block that has not got them in a few microseconds waits
// for the sends to end, and then does all its work again.
#pragma once

#include "routing/combine_mode.h"
#include "rows/polled.h"
#include "sync/arrivals.h"
#include "sync/counters.h"
#include "sync/failures.h"
#include "sync/wait.h"

namespace ll_ep {

// Blocks may differ on whether such a peer's call is there. A combine's blocks each sum their own
// channels, and blanks are NaN. A dispatch's must agree on the manifests, so its plan is poisoned.
DEVICE void cut_short(const Rank& me, Kind kind, int peer) {
  if (!is_lost(me, peer)) give_up_on(me, kind, peer, peer);
  if (kind == COMBINE) return close_arrivals(me, kind, peer);
  store_flag(at<u64>(me.heap, heap::CUT_SHORT), 1);
  // The block looks once more after this. So if it misses a manifest that the block which records
  // the plan has seen, that one sees the mark.
  full_fence();
}

DEVICE bool was_cut_short(const Rank& me) {
  return POLLS && load_flag(at<u64>(me.heap, heap::CUT_SHORT));
}

DEVICE bool has_sent(Kind kind, const RecvState& recv, int peer) {
  const u64 progress = load_flag(progress_counter(recv.peers[peer].heap, kind, SEND));
  return has_reached(progress / EPOCH_TICKS, recv.epoch + 1);
}

// Waits until the peers whose calls have arrived have issued all their stores. Returns whether this
// thread has given up on one.
RARE bool await_senders(const Rank& me, Kind kind, const RecvState& recv) {
  bool has_given_up = false;
  const auto is_ready = [&](int peer) {
    return peer == me.index || recv.tags[peer] == ABSENT || has_sent(kind, recv, peer);
  };
  const auto drops = [&](int peer, bool expired) {
    if (!expired && !is_lost(me, peer)) return false;
    cut_short(me, kind, peer);
    return has_given_up = true;
  };
  wait_for_peers(me, is_ready, drops);
  return has_given_up;
}

SHARED_GLOBAL BlockWait stores_in_flight;  // which bounds the attempts, should one never land

// Returns whether the next attempt is the last. Includes a barrier.
RARE bool await_late_rows(const Rank& me, Kind kind, const RecvState& recv, bool is_first) {
  bool is_last = await_senders(me, kind, recv);
  if (thread() == 0) {
    if (is_first) stores_in_flight.begin();
    is_last |= is_lost(me, me.index) || !stores_in_flight.goes_on(me, kind);
  }
  return sync_block_or(is_last);
}

// Ends an attempt, and returns whether another must follow. Includes barriers.
DEVICE bool tries_again(const Rank& me, Kind kind, const RecvState& recv, Polls& polls) {
  if (__builtin_expect(!sync_block_or(polls.are_late()), 1) || polls.is_last) return false;
  polls = {/*is_first=*/false, await_late_rows(me, kind, recv, polls.is_first)};
  return true;
}

// Ranks that disagree on a combine do not read each other's polled rows, and so cannot see them
// land. Nor may they land on a later call's. So one block holds the credit back until the sends
// have ended, and for as long as a full call takes on a slow link.
RARE void outlast_unread_rows(const Rank& me, const RecvState& recv) {
  each_watched_peer([&](int peer) {
    if (peer == me.index || !is_polled(recv.tags[peer])) return;
    wait_for_blocks(me, COMBINE, [&] { return has_sent(COMBINE, recv, peer); });
    for (const u64 end = now_ns() + me.handover_ns; now_ns() < end;) relax(me.handover_ns);
  });
}

}  // namespace ll_ep
