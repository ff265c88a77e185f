// Number conversions, and wide loads and stores, on NVIDIA's GPUs.
#pragma once

#include "platform/device.h"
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

// The larger of a size and a value's magnitude, or NaN if either is.
DEVICE float larger_size(float size, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(size) : "f"(fabsf(value)));
  return size;
}

// Brings a line into the first-level cache. ptxas would drop a plain load whose value is unused.
DEVICE void prefetch(const u8* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// Brings some bytes, if they are aligned, into the second-level cache, without holding registers.
DEVICE void prefetch(const u8* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  if (u64(address) % 16 != 0 || bytes < 16) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes / 16 * 16));
#endif
}

// Rows bypass the first-level cache. Those that are read once are the first to leave the second.
DEVICE u64 cache_policy(Reading reading) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return reading == READ_ONCE ? first : normal;
}
DEVICE void load_words(u32 (&word)[4], const u8* from, Reading reading) {
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
               : "l"(from), "l"(cache_policy(reading))
               : "memory");
}
DEVICE void load_words(u32 (&word)[2], const u8* from, Reading reading) {
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
               : "=r"(word[0]), "=r"(word[1])
               : "l"(from), "l"(cache_policy(reading))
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

// For words that one rank reads while another stores them. Each is relaxed, with system scope.
DEVICE void poll_words(u32 (&word)[4], const u8* from) {
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
               : "l"(from)
               : "memory");
}
DEVICE void poll_words(u32 (&word)[2], const u8* from) {
  asm volatile("ld.relaxed.sys.global.v2.u32 {%0, %1}, [%2];"
               : "=r"(word[0]), "=r"(word[1])
               : "l"(from)
               : "memory");
}
DEVICE void poll_words(u32 (&word)[1], const u8* from) {
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(word[0]) : "l"(from) : "memory");
}
DEVICE void publish_words(u8* to, const u32 (&word)[4]) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(word[0]),
               "r"(word[1]), "r"(word[2]), "r"(word[3])
               : "memory");
}
DEVICE void publish_words(u8* to, const u32 (&word)[2]) {
  asm volatile("st.relaxed.sys.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(word[0]), "r"(word[1])
               : "memory");
}
DEVICE void publish_words(u8* to, const u32 (&word)[1]) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(word[0]) : "memory");
}

}  // namespace ll_ep
