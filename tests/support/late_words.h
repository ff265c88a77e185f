// Part of a hostile platform/cpu.h. A published word lands as late as it may: after its sender's
// signals, in any order, and at the latest by its next release fence or the end of its kernel.
#pragma once

#include <time.h>

#include <algorithm>
#include <random>
#include <vector>

namespace ll_ep {

struct LateWords {
  std::vector<std::pair<u32*, u32>> held;
  std::mt19937 random{1};

  // Lands all but `kept` of them, with a pause now and then. The true words of escapes come last.
  void land(size_t kept = 0) {
    constexpr timespec PAUSE{0, 200000};
    std::shuffle(held.begin(), held.end(), random);
    std::partition(held.begin(), held.end(), [](auto word) { return word.second == BLANK; });
    for (const size_t period = 1 + held.size() / 2; held.size() > kept; held.pop_back()) {
      if (random() % (held.back().second == BLANK ? 2 : period) == 0) nanosleep(&PAUSE, nullptr);
      __atomic_store_n(held.back().first, held.back().second, __ATOMIC_RELEASE);
    }
  }
};

static thread_local LateWords late_words;

}  // namespace ll_ep
