// Number conversions, and wide loads and stores, on the CPU.
#pragma once

#include "platform/device.h"
#include "platform/soft_float.h"

namespace ll_ep {

using soft::from_e4m3;
using soft::from_fp16;
using soft::larger_size;
using soft::to_e4m3;
using soft::with_gpu_nan;

// These convert two values and put the first in the lower bits.
DEVICE u32 to_fp16x2(float low, float high) {
  return soft::to_fp16(low) | soft::to_fp16(high) << 16;
}
DEVICE u32 to_bf16x2(float low, float high) {
  return soft::to_bf16(low) | soft::to_bf16(high) << 16;
}

DEVICE void prefetch(const u8*, u32 = 0) {}

template <int N>
DEVICE void load_words(u32 (&word)[N], const u8* from, Reading) {
  memcpy(word, from, sizeof word);
}
template <bool STREAMING, int N>
DEVICE void store_words(u8* to, const u32 (&word)[N]) {
  memcpy(to, word, sizeof word);
}

// For words that one rank reads while another stores them. Like flags, they need no fences here.
template <int N>
DEVICE void poll_words(u32 (&word)[N], const u8* from) {
  for (int i = 0; i < N; ++i) word[i] = __atomic_load_n((const u32*)from + i, __ATOMIC_ACQUIRE);
}
template <int N>
DEVICE void publish_words(u8* to, const u32 (&word)[N]) {
  for (int i = 0; i < N; ++i) __atomic_store_n((u32*)to + i, word[i], __ATOMIC_RELEASE);
}

}  // namespace ll_ep
