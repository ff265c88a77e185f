// The one wait, which is bounded, and what happens when it runs out.
#pragma once

namespace ll_ep {

constexpr u64 CHORE_PERIOD_NS = 1000000;  // chores read host memory, too slow for every poll
constexpr u64 BEATS_PER_TIMEOUT = 8;
constexpr u64 MAX_TIMEOUTS = 4;  // heartbeats cannot prolong a wait past this

// The last threads of a block watch the peers, as the first ones are the first to get rows.
constexpr int WATCHED = ceil_div(WORLD, LEAST_THREADS);
DEVICE int watched_peer(int i) { return (i + 1) * threads() - 1 - thread(); }

template <class Visit>
DEVICE void each_watched_peer(Visit visit) {
  for (int i = 0; i < WATCHED; ++i) {
    if (watched_peer(i) < WORLD) visit(watched_peer(i));
  }
}

// A lost peer has timed out or was masked. It is never awaited, written to or signalled again.
DEVICE bool is_lost(const Rank& me, int peer) {
  return load_flag(at<u64>(me.heap, heap::LOST, peer)) != 0;
}

// Sets a word of a peer's heap, named by its place in this rank's own.
DEVICE void notify(const Rank& me, const Peer& peer, u64* word, u64 value) {
  if (is_mapped(peer)) {
    store_flag((u64*)(peer.heap + ((u8*)word - me.heap)), value);
  } else {
    transport::signal(me, peer, word, value);
  }
}

DEVICE void notify_all(const Rank& me, Region region, u64 value) {
  ROLLED
  for (int peer = 0; peer < WORLD; ++peer) {
    if (peer == me.index || is_lost(me, peer)) continue;
    notify(me, me.peers[peer], at<u64>(me.heap, region, me.index), value);
  }
}

// Loses a peer, noting how many combines had ended by then. Without masking that is an error, and
// this rank may stop. It tells the others whose fault that is, so that they do not blame it.
DEVICE void give_up_on(const Rank& me, Kind kind, int peer, u32 combines) {
  store_flag(at<u64>(me.heap, heap::LOST, peer), 1ull << 32 | combines);
  if (MASKING) return;
  const u64 blamed = load_flag(at<u64>(me.heap, heap::BLAMES, peer));
  const u64 culprit = blamed ? blamed - 1 : peer;
  u64* phase = at<u64>(me.status, status::TIMEOUT_PHASE);
  if (load_flag(phase) == 0) store_flag(phase, u64(kind) + 1);
  release_fence();
  store_flag(at<u64>(me.status, status::TIMED_OUT, culprit), 1ull);
  alert_host(me);
  notify_all(me, heap::BLAMES, culprit + 1);
}

// What one thread knows of a peer that keeps it waiting. Times count from the start of the wait.
struct PeerWait {
  bool waiting, expired;
  u64 beat, heard_ns;

  // A peer that is itself waiting sends heartbeats, and each one restarts its clock.
  DEVICE void review(const Rank& me, int peer, u64 waited_ns, u64 timeout_ns) {
    const u64 latest = load_flag(at<u64>(me.heap, heap::HEARTBEATS, peer));
    if (latest != beat) beat = latest, heard_ns = waited_ns;
    const bool has_failed = load_flag(at<u64>(me.heap, heap::BLAMES, peer)) != 0;
    const u64 deadline_ns = heard_ns + (has_failed ? timeout_ns / 2 : timeout_ns);
    expired = waited_ns >= lesser(greater(deadline_ns, timeout_ns), MAX_TIMEOUTS * timeout_ns);
  }
};

template <class Poll>
DEVICE void keep_polling(const Rank& me, PeerWait (&waits)[WATCHED], int waiting, Poll poll) {
  const u64 start_ns = now_ns();
  for (u64 chores_ns = 0, beat_ns = 0; waiting > 0;) {
    const u64 waited_ns = greater(now_ns(), start_ns) - start_ns;
    relax(waited_ns);
    transport::progress(me);
    if (waited_ns >= chores_ns + CHORE_PERIOD_NS) {
      chores_ns = waited_ns;
      // The host lowers the timeout to cut waits short.
      const u64 timeout_ns = interrupted() ? 0 : load_flag(at<u64>(me.status, status::TIMEOUT_NS));
      if (waited_ns >= beat_ns + timeout_ns / BEATS_PER_TIMEOUT) {
        beat_ns = waited_ns;
        notify_all(me, heap::HEARTBEATS, start_ns + waited_ns);
      }
      for (int i = 0; i < WATCHED; ++i) {
        if (waits[i].waiting) waits[i].review(me, watched_peer(i), waited_ns, timeout_ns);
      }
    }
    for (int i = 0; i < WATCHED; ++i) {
      if (!waits[i].waiting || !poll(watched_peer(i), waits[i].expired)) continue;
      waits[i].waiting = false, --waiting;
      if (block() == 0) add_to_flag(at<u64>(me.heap, heap::WAITED_NS, watched_peer(i)), waited_ns);
    }
  }
}

// Calls poll(peer, expired) until it has returned true for each peer that this thread watches.
template <class Poll>
DEVICE void wait_for_peers(const Rank& me, Poll poll) {
  PeerWait waits[WATCHED] = {};
  int waiting = 0;
  for (int i = 0; i < WATCHED; ++i) {
    waits[i].waiting = watched_peer(i) < WORLD && !poll(watched_peer(i), false);
    waiting += waits[i].waiting;
  }
  if (__builtin_expect(waiting > 0, 0)) keep_polling(me, waits, waiting, poll);
}

}  // namespace ll_ep
