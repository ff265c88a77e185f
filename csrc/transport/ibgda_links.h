// What lies below a heap that IBGDA serves: a link for each PE, the first one highest. There it
// outlasts a reset, and all programs that share the heap find it.
#pragma once

#include "transport/mlx5.h"

namespace ll_ep::mlx5 {

// Memory for the messages of one trial at set-up.
struct alignas(16) Trial {
  u64 source[2], answers[3];  // of a message to the link's PE
  alignas(16) u64 target[2];  // of a message from it
  u64 word;
};

struct Link {
  Connection connection;
  Trial sample, proof;
};

DEVICE Link& link_to(u8* heap, int pe) { return ((Link*)heap)[-1 - pe]; }

}  // namespace ll_ep::mlx5
