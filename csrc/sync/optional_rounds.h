// A batch's host launches as many rounds as its bound allows, since only the device learns how many
// tokens the peers have. The kernels of a round that no rank needs return at once. They do so on
// all ranks, so the round leaves no trace, and takes no epoch.
#pragma once

#include "sync/handover.h"
#include "sync/overlap.h"

namespace ll_ep {

// As a number of needed rounds: those that the host has launched.
constexpr u32 ALL_ROUNDS = ~0u;

template <class Args>
DEVICE bool overlaps_send(const Args&) {
  return false;
}
DEVICE bool overlaps_send(const RoundReceive& args) { return args.overlaps; }
DEVICE bool overlaps_send(const CombineReceive& args) { return args.overlaps; }

template <class Args>
DEVICE bool is_skipped(const Rank& me, const Args& args) {
  if (__builtin_expect(!me.optional.needed_rounds, 1)) return false;
  begin_overlap(overlaps_send(args));
  return me.optional.round >= *me.optional.needed_rounds;
}

template <auto STEP, class Args>
DEVICE void step_unless_skipped(const Rank& me, const Args& args) {
  if (!is_skipped(me, args)) STEP(me, args);
}

template <Kind KIND, auto HALF, class Args>
DEVICE void half_unless_skipped(const Rank& me, const Args& args) {
  if (!is_skipped(me, args)) run_half<KIND, HALF>(me, args);
}

}  // namespace ll_ep
