// Holds a stream up, for the soak test and the benchmark's floor. The time comes from memory, so
// each replay of a graph can have its own.
#pragma once

#include "platform/device.h"

namespace ll_ep {

DEVICE void delay(const Rank&, const Delay& args) {
  if (thread() != 0) return;
  const u64 end = now_ns() + *args.nanoseconds;
  while (now_ns() < end) relax(0);
}

}  // namespace ll_ep
