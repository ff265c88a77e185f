// The experts that a call's tokens choose. A choice is token * TOP_K + k.
#pragma once

namespace ll_ep {

struct Routes {
  const u8* ids;
  const float* weights;   // null: each is 1
  const int* expert_map;  // [EXPERTS, 1 + REPLICAS]: how many replicas, and their ids
  int tokens;
  u16 id_bytes;
  u16 rank;

  DEVICE i64 given_id(u32 choice) const {
    return id_bytes == 8 ? ((const i64*)ids)[choice] : ((const int*)ids)[choice];
  }

  // EXPERTS stands for any id that is too large, and ~0 for any negative one. Tokens take an
  // expert's replicas in turn, and each rank begins with another.
  DEVICE u32 expert_for(i64 given, u32 token) const {
    if (u64(given) >= EXPERTS) return given < 0 ? ~0u : EXPERTS;
    if (REPLICAS == 0) return given;
    const int* replicas = expert_map + given * (1 + REPLICAS);
    return replicas[0] == 0 ? EXPERTS : replicas[1 + (token + rank) % replicas[0]];
  }

  DEVICE u32 expert(u32 choice) const { return expert_for(given_id(choice), choice / TOP_K); }
  DEVICE float weight(u32 choice) const { return weights ? weights[choice] : 1.0f; }
  DEVICE u32 choices() const { return tokens * TOP_K; }
};

// A choice as it travels with its token's row.
struct alignas(8) Route {
  int target;  // a local expert, or in the plan a row; -1 if the expert is elsewhere
  float weight;
};

}  // namespace ll_ep
