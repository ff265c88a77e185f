// AMD's gfx942 and gfx950 as a platform. It needs no header or library of ROCm.
#pragma once

#include "config.h"
#include "platform/builtins.h"

#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED static __attribute__((shared))
#define SHARED_GLOBAL SHARED
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("nounroll")
#define RARE DEVICE  // a call would need scratch memory
#define SIZED_KERNEL(THREADS, name, ...)                                           \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, THREADS))) void \
  LL_EP_SYMBOL_##name(const ll_ep::Rank me, const ll_ep::arguments::name args) {   \
    ll_ep::__VA_ARGS__(me, args);                                                  \
  }

namespace ll_ep {

constexpr int WAVE = 64;

DEVICE int thread() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int threads() { return __builtin_amdgcn_workgroup_size_x(); }
DEVICE int launched_block() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int launched_blocks() { return __builtin_amdgcn_grid_size_x() / u32(threads()); }
DEVICE void wait_for_earlier_kernels() {}
DEVICE void let_next_kernel_start() {}
template <class T>
DEVICE void prefetch_argument(const T&) {}

// A fence waits only for its own wave's accesses, and the protocol lets one thread fence for a
// whole block. So each wave first waits for its own.
DEVICE void sync_block() {
  constexpr int NO_VECTOR_ACCESS_PENDING = 0x0f70;
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_waitcnt(NO_VECTOR_ACCESS_PENDING);
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

template <class T>
DEVICE T from_lane(T value, int lane) {
  int words[sizeof(T) / 4];
  __builtin_memcpy(words, &value, sizeof value);
  for (int& word : words) word = __builtin_amdgcn_ds_bpermute(4 * lane, word);
  __builtin_memcpy(&value, words, sizeof value);
  return value;
}
DEVICE u32 wave_sum(u32 value) {
  for (int step = 1; step < WAVE; step *= 2) value += from_lane(value, thread() % WAVE ^ step);
  return value;
}
DEVICE u32 wave_or(u32 value) {
  for (int step = 1; step < WAVE; step *= 2) value |= from_lane(value, thread() % WAVE ^ step);
  return value;
}
DEVICE u32 wave_max(u32 value) {
  for (int step = 1; step < WAVE; step *= 2) {
    value = greater(value, from_lane(value, thread() % WAVE ^ step));
  }
  return value;
}
DEVICE u32 wave_votes(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }  // of 32 lanes
DEVICE bool sync_block_or(bool value) {
  SHARED bool by_wave[MAX_THREADS / WAVE];
  const bool in_wave = __builtin_amdgcn_ballot_w64(value) != 0;
  if (thread() % WAVE == 0) by_wave[thread() / WAVE] = in_wave;
  sync_block();
  const int wave = thread() % WAVE;
  const bool in_block = __builtin_amdgcn_ballot_w64(wave < threads() / WAVE && by_wave[wave]) != 0;
  sync_block();  // the next call writes again
  return in_block;
}

DEVICE u32 shared_or(u32* word, u32 bits) {
  return __hip_atomic_fetch_or(word, bits, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}
DEVICE void shared_add(u32* word, u32 amount) {
  __hip_atomic_fetch_add(word, amount, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}
DEVICE void shared_min(u32* word, u32 value) {
  __hip_atomic_fetch_min(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

// Addresses come out of tables, so the compiler cannot tell that they are not in shared memory.
#define GLOBAL(T, pointer) ((__attribute__((address_space(1))) T*)(u64)(pointer))

// Flags are relaxed and have system scope; the two fences order other accesses around them.
DEVICE u64 load_flag(const u64* flag) {
  return __hip_atomic_load(GLOBAL(u64, flag), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
DEVICE void store_flag(u64* flag, u64 value) {
  __hip_atomic_store(GLOBAL(u64, flag), value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
DEVICE void add_to_flag(u64* flag, u64 amount) {
  __hip_atomic_fetch_add(GLOBAL(u64, flag), amount, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
DEVICE void set_flag_bits(u64* flag, u64 bits) {
  __hip_atomic_fetch_or(GLOBAL(u64, flag), bits, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
DEVICE void keep_flag_bits(u64* flag, u64 bits) {
  __hip_atomic_fetch_and(GLOBAL(u64, flag), bits, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
DEVICE bool replace_flag(u64* flag, u64 old, u64 value) {
  return __hip_atomic_compare_exchange_strong(GLOBAL(u64, flag), &old, value, __ATOMIC_RELAXED,
                                              __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
DEVICE void full_fence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }
DEVICE void acquire_fence() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }
DEVICE void release_fence() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, ""); }
DEVICE void device_release_fence() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent"); }

// The runtime makes sure that the wall clock has this rate.
DEVICE u64 now_ns() { return 10 * __builtin_amdgcn_s_memrealtime(); }

DEVICE void relax(u64 waited_ns) {
  waited_ns > 100000 ? __builtin_amdgcn_s_sleep(16) : __builtin_amdgcn_s_sleep(1);
}

DEVICE bool interrupted() { return false; }

}  // namespace ll_ep
