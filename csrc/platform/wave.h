// Lanes and waves, on top of any platform and for any wave width.
#pragma once

#include "platform/device.h"

namespace ll_ep {

DEVICE int lane() { return u32(thread()) % WAVE; }
DEVICE int wave() { return u32(thread()) / WAVE; }
DEVICE int waves() { return u32(threads()) / WAVE; }

// A short array whose elements are spread over the lanes of a wave.
template <class T, int N>
struct WaveArray {
  static constexpr int PER_LANE = ceil_div(N, WAVE);
  T mine[PER_LANE] = {};

  // Calls visit(index, element) for the elements that this lane holds.
  template <class Visit>
  DEVICE void each(Visit visit) {
    UNROLLED
    for (int i = 0; i < PER_LANE; ++i) {
      if (i * WAVE + lane() < N) visit(i * WAVE + lane(), mine[i]);
    }
  }

  // The whole wave asks for the same index. One that may be any would put the array in memory.
  DEVICE T operator[](int index) const {
    return from_lane(mine[PER_LANE == 1 ? 0 : index / WAVE], index % WAVE);
  }

  // A bit for each element that passes the test. The whole wave asks together.
  template <class Test>
  DEVICE u32 where(Test test) const {
    static_assert(N <= 32, "a word has a bit for each");
    u32 bits = 0;
    UNROLLED
    for (int i = 0; i < PER_LANE; ++i) {
      bits |= wave_votes(i * WAVE + lane() < N && test(mine[i])) << i * WAVE;
    }
    return bits;
  }

  // Element i of the result is element indices[i] of this. The whole wave asks together.
  DEVICE WaveArray at(const WaveArray<int, N>& indices) const {
    static_assert(PER_LANE == 1 || WAVE == 1, "a lane cannot choose among another's elements");
    WaveArray chosen;
    UNROLLED
    for (int i = 0; i < PER_LANE; ++i) chosen.mine[i] = (*this)[indices.mine[i]];
    return chosen;
  }
};

// The sum over this lane and those below it. It is right in the first LANES lanes.
template <int LANES>
DEVICE u32 sum_up_to_lane(u32 sum) {
  UNROLLED
  for (int step = 1; step < lesser(WAVE, LANES); step *= 2) {
    const u32 below = from_lane(sum, (lane() - step) & (WAVE - 1));
    if (lane() >= step) sum += below;
  }
  return sum;
}

// One wave fills starts[0..count] with running totals of size(i), counting from `total`.
template <int MAX_COUNT, class Size>
DEVICE void running_totals(u32* starts, int count, u32 total, Size size) {
  if (lane() == 0) starts[0] = total;
  ROLLED
  for (int first = 0; first < count; first += WAVE) {
    const int i = first + lane();
    const u32 sum = sum_up_to_lane<MAX_COUNT>(i < count ? size(i) : 0);
    if (i < count) starts[i + 1] = total + sum;
    if (MAX_COUNT > WAVE) total += from_lane(sum, WAVE - 1);
  }
}

}  // namespace ll_ep
