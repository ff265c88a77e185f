// Holds a stream up, for the soak test. The time comes from memory, so each replay of a graph can
// have its own.
#pragma once

namespace ll_ep {

struct Delay {
  const u32* nanoseconds;
};

DEVICE void delay(const Delay& p) {
  if (thread() != 0) return;
  const u64 end = now_ns() + *p.nanoseconds;
  while (now_ns() < end) relax(0);
}

}  // namespace ll_ep
