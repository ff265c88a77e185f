// Which rank holds which experts, and where their outputs go.
#pragma once

#include "platform/device.h"
#include "rows/packet.h"

namespace ll_ep {

// Experts lie in consecutive runs, and the first ranks hold one more than the rest.
constexpr int SHORT_RUN = EXPERTS / WORLD, LONG_RUNS = EXPERTS % WORLD;

DEVICE int first_expert(int rank) { return rank * SHORT_RUN + lesser(rank, LONG_RUNS); }
DEVICE int experts_on(int rank) { return SHORT_RUN + (rank < LONG_RUNS); }

DEVICE int rank_of(u32 expert) {
  if (expert < LONG_RUNS * (SHORT_RUN + 1)) return expert / (SHORT_RUN + 1);
  return (expert - LONG_RUNS) / greater(SHORT_RUN, 1);
}

// A choice as a rank sees it: one of its own experts, or none.
DEVICE Route route_on(int rank, u32 expert, float weight) {
  const u32 local = expert - first_expert(rank);
  return local < experts_on(rank) ? Route{int(local), weight} : Route{-1, 0};
}

// As it travels.
DEVICE Packet<8> packet_of(Route route) { return {u32(route.target), bits_of(route.weight)}; }
DEVICE Route route_in(Packet<8> packet) { return {int(packet.word[0]), float_of(packet.word[1])}; }

// Names an expert's output for a token by the other rank and a place in the combine inbox. Negative
// values stand for choices that have no output.
using Address = int;
constexpr Address UNROUTED = -1;   // the id was negative
constexpr Address MISROUTED = -2;  // the id names no expert

DEVICE Address address_of(int rank, u32 place) {
  return address::RANK.pack(rank) | address::PLACE.pack(place);
}
DEVICE int rank_in(Address word) { return address::RANK.in(word); }
DEVICE int place_in(Address word) { return address::PLACE.in(word); }

}  // namespace ll_ep
