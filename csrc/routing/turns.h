// The order in which a send serves its peers. If all ranks served one peer after another, on a
// switch they would all aim at the same receiver, and the other links would be idle.
#pragma once

#include "platform/device.h"

namespace ll_ep {

// Where the plan holds an output, given its place among all `outputs` as listed by peer. A combine
// sends in the order of the plan, which passes over that list many times and takes a few each time.
// So each peer gets its share all along, however uneven the routing is. Each rank begins elsewhere.
DEVICE u32 turn_of(const Rank& me, u32 listed, u32 outputs) {
  constexpr u32 PASSES = 64;
  const u32 shifted = listed + outputs / WORLD * me.index;
  const u32 place = shifted < outputs ? shifted : shifted - outputs, pass = place % PASSES;
  return pass * (outputs / PASSES) + lesser(pass, outputs % PASSES) + place / PASSES;
}

// The order in which a dispatch serves the ranks with one token. Each token begins elsewhere.
struct RankOrder {
  u32 first;

  DEVICE RankOrder(const Rank& me, u32 token) : first((me.index + token) % WORLD) {}
  DEVICE u32 turn_of(u32 rank) const { return (rank + WORLD - first) % WORLD; }
  DEVICE int rank_at(u32 turn) const { return (first + turn) % WORLD; }
};

}  // namespace ll_ep
