// The order in which a send serves its peers. If all ranks served one peer after another, on a
// switch they would all aim at the same receiver, and the other links would be idle.
#pragma once

#include "platform/device.h"

namespace ll_ep {

// Where the plan holds an output, given its place among all `outputs` as listed by peer. A combine
// sends in the order of the plan. The list is cut into equal runs, which take turns, so each peer
// gets its share all along however uneven the routing is. Each rank begins somewhere else.
DEVICE u32 turn_of(const Rank& me, u32 listed, u32 outputs) {
  constexpr u32 RUNS = 64;
  const u32 shifted = listed + outputs / WORLD * me.index;
  const u32 place = shifted < outputs ? shifted : shifted - outputs;
  const u32 long_runs = outputs % RUNS, short_length = outputs / RUNS;
  const bool is_long = place < long_runs * (short_length + 1);
  const u32 counted = is_long ? place : place - long_runs, length = short_length + is_long;
  return counted % length * RUNS + counted / length;
}

// Takes one bit out of a set: the first from `start` on, or else the lowest.
DEVICE int take_next(u32& bits, int start) {
  const u32 later = bits & ~low_bits(start);
  const int bit = lowest_bit(later ? later : bits);
  bits ^= 1u << bit;
  return bit;
}

}  // namespace ll_ep
