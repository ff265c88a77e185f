// The experts that a call's tokens choose. A choice is token * TOP_K + k.
#pragma once

namespace ll_ep {

struct Routes {
  const void* ids;
  const float* weights;   // null: each is 1
  const int* expert_map;  // [EXPERTS, 1 + REPLICAS]: how many replicas, and their ids
  int tokens;
  u16 wide;  // 64-bit ids
  u16 rank;

  DEVICE i64 given_id(int choice) const {
    return wide ? ((const i64*)ids)[choice] : ((const int*)ids)[choice];
  }

  // Tokens take an expert's replicas in turn, and each rank begins with another.
  DEVICE i64 id(int choice) const {
    const i64 given = given_id(choice);
    if (REPLICAS == 0 || u64(given) >= EXPERTS) return given;
    const int* replicas = expert_map + given * (1 + REPLICAS);
    return replicas[0] == 0 ? EXPERTS : replicas[1 + (choice / TOP_K + rank) % replicas[0]];
  }

  DEVICE float weight(int choice) const { return weights ? weights[choice] : 1.0f; }
};

}  // namespace ll_ep
