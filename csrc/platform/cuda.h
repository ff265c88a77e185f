// NVIDIA GPUs as a platform, from sm_80 on. It needs no header of the CUDA toolkit.
#pragma once

#include "config.h"

#define DEVICE __device__ __forceinline__
#define SHARED __shared__         // one for each block, declared in a function
#define SHARED_GLOBAL __shared__  // the same, declared outside of one
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
// An H100 fetches only a kernel's first 64 KB of code ahead. Once other layers have run, each KB
// beyond that takes 0.4 us. So what seldom runs is a function of its own, which lies at the end.
#ifndef RARE
#define RARE static __device__ __noinline__
#endif
#define SIZED_KERNEL(THREADS, name, ...)                                         \
  extern "C" __global__ void __launch_bounds__(THREADS, 1)                       \
      LL_EP_SYMBOL_##name(const __grid_constant__ ll_ep::Rank me,                \
                          const __grid_constant__ ll_ep::arguments::name args) { \
    ll_ep::__VA_ARGS__(me, args);                                                \
  }

namespace ll_ep {

constexpr int WAVE = 32;  // threads that run in step: a warp

DEVICE int thread() { return threadIdx.x; }
DEVICE int threads() { return blockDim.x; }
DEVICE int launched_block() { return blockIdx.x; }
DEVICE int launched_blocks() { return gridDim.x; }

// With programmatic dependent launch, a kernel's blocks are placed on multiprocessors as soon as
// all blocks of the one before have allowed it. They must wait before they touch global memory.
DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Arguments lie in constant memory, where the first read of each line takes long. Reading them
// before wait_for_earlier_kernels() hides that behind the kernel before.
template <class T>
DEVICE void prefetch_argument(const T& argument) {
  constexpr int WORDS = sizeof(T) / 4, LINE_WORDS = 16;
  SHARED volatile u32 sink;
  u32 mixed = ((const u32*)&argument)[WORDS - 1];
  UNROLLED
  for (int i = 0; i < WORDS; i += LINE_WORDS) mixed ^= ((const u32*)&argument)[i];
  sink = mixed;
}

DEVICE void sync_block() { __syncthreads(); }
DEVICE bool sync_block_or(bool value) { return __syncthreads_or(value); }
DEVICE void sync_wave() { __syncwarp(); }
DEVICE u32 wave_sum(u32 value) { return __reduce_add_sync(~0u, value); }
DEVICE u32 wave_or(u32 value) { return __reduce_or_sync(~0u, value); }
DEVICE u32 wave_max(u32 value) { return __reduce_max_sync(~0u, value); }
DEVICE u32 wave_votes(bool vote) { return __ballot_sync(~0u, vote); }  // a bit for each lane
template <class T>
DEVICE T from_lane(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}
DEVICE const u8* from_lane(const u8* pointer, int lane) {
  return (u8*)from_lane(u64(pointer), lane);
}
DEVICE u32 shared_or(u32* word, u32 bits) { return atomicOr(word, bits); }
DEVICE void shared_add(u32* word, u32 amount) { atomicAdd(word, amount); }
DEVICE void shared_min(u32* word, u32 value) { atomicMin(word, value); }

// A flag is a word through which ranks synchronise. Every access to one is relaxed, has system
// scope and is 64 bits wide: PTX's memory model relates only accesses that overlap completely. The
// fences order other accesses around them.
DEVICE u64 load_flag(const u64* flag) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}
DEVICE void store_flag(u64* flag, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}
// Unlike an atomic whose result is dropped, these three are sure not to wait for an answer.
DEVICE void add_to_flag(u64* flag, u64 amount) {
  asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(flag), "l"(amount) : "memory");
}
DEVICE void set_flag_bits(u64* flag, u64 bits) {
  asm volatile("red.relaxed.sys.global.or.b64 [%0], %1;" ::"l"(flag), "l"(bits) : "memory");
}
DEVICE void keep_flag_bits(u64* flag, u64 bits) {
  asm volatile("red.relaxed.sys.global.and.b64 [%0], %1;" ::"l"(flag), "l"(bits) : "memory");
}
DEVICE bool replace_flag(u64* flag, u64 old, u64 value) {
  return atomicCAS_system(flag, old, value) == old;
}
DEVICE void full_fence() { asm volatile("fence.sc.sys;" ::: "memory"); }
#if __CUDA_ARCH__ >= 900
DEVICE void acquire_fence() { asm volatile("fence.acquire.sys;" ::: "memory"); }
DEVICE void release_fence() { asm volatile("fence.release.sys;" ::: "memory"); }
DEVICE void device_release_fence() { asm volatile("fence.release.gpu;" ::: "memory"); }
#else
DEVICE void acquire_fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
DEVICE void release_fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
DEVICE void device_release_fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
#endif

DEVICE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Called between polls, with the time that the wait has lasted.
DEVICE void relax(u64 waited_ns) {
  if (waited_ns > 100000) __nanosleep(500);
}

// Whether the user has pressed Ctrl-C. Only the CPU can tell.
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
