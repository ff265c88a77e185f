// Tells a dead peer from a slow one, where a network lies between.
//
// A library may end the process once it has retried a message to a dead peer for long enough, which
// can be sooner than the timeout. So a long wait probes: it gets the peer's last heartbeat. A slow
// peer's NIC answers that by itself, and a dead one's does not.
//
// Heartbeats cross the network only in this way. If they were sent, they could go to a rank that
// has finished and exited, and that would end this process too.
#pragma once

#include "sync/failures.h"
#include "transport/transport.h"

namespace ll_ep {

// A library's retries last 30 of the host's ticks. This names a dead peer after half of them, and
// lets a live one lose a probe twice.
constexpr u64 TICKS_BETWEEN_PROBES = 5;
constexpr u64 TICKS_TO_ANSWER = 10;

// Unlike the GPU's clock, the host's ticks stand still while this process is paused, and with it
// the thread that posts its probes. A transport that never gives up has none.
struct HostTicks {
  const u64* counter;
  u64 tick_ns;

  DEVICE HostTicks(const Rank& me)
      : counter((const u64*)load_flag(at<u64>(me.status, status::TICKS_ADDRESS))),
        tick_ns(load_flag(at<u64>(me.status, status::TICK_NS))) {}

  DEVICE u64 now() const { return counter ? load_flag(counter) : 0; }
};

// What this rank knows of its probes of one peer.
struct Probe {
  u64 answer;  // AWAITED until it has come
  u64 sent_ns, sent_tick;
  u64 is_futile;  // to wait for this peer
  u64 verdict;    // with masking, the peer's word that says whether this rank is lost
};
static_assert(sizeof(Probe) == heap::PROBES.stride0);

constexpr u64 AWAITED = ~0ull;

DEVICE Probe& probe_of(const Rank& me, int peer) { return *at<Probe>(me.heap, heap::PROBES, peer); }

DEVICE bool is_put_peer(const Rank& me, int peer) {
  return HAS_PUT_PEERS && me.peers[peer].path == PUT_PATH;
}

// Takes the last answer, and asks again once a period. Many threads may call, but only one asks.
RARE void probe(const Rank& me, int peer, u64 period_ns) {
  Probe& last = probe_of(me, peer);
  const u64 answer = load_flag(&last.answer), sent_ns = load_flag(&last.sent_ns);
  if (answer == AWAITED || !is_put_peer(me, peer) || is_lost(me, peer)) return;
  u64* heartbeat = at<u64>(me.heap, heap::HEARTBEATS, peer);
  store_flag(heartbeat, answer);
  const u64 time_ns = now_ns();
  if (time_ns <= sent_ns + period_ns || !replace_flag(&last.sent_ns, sent_ns, time_ns)) return;
  store_flag(&last.sent_tick, HostTicks(me).now());
  release_fence();  // whoever sees the mark must see its tick
  store_flag(&last.answer, AWAITED);
  release_fence();  // the mark must not land after the answer
  count_word(me);
  transport::get(me, me.peers[peer], &last.answer, heartbeat);
  if (!MASKING) return;
  count_word(me);
  transport::get(me, me.peers[peer], &last.verdict, at<u64>(me.heap, heap::LOST, me.index));
}

DEVICE bool is_silent(const Rank& me, int peer, u64 tick) {
  const Probe& last = probe_of(me, peer);
  if (load_flag(&last.answer) != AWAITED) return false;
  acquire_fence();
  return tick >= load_flag(&last.sent_tick) + TICKS_TO_ANSWER;
}

// Ends the waits for a peer that is silent. Without masking the call has failed, and the process
// has little time to say so. So the waits for all others end too, and the silent one gets the
// blame.
DEVICE void stop_waiting(const Rank& me, int silent, u64 tick) {
  store_flag(at<u64>(me.status, status::SILENT, silent), 1);
  const u64 blamed = load_flag(at<u64>(me.heap, heap::BLAMES, silent));
  ROLLED
  for (int peer = 0; peer < WORLD; ++peer) {
    if (peer == me.index || (MASKING && peer != silent)) continue;
    if (!MASKING && !is_silent(me, peer, tick)) {
      replace_flag(at<u64>(me.heap, heap::BLAMES, peer), 0, blamed ? blamed : silent + 1);
    }
    release_fence();  // whoever stops waiting must see the blame
    store_flag(&probe_of(me, peer).is_futile, 1);
  }
}

// Looks for silent peers, among those that are not awaited too: a put may be on its way to them.
// None of them has finished, since what keeps this rank waiting does so for them too.
// Many threads may call, but only one looks in each tick.
RARE void check_on_peers(const Rank& me, u64 tick, u64 period_ns) {
  u64* last_tick = &probe_of(me, me.index).sent_tick;
  const u64 checked = load_flag(last_tick);
  if (tick <= checked || !replace_flag(last_tick, checked, tick)) return;
  ROLLED
  for (int peer = 0; peer < WORLD; ++peer) {
    if (!is_silent(me, peer, tick)) {
      probe(me, peer, period_ns);
    } else if (!is_lost(me, peer)) {
      stop_waiting(me, peer, tick);
    }
  }
}

// One of the chores of a wait for a peer. Returns whether that wait is futile.
RARE bool probe_while_waiting(const Rank& me, int peer, u64 waited_ns, u64 beat_period_ns) {
  const HostTicks ticks(me);
  const u64 period_ns = TICKS_BETWEEN_PROBES * ticks.tick_ns;
  if (ticks.counter && waited_ns >= period_ns) check_on_peers(me, ticks.now(), period_ns);
  const u64 own_period_ns = ticks.counter ? lesser(period_ns, beat_period_ns) : beat_period_ns;
  if (waited_ns >= own_period_ns) probe(me, peer, own_period_ns);
  if (!load_flag(&probe_of(me, peer).is_futile)) return false;
  acquire_fence();
  return true;
}

}  // namespace ll_ep
