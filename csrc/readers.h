// Mapped peers read a combine input in place, so it may be refilled only once they have finished.
#pragma once

namespace ll_ep {

// Waits until the mapped peers have received every combine that this rank has. A lost peer may
// still be about to read, so it is told first that what it finds cannot be trusted.
DEVICE void await_readers(const Rank& me) {
  wait_for_peers(me, [&](int peer, bool expired) {
    const Peer link = me.peers[peer];
    const Receipts receipts(me, COMBINE, peer);
    const u32 combines = epoch_of(me, COMBINE, RECEIVE);
    const bool lost = is_lost(me, peer);
    if (!is_mapped(link) || (!lost && receipts.cover(link, COMBINE, combines))) return true;
    if (!lost && !expired) return false;
    if (!lost) give_up_on(me, COMBINE, peer, combines);
    notify(me, link, at<u64>(me.heap, heap::EVICTED_BY, me.index), 1);
    full_fence();  // before any store of the experts that run next
    return true;
  });
}

// Asked after reading a peer's input: whether it may have been refilled meanwhile.
DEVICE bool is_evicted(const Rank& me, int peer) {
  acquire_fence();
  return load_flag(at<u64>(me.heap, heap::EVICTED_BY, peer)) != 0;
}

DEVICE void only_await_readers(const Rank& me) {
  await_earlier_kernels();
  if (block() == 0) await_readers(me);
}

}  // namespace ll_ep
