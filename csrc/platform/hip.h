// AMD's gfx942 and gfx950 as a platform. It needs no header or library of ROCm.
#pragma once

#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED static __attribute__((shared))
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("nounroll")
#define KERNEL(name, Params, ...)                                                             \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 1024))) void ll_ep_##name( \
      const ll_ep::Params params) {                                                           \
    ll_ep::__VA_ARGS__(params);                                                               \
  }

namespace ll_ep {

constexpr int WAVE = 64;
constexpr int LEAST_THREADS = 256;  // of a block

DEVICE int thread() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int threads() { return __builtin_amdgcn_workgroup_size_x(); }
DEVICE int block() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int blocks() { return __builtin_amdgcn_grid_size_x() >> __builtin_ctz(threads()); }
DEVICE void wait_for_earlier_kernels() {}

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
DEVICE bool sync_block_or(bool value) {
  SHARED bool by_wave[1024 / WAVE];
  const bool in_wave = __builtin_amdgcn_ballot_w64(value) != 0;
  if (thread() % WAVE == 0) by_wave[thread() / WAVE] = in_wave;
  sync_block();
  const int wave = thread() % WAVE;
  const bool in_block = __builtin_amdgcn_ballot_w64(wave < threads() / WAVE && by_wave[wave]) != 0;
  sync_block();  // the next call writes again
  return in_block;
}

DEVICE void shared_or(u32* word, u32 bits) {
  __hip_atomic_fetch_or(word, bits, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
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
template <class T>
DEVICE T load_flag(const T* flag) {
  return __hip_atomic_load(GLOBAL(T, flag), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
template <class T>
DEVICE void store_flag(T* flag, T value) {
  __hip_atomic_store(GLOBAL(T, flag), value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
template <class T>
DEVICE T add_to_flag(T* flag, T amount) {
  return __hip_atomic_fetch_add(GLOBAL(T, flag), amount, __ATOMIC_RELAXED,
                                __HIP_MEMORY_SCOPE_SYSTEM);
}
DEVICE u64 fetch_add_flag(u64* flag, u64 amount) { return add_to_flag(flag, amount); }
DEVICE void set_flag_bits(u32* flag, u32 bits) {
  __hip_atomic_fetch_or(GLOBAL(u32, flag), bits, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
DEVICE bool replace_flag(u32* flag, u32 old, u32 value) {
  return __hip_atomic_compare_exchange_strong(GLOBAL(u32, flag), &old, value, __ATOMIC_RELAXED,
                                              __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
DEVICE void full_fence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }
DEVICE void acquire_fence() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }
DEVICE void release_fence() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, ""); }

// The runtime makes sure that the wall clock has this rate.
DEVICE u64 now_ns() { return 10 * __builtin_amdgcn_s_memrealtime(); }

DEVICE void relax(u64 waited_ns) {
  waited_ns > 100000 ? __builtin_amdgcn_s_sleep(16) : __builtin_amdgcn_s_sleep(1);
}

DEVICE bool interrupted() { return false; }

}  // namespace ll_ep

#include "platform/builtins.h"
#include "platform/soft_float.h"

namespace ll_ep {

using soft::with_gpu_nan;

DEVICE float from_fp16(u32 code) { return __builtin_bit_cast(_Float16, u16(code)); }
DEVICE u32 to_fp16(float value) { return __builtin_bit_cast(u16, _Float16(with_gpu_nan(value))); }

// These convert two values and put the first in the lower bits.
DEVICE u32 to_fp16x2(float low, float high) { return to_fp16(low) | to_fp16(high) << 16; }
DEVICE u32 to_bf16x2(float low, float high) {
  return soft::to_bf16(low) | soft::to_bf16(high) << 16;
}

// The instructions have the chip's own FP8, and turn what overflows it into NaN.
template <bool IS_FNUZ>
DEVICE u32 to_e4m3x2(float low, float high) {
  if (IS_FNUZ != FNUZ) return soft::to_e4m3<IS_FNUZ>(low) | soft::to_e4m3<IS_FNUZ>(high) << 8;
  const auto bounded = [](float value) {
    constexpr float MOST = fp8_max(FNUZ);
    return value > MOST ? MOST : value < -MOST ? -MOST : with_gpu_nan(value);
  };
  return __builtin_amdgcn_cvt_pk_fp8_f32(bounded(low), bounded(high), 0, false) & 0xffff;
}
template <bool IS_FNUZ>
DEVICE u32 to_e4m3(float value) {
  return to_e4m3x2<IS_FNUZ>(value, 0);
}
template <bool IS_FNUZ>
DEVICE float from_e4m3(u32 code) {
  return IS_FNUZ == FNUZ ? __builtin_amdgcn_cvt_f32_fp8(code, 0) : soft::from_e4m3<IS_FNUZ>(code);
}

DEVICE void prefetch(const u8*, u32 = 0) {}

// Rows are read once, so they are marked as not worth a place in the caches.
template <int N>
DEVICE void load_words(u32 (&word)[N], const u8* from) {
  using Words = u32 __attribute__((ext_vector_type(N)));
  const Words words = __builtin_nontemporal_load(GLOBAL(Words, from));
  __builtin_memcpy(word, &words, sizeof word);
}
template <bool STREAMING, int N>
DEVICE void store_words(u8* to, const u32 (&word)[N]) {
  using Words = u32 __attribute__((ext_vector_type(N)));
  Words words;
  __builtin_memcpy(&words, word, sizeof word);
  if constexpr (STREAMING) {
    __builtin_nontemporal_store(words, GLOBAL(Words, to));
  } else {
    *GLOBAL(Words, to) = words;
  }
}

}  // namespace ll_ep
