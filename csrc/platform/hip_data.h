// Number conversions, and wide loads and stores, on AMD's GPUs.
#pragma once

#include "platform/device.h"
#include "platform/soft_float.h"

namespace ll_ep {

using soft::larger_size;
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

// Rows that are read once are marked as not worth a place in the caches.
template <int N>
DEVICE void load_words(u32 (&word)[N], const u8* from, Reading reading) {
  using Words = u32 __attribute__((ext_vector_type(N)));
  const auto source = GLOBAL(Words, from);
  const Words words = reading == READ_ONCE ? __builtin_nontemporal_load(source) : *source;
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

// For words that one rank reads while another stores them. No such access is wider than a flag.
template <int N>
DEVICE void poll_words(u32 (&word)[N], const u8* from) {
  if constexpr (N == 1) {
    word[0] = __hip_atomic_load(GLOBAL(u32, from), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
  }
  UNROLLED
  for (int i = 0; i < N / 2; ++i) {
    const u64 pair = load_flag((const u64*)from + i);
    word[2 * i] = pair, word[2 * i + 1] = pair >> 32;
  }
}
template <int N>
DEVICE void publish_words(u8* to, const u32 (&word)[N]) {
  if constexpr (N == 1) {
    __hip_atomic_store(GLOBAL(u32, to), word[0], __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
  }
  UNROLLED
  for (int i = 0; i < N / 2; ++i)
    store_flag((u64*)to + i, word[2 * i] | u64(word[2 * i + 1]) << 32);
}

}  // namespace ll_ep
