// Giving up on peers, and reporting errors to the host.
#pragma once

#include "paths/path.h"
#include "sync/counters.h"

namespace ll_ep {

// Tells the host to look at the words of the status that this thread has just written.
DEVICE void alert_host(const Rank& me) {
  release_fence();
  store_flag(at<u64>(me.status, status::ALERT), 1);
}

// Reports a code that concerns a peer, unless the host has yet to read an earlier one.
DEVICE void report(const Rank& me, Region codes, int peer, int code) {
  u64* reported = at<u64>(me.status, codes, peer);
  if (load_flag(reported) == 0) store_flag(reported, code);
  alert_host(me);
}

// Once a rank has failed, its remaining waits share one deadline. Its peers stop one after another,
// and a timeout for each would keep the error from the host for many times as long.
struct Deadline {
  u64 time_ns;
  u64 culprit;  // 1 + the rank that is to blame for the waits that it ends
};

constexpr u64 GRACES_PER_TIMEOUT = 8;

DEVICE Deadline& deadline_of(const Rank& me) { return *at<Deadline>(me.heap, heap::DEADLINE); }

RARE void set_deadline(const Rank& me, int culprit, u64 grace_ns) {
  replace_flag(&deadline_of(me).culprit, 0, culprit + 1);
  release_fence();  // whoever sees the time must see the culprit
  replace_flag(&deadline_of(me).time_ns, 0, now_ns() + grace_ns);
}

DEVICE bool is_overdue(const Rank& me) {
  const u64 time_ns = load_flag(&deadline_of(me).time_ns);
  return time_ns != 0 && now_ns() >= time_ns;
}

DEVICE bool has_halted(const Rank& me) { return load_flag(at<u64>(me.heap, heap::HALTED)) != 0; }

// Stops this rank until a reset, for a reason that concerns a peer or the rank itself. The peers
// may have stopped too, so no wait lasts from then on.
RARE void halt(const Rank& me, int peer, int reason) {
  store_flag(at<u64>(me.heap, heap::HALTED), 1);
  report(me, status::HALTED, peer, reason);
  set_deadline(me, me.index, 0);
}

// A lost peer has timed out or was masked. It is never awaited or sent a call again.
DEVICE bool is_lost(const Rank& me, int peer) {
  return load_flag(at<u64>(me.heap, heap::LOST, peer)) != 0;
}

// All lanes of a wave ask together.
DEVICE bool has_lost_any(const Rank& me) {
  bool lost = false;
  UNROLLED
  for (int first = 0; first < WORLD; first += WAVE) {
    lost |= is_lost(me, lesser(first + lane(), WORLD - 1));
  }
  return wave_or(lost);
}

// Sets this rank's word of a region in the heap of each other rank, unless is_spared(rank).
template <class IsSpared>
DEVICE void notify_all(const Rank& me, Region region, u64 value, IsSpared is_spared) {
  ROLLED
  for (int peer = 0; peer < WORLD; ++peer) {
    if (peer == me.index || is_spared(peer)) continue;
    with_path(me, peer, me.peers[peer],
              [&](auto path) { path.notify(at<u64>(me.heap, region, me.index), value); });
  }
}

// The lower half of a lost peer's word says how many combines had ended by then.
constexpr u64 GIVEN_UP = 1ull << 32;
constexpr u64 LEFT_BEHIND = 2ull << 32;  // by a rank that stops, through no fault of the peer's

// Marks a peer as lost. Without masking that is an error, and this rank may stop. So that the
// others do not blame it for that, it tells them whose fault its first loss was. `awaited` is the
// rank that failed to act, which is the peer unless that is behind a relay.
RARE void give_up_on(const Rank& me, Kind kind, int peer, int awaited) {
  const bool is_hurried = interrupted() || load_flag(at<u64>(me.status, status::IS_HURRIED));
  if (is_hurried) store_flag(at<u64>(me.heap, heap::HALTED), 1);
  const bool stops = has_halted(me);
  store_flag(at<u64>(me.heap, heap::LOST, peer),
             (stops ? LEFT_BEHIND : GIVEN_UP) | epoch_of(me, COMBINE, RECEIVE));
  if (MASKING && !stops) return report(me, status::MASKED, peer, 1);

  u64 blamed = load_flag(at<u64>(me.heap, heap::BLAMES, awaited));
  if (!blamed && is_overdue(me)) acquire_fence(), blamed = load_flag(&deadline_of(me).culprit);
  const int culprit = blamed ? blamed - 1 : awaited;
  u64* phase = at<u64>(me.status, status::TIMEOUT_PHASE);
  if (load_flag(phase) == 0) store_flag(phase, u64(kind) + 1);
  release_fence();  // a host that sees the culprit must see the phase
  store_flag(at<u64>(me.status, status::TIMED_OUT, culprit), 1);
  alert_host(me);
  set_deadline(me, culprit, load_flag(at<u64>(me.status, status::TIMEOUT_NS)) / GRACES_PER_TIMEOUT);

  const int named = stops ? me.index : culprit;
  if (MASKING || !replace_flag(at<u64>(me.heap, heap::BLAMES, me.index), 0, named + 1)) return;
  notify_all(me, heap::BLAMES, named + 1, [&](int rank) { return rank == culprit; });
}

// Makes sure that nothing more counts as having arrived from a peer. Only halves of the same kind
// do this, and a send does not if its receive is running too. So all blocks of a receive agree on
// whether a peer has arrived, however close to the deadline it comes.
DEVICE void close_arrivals(const Rank& me, Kind kind, int peer) {
  for (int slot = 0; slot < SLOTS; ++slot) {
    set_flag_bits(arrival_counter(me.heap, kind, peer, slot), CLOSED);
  }
}

}  // namespace ll_ep
