// The handshake of a receive: it waits for the arrivals, reads, and returns the credit.
#pragma once

#include "paths/path.h"
#include "sync/counters.h"
#include "sync/failures.h"
#include "sync/wait.h"

namespace ll_ep {

// A block's view of a receive, in shared memory.
struct RecvState {
  u32 epoch;
  u32 tags[WORLD];  // ABSENT for a peer that is lost
  Peer peers[WORLD];

  DEVICE void note(int index, const Peer& peer, u32 call_epoch, u32 tag) {
    if (index == 0) epoch = call_epoch;
    tags[index] = tag;
    copy_peer(peers[index], peer);
  }
};

// Whether a peer's call will never arrive. If the peer is lost or has expired, this sees to that.
DEVICE bool rule_out_arrival(const Rank& me, Kind kind, int peer, u32 epoch, bool expired) {
  u64* counter = arrival_counter(me.heap, kind, peer, epoch);
  const u64 word = load_flag(counter);
  if (!(word & CLOSED)) {
    if (count_in(word) == count_after(epoch) || !(expired || is_lost(me, peer))) return false;
    if (!replace_flag(counter, word, word | CLOSED)) return false;  // it has just changed
    if (!is_lost(me, peer)) give_up_on(me, kind, peer, epoch_of(me, COMBINE, RECEIVE));
    close_arrivals(me, kind, peer);
  }
  // A peer that was unmasked after it had missed calls is out of step, so it is masked again.
  if (MASKING && !is_lost(me, peer)) give_up_on(me, kind, peer, 0);
  return true;
}

// Waits until it can call either arrived(peer, epoch, tag) or absent(peer, epoch) for each peer.
// A barrier and stays_after_wait() must follow.
template <class Arrived, class Absent>
DEVICE void wait_for_arrivals(const Rank& me, Kind kind, RecvState& recv, Arrived arrived,
                              Absent absent) {
  const auto is_ready = [&](int index) {
    Peer peer;
    copy_peer(peer, me.peers[index]);
    with_path(me, index, peer, [&](auto path) { path.collect_arrival(kind); });
    const u32 epoch = epoch_of(me, kind, RECEIVE);
    const u64 word = SlotPair(arrival_counter(me.heap, kind, index, 0)).of(epoch);
    if (count_in(word) != count_after(epoch)) return false;
    acquire_fence();  // makes the peer's rows visible to the block, by way of the next barrier
    recv.note(index, peer, epoch, tag_in(word));
    arrived(index, epoch, tag_in(word));
    return true;
  };
  wait_as_grid(me, kind, is_ready, [&](int index, bool expired) {
    const u32 epoch = epoch_of(me, kind, RECEIVE);
    if (!rule_out_arrival(me, kind, index, epoch, expired)) return false;
    recv.note(index, me.peers[index], epoch, ABSENT);
    absent(index, epoch);
    return true;
  });
}

// Ends a receive. Once all blocks have been here, the slot is free.
//
// PTX's memory model asks for a release fence here. It would wait for the stores of the result, at
// 0.4 us a call, though only the loads from the slot need to be ordered. Those have completed: each
// value was stored, or has decided a branch, before the barrier. An asynchronous load would break
// that, so tests/test_ptx.py allows none.
DEVICE void return_credit(const Rank& me, Kind kind, const RecvState& recv) {
  const u64 share = share_of(blocks());
  sync_block();
  if (wave() != waves() - 1) return;
  u64* progress = progress_counter(me.heap, kind, RECEIVE);
  if constexpr (!HAS_PUT_PEERS) {
    if (lane() == 0) add_to_flag(progress, share);
  } else if (wave_or(lane() == 0 && (fetch_add_flag(progress, share) + share) % EPOCH_TICKS == 0)) {
    for (int peer = lane(); peer < WORLD; peer += WAVE) {  // the last block tells the peers
      if (recv.tags[peer] == ABSENT) continue;
      with_path(me, peer, recv.peers[peer],
                [&](auto path) { path.return_credit(kind, recv.epoch); });
    }
  }
}

}  // namespace ll_ep
