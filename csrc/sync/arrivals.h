// The handshake of a receive: it waits for the arrivals, reads, and returns the credit.
#pragma once

#include "paths/path.h"
#include "platform/data.h"
#include "sync/counters.h"
#include "sync/failures.h"
#include "sync/signals.h"
#include "sync/wait.h"

namespace ll_ep {

// A block's view of a receive, in shared memory.
struct RecvState {
  u32 epoch;
  u32 tags[WORLD];  // ABSENT for a peer that is lost
  Peer peers[WORLD];

  DEVICE void note(int index, const Peer& peer, u32 tag) {
    tags[index] = tag;
    copy_peer(peers[index], peer);
  }
};

DEVICE int awaited_rank(const Rank& me, Kind kind, int peer, u32 epoch) {
  return with_path(me, peer, me.peers[peer],
                   [&](auto path) { return path.awaited_rank(kind, epoch); });
}

// The epoch of the running call, and a peer's arrival counter for it. A put has arrived once so
// many of its `chunks` have landed.
struct Arrival {
  u32 epoch;
  u64 word;

  // All loads come first, so that they are in flight together.
  static DEVICE Arrival poll(const Rank& me, Kind kind, int index, const Peer& peer, u32 chunks) {
    const u32 epoch = epoch_of(me, kind, RECEIVE);
    const SlotPair counters(arrival_counter(me.heap, kind, index, 0));
    if constexpr (!HAS_PUT_PEERS) return {epoch, counters.of(epoch)};
    const RemotePath::Signals signals(me, kind, index);
    const auto collect = [&](auto path) {
      return path.collect_arrival(kind, epoch, counters.of(epoch), signals.of(epoch), chunks);
    };
    return {epoch, with_path(me, index, peer, collect)};
  }
};

// Closes a counter that was found incomplete, unless the call arrives after all.
DEVICE bool close_counter(const Rank& me, Kind kind, int peer, u64* counter, u64 word, u32 chunks) {
  if (is_put_peer(me, peer)) {  // other blocks may have gone on with its signal alone
    if (!replace_flag(counter, word, word | DOUBTED)) return false;
    full_fence();  // the signal must be read after the doubt is known
    word |= DOUBTED;
    const auto [epoch, latest] = Arrival::poll(me, kind, peer, me.peers[peer], chunks);
    if (count_in(latest) == count_after(epoch)) return false;
  }
  return replace_flag(counter, word, word | CLOSED);
}

// Whether a peer's call will never arrive. If the peer is lost or has expired, this sees to that.
RARE bool rule_out_arrival(const Rank& me, Kind kind, int peer, u32 epoch, bool expired,
                           u32 chunks) {
  u64* counter = arrival_counter(me.heap, kind, peer, epoch);
  const u64 word = load_flag(counter);
  if (!(word & CLOSED)) {
    if (count_in(word) == count_after(epoch) || !(expired || is_lost(me, peer))) return false;
    if (!close_counter(me, kind, peer, counter, word, chunks)) return false;  // it has just changed
    if (!is_lost(me, peer)) give_up_on(me, kind, peer, awaited_rank(me, kind, peer, epoch));
    close_arrivals(me, kind, peer);
  }
  // A peer that was unmasked after it had missed calls is out of step, so it is masked again.
  if (MASKING && !is_lost(me, peer)) give_up_on(me, kind, peer, peer);
  return true;
}

// For a receive that has other loads to wait for before its first poll.
DEVICE void prefetch_arrivals(const Rank& me, Kind kind) {
  each_watched_peer([&](int peer) {
    prefetch((const u8*)progress_counter(me.heap, kind, RECEIVE));
    prefetch((const u8*)arrival_counter(me.heap, kind, peer, 0));
    prefetch((const u8*)(me.peers + peer));
  });
}

// Waits until it can call either arrived(peer, epoch, tag) or absent(peer, epoch) for each peer. A
// receive that needs nothing of this rank's send gives the tag that would have come. One that asks
// for fewer than all `chunks` must await the rest itself. A barrier and stays_after_wait() must
// follow.
//
// A mapped peer's call has one signal. With four, a receive would end 5 us sooner after a slow
// sender's last store, but a round trip on an H100 would take 7 us longer.
template <class Arrived, class Absent>
DEVICE void wait_for_arrivals(const Rank& me, Kind kind, RecvState& recv, Arrived arrived,
                              Absent absent, u32 own_tag = ABSENT, u32 chunks = CHUNKS) {
  const auto is_ready = [&](int index) {
    Peer peer;
    copy_peer(peer, me.peers[index]);
    const auto [epoch, word] = Arrival::poll(me, kind, index, peer, chunks);
    const bool is_known = own_tag != ABSENT && index == me.index;
    if (!is_known && count_in(word) != count_after(epoch)) return false;
    const u32 tag = is_known ? own_tag : tag_in(word);
    acquire_fence();  // makes the peer's rows visible to the block, by way of the next barrier
    if (index == 0) recv.epoch = epoch;
    recv.note(index, peer, tag);
    arrived(index, epoch, tag);
    return true;
  };
  const auto drops = [&](int index, bool expired) {
    const u32 epoch = epoch_of(me, kind, RECEIVE);
    // This rank's send may still be waiting for credit, and has a deadline of its own.
    const bool is_sending = is_whole_call() && index == me.index;
    if (!rule_out_arrival(me, kind, index, epoch, expired && !is_sending, chunks)) return false;
    if (index == 0) recv.epoch = epoch;
    recv.note(index, me.peers[index], ABSENT);
    absent(index, epoch);
    return true;
  };
  const auto awaits = [&me, kind](int index) {
    return HAS_PUT_PEERS ? awaited_rank(me, kind, index, epoch_of(me, kind, RECEIVE)) : index;
  };
  wait_as_grid(me, kind, is_ready, drops, awaits);
}

// Ends a receive. Once all blocks have been here, the slot is free.
//
// PTX's memory model asks for a release fence here. It would wait for the stores of the result, at
// 0.4 us a call, though only the loads from the slot need to be ordered. Those have completed: each
// value was stored, or has decided a branch, before the barrier. An asynchronous load would break
// that, so tests/csrc/test_ptx.py allows none.
DEVICE void return_credit(const Rank& me, Kind kind) {
  const u64 share = share_of(blocks());
  sync_block();
  if (wave() == waves() - 1 && lane() == 0)
    add_to_flag(progress_counter(me.heap, kind, RECEIVE), share);
}

}  // namespace ll_ep
