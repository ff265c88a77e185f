// Notes the time, for the benchmark. In a graph, two of these disturb the kernels between them less
// than two events do.
#pragma once

#include "platform/device.h"

namespace ll_ep {

DEVICE void read_clock(const Rank&, const ReadClock& args) {
  if (thread() == 0) *args.nanoseconds = now_ns();
}

}  // namespace ll_ep
