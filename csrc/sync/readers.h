// Mapped peers read a combine input in place, so it may be refilled only once they have finished.
//
// A reader that has timed out may still be about to read. Its owner then evicts it: it marks the
// reader's heap, and waits until any reader that has missed the mark must look again.
#pragma once

#include "paths/path.h"
#include "sync/counters.h"
#include "sync/failures.h"
#include "sync/handover.h"
#include "sync/held_slots.h"
#include "sync/wait.h"

namespace ll_ep {

// A reader that has seen no mark may go on reading for this long. That spares it a second look.
constexpr u64 LEASE_NS = 200000;

DEVICE bool is_evicted_by(const Rank& me, int peer) {
  return load_flag(at<u64>(me.heap, heap::EVICTED_BY, peer)) != 0;
}

DEVICE void evict(const Rank& me, u8* readers_heap) {
  u64* mark = at<u64>(readers_heap, heap::EVICTED_BY, me.index);
  if (load_flag(mark)) return;
  store_flag(mark, 1);
  full_fence();  // the mark must be visible before the leases begin to run out
  for (const u64 end = now_ns() + 10 * LEASE_NS; now_ns() < end;) relax(0);
}

// Waits until the mapped peers have received every combine that this rank has. One block does so.
RARE void wait_for_readers(const Rank& me) {
  const auto has_finished = [&](int peer) {
    const MappedPath path{me, peer, me.peers[peer].heap};
    const bool can_read = shares_memory(me, peer, me.peers[peer]);
    const CreditWords credits(credit_words(me.heap, COMBINE, peer));
    const u32 combines = epoch_of(me, COMBINE, RECEIVE);
    if (can_read && (is_lost(me, peer) || !path.has_received(COMBINE, credits, combines)))
      return false;
    acquire_fence();  // the refill must not overtake the peer's reads
    return true;
  };
  const auto evicts = [&](int peer, bool expired) {
    const bool lost = is_lost(me, peer);
    if (!lost && !expired) return false;
    if (!lost) give_up_on(me, COMBINE, peer, peer);
    evict(me, me.peers[peer].heap);
    return true;
  };
  wait_for_peers(me, has_finished, evicts);
}

DEVICE void only_wait_for_readers(const Rank& me, const AwaitReaders& args) {
  begin_kernel();
  wait_for_earlier_kernels();
  if (thread() == 0) mark_input(me, args.slot);
  wait_for_readers(me);
  sync_block();
  let_next_kernel_start();
}

// A block's leases on the combine inputs of its peers, in shared memory.
struct Leases {
  u64 ends_ns[WORLD];

  // Done from the middle of the block on, whose size is a power of two, while its last threads wait
  // for the peers. A barrier must follow.
  DEVICE void take(const Rank& me) {
    for (int peer = thread() ^ bookkeeping_thread(); peer < WORLD; peer += threads()) {
      const u64 start_ns = now_ns();
      ends_ns[peer] = is_evicted_by(me, peer) ? 0 : start_ns + LEASE_NS;
    }
  }

  // Whether an input for which was_read(peer) holds may have been refilled meanwhile. Asked by the
  // whole block once it has read.
  template <class WasRead>
  DEVICE bool were_broken(const Rank& me, WasRead was_read) const {
    bool broken = false;
    sync_block();
    each_watched_peer([&](int peer) {
      if (now_ns() < ends_ns[peer]) return;
      acquire_fence();  // the second look must come after the reads
      if (!was_read(peer) || !is_evicted_by(me, peer)) return;
      if (!is_lost(me, peer)) give_up_on(me, COMBINE, peer, peer);
      broken = true;
    });
    return sync_block_or(broken);
  }
};

}  // namespace ll_ep
