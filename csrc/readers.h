// Mapped peers read a combine input in place, so it may be refilled only once they have finished.
#pragma once

namespace ll_ep {

// A reader that has seen no eviction may go on reading for this long. That spares it another look.
constexpr u64 LEASE_NS = 200000;

DEVICE bool is_evicted(const Rank& me, int peer) {
  return load_flag(at<u64>(me.heap, heap::EVICTED_BY, peer)) != 0;
}

DEVICE void evict(const Rank& me, const Peer& remote) {
  u64* flag = at<u64>(remote.heap, heap::EVICTED_BY, me.index);
  if (load_flag(flag)) return;
  store_flag(flag, 1ull);
  full_fence();
  for (const u64 end = now_ns() + 10 * LEASE_NS; now_ns() < end;) relax(0);
}

// Waits until the mapped peers have received every combine that this rank has. A lost peer may
// still be about to read, so it is told first that what it finds cannot be trusted.
DEVICE void wait_for_readers(const Rank& me) {
  wait_for_peers(me, [&](int peer, bool expired) {
    const Peer remote = me.peers[peer];
    const Credits credits(me, COMBINE, peer);
    const u32 combines = epoch_of(me, COMBINE, RECEIVE);
    const bool lost = is_lost(me, peer);
    if (!is_mapped(remote) || (!lost && credits.cover(remote, COMBINE, combines))) return true;
    if (!lost && !expired) return false;
    if (!lost) give_up_on(me, COMBINE, peer, combines);
    evict(me, remote);
    return true;
  });
}

DEVICE void only_wait_for_readers(const Rank& me) {
  wait_for_earlier_kernels();
  if (block() == 0) wait_for_readers(me);
}

}  // namespace ll_ep
