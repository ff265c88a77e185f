// The CPU as a platform: a block is one thread, and a launch runs its blocks one after another.
#pragma once

#include <fenv.h>
#include <sched.h>
#include <string.h>
#include <time.h>

#include "config.h"
#include "platform/builtins.h"

#define DEVICE inline
#define SHARED
#define SHARED_GLOBAL static thread_local
#define UNROLLED
#define ROLLED
#define RARE DEVICE
#define SIZED_KERNEL(THREADS, name, ...)                                       \
  extern "C" __attribute__((visibility("default"))) void LL_EP_SYMBOL_##name(  \
      const ll_ep::Rank* me, const ll_ep::arguments::name* args, int blocks) { \
    ll_ep::launch(blocks, [&] { ll_ep::__VA_ARGS__(*me, *args); });            \
  }

// Launches come from Python, whose interpreter exports these.
extern "C" {
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
int PyErr_CheckSignals();
}

namespace ll_ep {

constexpr int WAVE = 1;

struct Launch {
  int block, blocks;
  void* interpreter;
  bool interrupted;
};
static thread_local Launch running;

template <class Body>
void launch(int blocks, Body body) {
  running = {0, blocks, PyEval_SaveThread(), false};
  // The caller may have asked for subnormals to be flushed, which would change results.
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  for (; running.block < blocks; ++running.block) body();
  fesetenv(&callers);
  PyEval_RestoreThread(running.interpreter);
}

DEVICE int thread() { return 0; }
DEVICE int threads() { return 1; }
DEVICE int launched_block() { return running.block; }
DEVICE int launched_blocks() { return running.blocks; }
DEVICE void wait_for_earlier_kernels() {}
DEVICE void let_next_kernel_start() {}
template <class T>
DEVICE void prefetch_argument(const T&) {}

DEVICE void sync_block() {}
DEVICE bool sync_block_or(bool value) { return value; }
DEVICE void sync_wave() {}
DEVICE u32 wave_sum(u32 value) { return value; }
DEVICE u32 wave_or(u32 value) { return value; }
DEVICE u32 wave_max(u32 value) { return value; }
DEVICE u32 wave_votes(bool vote) { return vote; }
template <class T>
DEVICE T from_lane(T value, int) {
  return value;
}
DEVICE u32 shared_or(u32* word, u32 bits) {
  const u32 old = *word;
  *word |= bits;
  return old;
}
DEVICE void shared_add(u32* word, u32 amount) { *word += amount; }
DEVICE void shared_min(u32* word, u32 value) { *word = lesser(*word, value); }

// Flags acquire and release by themselves here, which leaves nothing for those fences to do.
DEVICE u64 load_flag(const u64* flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
DEVICE void store_flag(u64* flag, u64 value) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); }
DEVICE void add_to_flag(u64* flag, u64 amount) {
  __atomic_fetch_add(flag, amount, __ATOMIC_ACQ_REL);
}
DEVICE void set_flag_bits(u64* flag, u64 bits) { __atomic_fetch_or(flag, bits, __ATOMIC_ACQ_REL); }
DEVICE void keep_flag_bits(u64* flag, u64 bits) {
  __atomic_fetch_and(flag, bits, __ATOMIC_ACQ_REL);
}
DEVICE bool replace_flag(u64* flag, u64 old, u64 value) {
  return __atomic_compare_exchange_n(flag, &old, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}
DEVICE void acquire_fence() {}
DEVICE void release_fence() {}
DEVICE void device_release_fence() {}
DEVICE void full_fence() { __sync_synchronize(); }

DEVICE u64 now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

// The awaited peer may need this very core.
DEVICE void relax(u64 waited_ns) {
  constexpr timespec NAP{0, 50000};
  waited_ns < 2000000 ? sched_yield() : nanosleep(&NAP, nullptr);
}

// Runs Python's signal handlers. An exception from one is raised when the launch returns.
inline bool interrupted() {
  if (!running.interrupted) {
    PyEval_RestoreThread(running.interpreter);
    running.interrupted = PyErr_CheckSignals() != 0;
    running.interpreter = PyEval_SaveThread();
  }
  return running.interrupted;
}

}  // namespace ll_ep
