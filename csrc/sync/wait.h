// The one wait for peers, which is bounded, and the wait for other blocks of the same kernel.
#pragma once

#include "platform/grid.h"
#include "sync/failures.h"
#include "sync/handover.h"
#include "sync/masks.h"
#include "sync/probes.h"
#include "transport/transport.h"

namespace ll_ep {

constexpr u64 CHORE_PERIOD_NS = 1000000;  // chores read host memory, too slow for every poll
constexpr int QUICK_LOOKS = 8;            // a few microseconds, which are not counted as waiting
constexpr u64 BEATS_PER_TIMEOUT = 8;
constexpr u64 MAX_TIMEOUTS = 4;  // heartbeats cannot prolong a wait past this

// Each peer is watched by one thread of each block. These are the block's last threads, since the
// first ones are the first to get rows.
constexpr int WATCHED = ceil_div(WORLD, MIN_THREADS);  // by one thread
DEVICE int watched_peer(int i) { return (i + 1) * threads() - 1 - thread(); }

template <class Visit>
DEVICE void each_watched_peer(Visit visit) {
  for (int i = 0; i < WATCHED; ++i) {
    if (watched_peer(i) < WORLD) visit(watched_peer(i));
  }
}

// A barrier for those threads, which all others must reach too.
DEVICE void sync_watchers() { WORLD > WAVE ? sync_block() : sync_wave(); }

// The time that a wait has lasted while this rank was running. If the whole job is paused, the
// peers have had no time either, so a gap between two chores counts for one heartbeat at most.
struct WaitClock {
  u64 waited_ns, last_chore_ns, last_beat_ns;

  // Returns whether a heartbeat is due.
  DEVICE bool advance(u64 elapsed_ns, u64 timeout_ns) {
    const u64 beat_period_ns = timeout_ns / BEATS_PER_TIMEOUT;
    waited_ns += lesser(elapsed_ns - last_chore_ns, beat_period_ns + CHORE_PERIOD_NS);
    last_chore_ns = elapsed_ns;
    if (waited_ns < last_beat_ns + beat_period_ns) return false;
    last_beat_ns = waited_ns;
    return true;
  }
};

// What one thread knows of a peer that keeps it waiting.
struct PeerWait {
  int awaited;  // whose heartbeats count, or NOBODY once the wait for this peer is over
  bool expired;
  u64 heartbeat, heard_ns;

  // A peer that is itself waiting sends heartbeats, and each one moves its deadline.
  DEVICE void review(const Rank& me, u64 waited_ns, u64 timeout_ns) {
    const u64 latest = load_flag(at<u64>(me.heap, heap::HEARTBEATS, awaited));
    if (latest != heartbeat) heartbeat = latest, heard_ns = waited_ns;
    // One that has failed may yet send what its host has enqueued, but then stops.
    const u64 blamed = load_flag(at<u64>(me.heap, heap::BLAMES, awaited));
    if (blamed) set_deadline(me, blamed - 1, timeout_ns / GRACES_PER_TIMEOUT);
    expired = (MASKING && has_dropped_this_rank(me, awaited)) || is_overdue(me) ||
              waited_ns >= lesser(heard_ns + timeout_ns, MAX_TIMEOUTS * timeout_ns);
  }
};

// Many threads may be waiting, but only one sends each heartbeat. Put peers fetch it themselves.
DEVICE void send_heartbeat(const Rank& me, u64 timeout_ns) {
  u64* latest = at<u64>(me.heap, heap::HEARTBEATS, me.index);
  const u64 latest_ns = load_flag(latest), time_ns = now_ns();
  if (time_ns - latest_ns < timeout_ns / BEATS_PER_TIMEOUT / 2) return;
  if (!replace_flag(latest, latest_ns, time_ns)) return;
  notify_all(me, heap::HEARTBEATS, time_ns,
             [&](int peer) { return is_put_peer(me, peer) || is_lost(me, peer); });
}

DEVICE void count_waiting(const Rank& me, int peer, u64 nanoseconds) {
  if (block() != 0 || peer == me.index) return;
  add_to_flag(at<u64>(me.heap, heap::WAITED_NS, peer), nanoseconds);
}

// This is no template, so that one copy serves all waits of a kernel and the kernel stays short.
RARE void do_chores(const Rank& me, PeerWait (&waits)[WATCHED], WaitClock& clock, u64 elapsed_ns) {
  // The host lowers the timeout to cut waits short.
  const u64 timeout_ns = interrupted() ? 0 : load_flag(at<u64>(me.status, status::TIMEOUT_NS));
  for (int i = 0; i < WATCHED; ++i) {  // so that the host can see a stall while it lasts
    if (waits[i].awaited == NOBODY) continue;
    count_waiting(me, watched_peer(i), elapsed_ns - clock.last_chore_ns);
  }
  if (clock.advance(elapsed_ns, timeout_ns)) send_heartbeat(me, timeout_ns);
  for (PeerWait& wait : waits) {
    if (wait.awaited == NOBODY) continue;
    wait.review(me, clock.waited_ns, timeout_ns);
    if (!HAS_PUT_PEERS || wait.expired) continue;
    const u64 beat_period_ns = timeout_ns / BEATS_PER_TIMEOUT;
    wait.expired = probe_while_waiting(me, wait.awaited, clock.waited_ns, beat_period_ns);
  }
}

struct NeverLeaves {
  DEVICE bool operator()(u64) const { return false; }
};

struct AwaitsPeerItself {
  DEVICE int operator()(int peer) const { return peer; }
};

// A wait for peers is given as four functions:
//   is_ready(peer)         Looks once. If the peer is ready, it takes note of that.
//   drops(peer, expired)   Asked otherwise, at first and after each round of chores. If the peer is
//                          lost or has expired, it takes note.
//   leaves(elapsed_ns)     Whether this block gives its work to another.
//   awaits(peer)           The rank whose heartbeats count for a peer.
template <class IsReady, class Drops, class Leaves, class Awaits>
DEVICE void keep_polling(const Rank& me, bool (&is_due)[WATCHED], int due, IsReady is_ready,
                         Drops drops, Leaves leaves, Awaits awaits) {
  const u64 start_ns = now_ns();
  PeerWait waits[WATCHED] = {};
  WaitClock clock = {};
  bool may_drop = true;
  for (u64 elapsed_ns = 0, chores_ns = CHORE_PERIOD_NS;;) {
    for (int i = 0; i < WATCHED; ++i) {
      const int peer = watched_peer(i);
      if (!is_due[i]) continue;
      if (!is_ready(peer) && !(may_drop && drops(peer, waits[i].expired))) continue;
      is_due[i] = false, --due;
      count_waiting(me, peer, elapsed_ns - clock.last_chore_ns);
    }
    if (due == 0) return;
    relax(elapsed_ns);
    transport::progress(me);
    elapsed_ns = greater(now_ns(), start_ns + elapsed_ns) - start_ns;
    may_drop = elapsed_ns >= chores_ns;
    if (!may_drop) continue;
    if (leaves(elapsed_ns)) return;
    for (int i = 0; i < WATCHED; ++i)
      waits[i].awaited = is_due[i] ? awaits(watched_peer(i)) : NOBODY;
    do_chores(me, waits, clock, elapsed_ns);
    chores_ns = elapsed_ns + CHORE_PERIOD_NS;
  }
}

// Waits for each peer that this thread watches. The first looks stand apart from the loop with its
// clocks and chores: a kernel is over so soon that it pays for every instruction.
template <class IsReady, class Drops, class Leaves = NeverLeaves, class Awaits = AwaitsPeerItself>
DEVICE void wait_for_peers(const Rank& me, IsReady is_ready, Drops drops, Leaves leaves = {},
                           Awaits awaits = {}) {
  bool is_due[WATCHED] = {};
  int due = 0;
  for (int i = 0; i < WATCHED; ++i) {
    is_due[i] = watched_peer(i) < WORLD;
    ROLLED
    for (int look = 0; is_due[i] && look < QUICK_LOOKS; ++look)
      is_due[i] = !is_ready(watched_peer(i));
    due += is_due[i];
  }
  if (__builtin_expect(due > 0, 0)) keep_polling(me, is_due, due, is_ready, drops, leaves, awaits);
}

// A wait of all blocks of a grid. A barrier and stays_after_wait() must follow.
template <class IsReady, class Drops, class Awaits = AwaitsPeerItself>
DEVICE void wait_as_grid(const Rank& me, Kind kind, IsReady is_ready, Drops drops,
                         Awaits awaits = {}) {
  const auto leaves = [&](u64 elapsed_ns) { return hand_over(me, kind, elapsed_ns); };
  wait_for_peers(me, is_ready, drops, leaves, awaits);
}

// All waits of the other blocks are bounded, so they fail to come only if something has overwritten
// the heap under the kernel. That must not hang it.
RARE bool gives_up_on_blocks(const Rank& me, Kind kind, WaitClock& clock, u64 elapsed_ns) {
  constexpr u64 SLACK_NS = 10000000000;  // for their work, even under a debugger
  const u64 timeout_ns = load_flag(at<u64>(me.status, status::TIMEOUT_NS));
  clock.advance(elapsed_ns, timeout_ns);
  if (clock.waited_ns < MAX_TIMEOUTS * timeout_ns + SLACK_NS) return false;
  store_flag(at<u64>(me.heap, heap::HALTED), 1);
  give_up_on(me, kind, me.index, me.index);
  return true;
}

// One thread's wait for what nothing can hold up for long: other blocks of its kernel, or a peer's
// send that has its credit.
struct BlockWait {
  u64 start_ns;
  WaitClock clock;

  DEVICE void begin() { start_ns = now_ns(), clock = {}; }

  // Called between looks. Returns false if the block has left, or given up.
  template <class Leaves = NeverLeaves>
  DEVICE bool goes_on(const Rank& me, Kind kind, Leaves leaves = {}) {
    const u64 elapsed_ns = greater(now_ns(), start_ns) - start_ns;
    relax(elapsed_ns);
    if (__builtin_expect(elapsed_ns < clock.last_chore_ns + CHORE_PERIOD_NS, 1)) return true;
    return !leaves(elapsed_ns) && !gives_up_on_blocks(me, kind, clock, elapsed_ns);
  }
};

template <class IsOver, class Leaves = NeverLeaves>
DEVICE bool wait_for_blocks(const Rank& me, Kind kind, IsOver is_over, Leaves leaves = {}) {
  BlockWait wait;
  ROLLED
  for (wait.begin(); !is_over();) {
    if (!wait.goes_on(me, kind, leaves)) return false;
  }
  return true;
}

}  // namespace ll_ep
