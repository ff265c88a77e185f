// NVIDIA GPUs as a platform, from sm_80 on. It needs no header of the CUDA toolkit.
#pragma once

#define DEVICE __device__ __forceinline__
#define SHARED __shared__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define KERNEL(name, Params, ...)                                  \
  extern "C" __global__ void __launch_bounds__(1024, 1)            \
      ll_ep_##name(const __grid_constant__ ll_ep::Params params) { \
    ll_ep::__VA_ARGS__(params);                                    \
  }

namespace ll_ep {

constexpr int WAVE = 32;
constexpr int LEAST_THREADS = 256;  // of a block

DEVICE int thread() { return threadIdx.x; }
DEVICE int threads() { return blockDim.x; }
DEVICE int block() { return blockIdx.x; }
DEVICE int blocks() { return gridDim.x; }

// With programmatic dependent launch a kernel starts while the one before it still runs. Letting
// the next one start only after the wait keeps at most two of a stream's kernels resident.
DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void sync_block() { __syncthreads(); }
DEVICE bool sync_block_or(bool value) { return __syncthreads_or(value); }
DEVICE void sync_wave() { __syncwarp(); }
DEVICE u32 wave_sum(u32 value) { return __reduce_add_sync(~0u, value); }
DEVICE u32 wave_or(u32 value) { return __reduce_or_sync(~0u, value); }
template <class T>
DEVICE T from_lane(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}
DEVICE const u8* from_lane(const u8* pointer, int lane) {
  return (u8*)from_lane(u64(pointer), lane);
}
DEVICE void shared_or(u32* word, u32 bits) { atomicOr(word, bits); }
DEVICE void shared_add(u32* word, u32 amount) { atomicAdd(word, amount); }
DEVICE void shared_min(u32* word, u32 value) { atomicMin(word, value); }

// Flags are relaxed and have system scope; the two fences order other accesses around them.
DEVICE u32 load_flag(const u32* flag) {
  u32 value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}
DEVICE u64 load_flag(const u64* flag) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}
DEVICE void store_flag(u32* flag, u32 value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}
DEVICE void store_flag(u64* flag, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}
// Unlike an atomic whose result is dropped, these are sure not to wait for an answer.
DEVICE void add_to_flag(u32* flag, u32 amount) {
  asm volatile("red.relaxed.sys.global.add.u32 [%0], %1;" ::"l"(flag), "r"(amount) : "memory");
}
DEVICE void add_to_flag(u64* flag, u64 amount) {
  asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(flag), "l"(amount) : "memory");
}
DEVICE u64 fetch_add_flag(u64* flag, u64 amount) { return atomicAdd_system(flag, amount); }
DEVICE void set_flag_bits(u32* flag, u32 bits) { atomicOr_system(flag, bits); }
DEVICE bool replace_flag(u32* flag, u32 old, u32 value) {
  return atomicCAS_system(flag, old, value) == old;
}
DEVICE void full_fence() { asm volatile("fence.sc.sys;" ::: "memory"); }
#if __CUDA_ARCH__ >= 900
DEVICE void acquire_fence() { asm volatile("fence.acquire.sys;" ::: "memory"); }
DEVICE void release_fence() { asm volatile("fence.release.sys;" ::: "memory"); }
#else
DEVICE void acquire_fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
DEVICE void release_fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
#endif

DEVICE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

DEVICE void relax(u64 waited_ns) {
  if (waited_ns > 100000) __nanosleep(500);
}

DEVICE bool interrupted() { return false; }

DEVICE u32 low_bits(u32 count) { return __funnelshift_lc(~0u, 0, count); }  // all, from 32 on
DEVICE int count_bits(u32 bits) { return __popc(bits); }
DEVICE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }
DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }

// Each rounds once: the compiler never contracts these.
DEVICE float add(float a, float b) { return __fadd_rn(a, b); }
DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
DEVICE float divide(float a, float b) { return __fdiv_rn(a, b); }

}  // namespace ll_ep

#include "platform/soft_float.h"

namespace ll_ep {

DEVICE float from_fp16(u32 code) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(code)));
  return value;
}

// These convert two values and put the first in the lower bits.
DEVICE u32 to_bf16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 to_fp16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
template <bool IS_FNUZ>
DEVICE u32 to_e4m3x2(float low, float high) {
  static_assert(!IS_FNUZ);
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return soft::to_e4m3<false>(low) | soft::to_e4m3<false>(high) << 8;
#endif
}

template <bool IS_FNUZ>
DEVICE u32 to_e4m3(float value) {
  return to_e4m3x2<IS_FNUZ>(value, 0);
}
template <bool IS_FNUZ>
DEVICE float from_e4m3(u32 code) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(code)));
  return from_fp16(halves);
#else
  return soft::from_e4m3<false>(code);
#endif
}
DEVICE float with_gpu_nan(float value) { return value; }

// Brings a line into the first-level cache. ptxas would drop a plain load whose value is unused.
DEVICE void prefetch(const u8* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// Brings some bytes, if they are aligned, into the second-level cache, without holding registers.
DEVICE void prefetch(const u8* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  if (u64(address) % 16 != 0 || bytes < 16) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes / 16 * 16));
#endif
}

// Rows are read once, so they bypass the first-level cache and are the first to leave the second.
DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
DEVICE void load_words(u32 (&word)[4], const u8* from) {
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
               : "l"(from), "l"(evict_first())
               : "memory");
}
DEVICE void load_words(u32 (&word)[2], const u8* from) {
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
               : "=r"(word[0]), "=r"(word[1])
               : "l"(from), "l"(evict_first())
               : "memory");
}
template <bool STREAMING>
DEVICE void store_words(u8* to, const u32 (&word)[4]) {
  if constexpr (STREAMING) {
    asm volatile("st.global.L1::no_allocate.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(word[0]),
                 "r"(word[1]), "r"(word[2]), "r"(word[3])
                 : "memory");
  } else {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(word[0]), "r"(word[1]),
                 "r"(word[2]), "r"(word[3])
                 : "memory");
  }
}
template <bool STREAMING>
DEVICE void store_words(u8* to, const u32 (&word)[2]) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(word[0]), "r"(word[1]) : "memory");
}

}  // namespace ll_ep
