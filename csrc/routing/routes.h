// The experts that a call's tokens choose. Choice number token * TOP_K + k is a token's kth.
#pragma once

#include "platform/device.h"
#include "routing/placement.h"

namespace ll_ep {

DEVICE u32 choices_in(const Routes& routes) { return routes.tokens * TOP_K; }

DEVICE i64 given_id(const Routes& routes, u32 choice) {
  return routes.id_bytes == 8 ? ((const i64*)routes.ids)[choice] : ((const int*)routes.ids)[choice];
}

// An expert map has a row for each id: how many replicas it has, and then those. A last column is
// indexed by expert, and has its meaning; see ll_ep/_comm/expert_map.py.
constexpr int MAP_COLUMNS = REPLICAS + 2;

DEVICE u32 meaning_of(const Routes& routes, u32 expert) {
  return routes.expert_map[(expert + 1) * MAP_COLUMNS - 1];
}

// The expert that an id stands for. EXPERTS stands for any id that is too large, and ~0 for any
// negative one. Tokens take an expert's replicas in turn, and each rank begins with another.
DEVICE u32 expert_for(const Routes& routes, i64 id, u32 token) {
  if (u64(id) >= EXPERTS) return id < 0 ? ~0u : EXPERTS;
  if (REPLICAS == 0) return id;
  const int* replicas = routes.expert_map + id * MAP_COLUMNS;
  return replicas[0] == 0 ? EXPERTS : replicas[1 + (token + routes.first_turn) % replicas[0]];
}

DEVICE u32 chosen_expert(const Routes& routes, u32 choice) {
  return expert_for(routes, given_id(routes, choice), choice / TOP_K);
}

// Whether none of the token's earlier choices is on the rank of this one.
DEVICE bool is_first_on_its_rank(const Routes& routes, u32 choice, int rank) {
  bool is_first = true;
  ROLLED
  for (u32 earlier = choice - choice % TOP_K; earlier < choice; ++earlier) {
    is_first &= chosen_expert(routes, earlier) - first_expert(rank) >= experts_on(rank);
  }
  return is_first;
}

DEVICE float weight_of(const Routes& routes, u32 choice) {
  return routes.weights ? routes.weights[choice] : 1.0f;
}

}  // namespace ll_ep
