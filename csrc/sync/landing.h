// Lets a dispatch's receive copy the rows that have landed while the rest are on the wire.
//
// The first chunk of a message has the manifests, and counts as its arrival. For the later ones a
// single block watches the signals and tells the others: if all watched, then on the relay route
// they would fill the link with their polls. The first block to ask gets that job.
#pragma once

#include "paths/path.h"
#include "sync/arrivals.h"
#include "sync/chunks.h"
#include "sync/failures.h"
#include "sync/signals.h"
#include "sync/wait.h"

namespace ll_ep {

// In shared memory. All threads of a block ask together, and each question includes barriers.
class Landing {
 public:
  // It only looks, in this rank's own heap, and so costs little if everything is there.
  DEVICE Chunks first(const Rank& me, const RecvState& recv) {
    bool is_partial = false;
    if (thread() == 0) {
      const u64 told = load_flag(news(me));
      base = (load_flag(progress_counter(me.heap, DISPATCH, RECEIVE)) / EPOCH_TICKS + 1) * STEPS;
      watches = has_lost = false;
      is_partial = told == base + CUT_SHORT;
    }
    each_watched_peer([&](int peer) {
      const u64 signal = load_flag(signal_word(me.heap, DISPATCH, peer, recv.epoch));
      is_partial |= recv.tags[peer] != ABSENT && missing_in(signal);
      acquire_fence();  // more may have landed since the arrival
    });
    return {0, sync_block_or(is_partial) ? 1u : CHUNKS};
  }

  DEVICE Chunks after(const Rank& me, const RecvState& recv, Chunks done) {
    sync_block();
    if (thread() == 0) {
      const u64 told = load_flag(news(me));
      watches |= told < base && replace_flag(news(me), told, base);
      landed = watches ? CHUNKS : listen(me, done.end);
    }
    sync_block();
    if (watches) watch(me, recv, done.end);
    return {done.end, landed};
  }

 private:
  static constexpr u32 STEPS = CUT_SHORT + 1;
  u64 base;  // of this call's news, which only grow: the number of chunks is added to it
  u32 landed;
  bool watches, has_lost;

  static DEVICE u64* news(const Rank& me) { return at<u64>(me.heap, heap::LANDED); }

  DEVICE u32 listen(const Rank& me, u32 done) const {
    u64 told;
    const auto has_news = [&] { return (told = load_flag(news(me))) > base + done; };
    if (!wait_for_blocks(me, DISPATCH, has_news)) return CUT_SHORT;
    acquire_fence();  // makes the rows visible to the block, by way of the next barrier
    return told - base;
  }

  DEVICE void watch(const Rank& me, const RecvState& recv, u32 done) {
    const auto is_ready = [&](int peer) {
      if (recv.tags[peer] == ABSENT || recv.peers[peer].path != PUT_PATH) return true;
      const u64 signal = RemotePath{PutPath{me, peer}}.dispatch_signal(recv.epoch);
      const u32 chunks = landed_chunks(signal, recv.epoch);
      if (chunks <= done) return false;
      acquire_fence();  // the same, and by way of the news to the other blocks
      shared_min(&landed, chunks);
      return true;
    };
    const auto drops = [&](int peer, bool expired) {
      if (expired && !is_lost(me, peer)) give_up_on(me, DISPATCH, peer, peer);
      if (!is_lost(me, peer)) return false;
      return has_lost = true;
    };
    wait_for_peers(me, is_ready, drops);
    sync_block();
    if (thread() == 0) {
      if (landed == CHUNKS && has_lost) landed = CUT_SHORT;
      device_release_fence();
      store_flag(news(me), base + landed);
    }
    sync_block();
  }
};

}  // namespace ll_ep
