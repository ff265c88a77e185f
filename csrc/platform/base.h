// Types and arithmetic that every platform shares. NVRTC has no standard library.
#pragma once

namespace ll_ep {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

enum Dtype { BF16, FP16, FP32 };
enum Format { PLAIN, FP8, FP8_POW2, FP8_UE8M0, MXFP8, NVFP4 };

constexpr float FP4_MAX = 6.0f;
// FNUZ is gfx942's E4M3: its bias is one more, and the code of -0 is its only NaN.
constexpr float fp8_max(bool fnuz) { return fnuz ? 240.0f : 448.0f; }
constexpr float FP8_MIN_AMAX = 1e-4f;
constexpr u32 MAGNITUDE = 0x7fffffff;  // of a float32; also the NaN that GPUs produce
constexpr u32 INFINITE = 0x7f800000;

template <class T>
constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <bool FIRST, class A, class B>
struct Choice {
  using Type = A;
};

template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};

template <bool FIRST, class A, class B>
using Choose = typename Choice<FIRST, A, B>::Type;

// An array in a block of memory. _memory/layout.py computes every one of them.
struct Region {
  u64 offset, stride0, stride1, stride2;
};

constexpr u64 offset_in(Region region, u64 i = 0, u64 j = 0, u64 k = 0) {
  return region.offset + i * region.stride0 + j * region.stride1 + k * region.stride2;
}

template <class T = u8>
constexpr T* at(u8* block, Region region, u64 i = 0, u64 j = 0, u64 k = 0) {
  return (T*)(block + offset_in(region, i, j, k));
}

// A row of one format as it travels: its data, then its scales.
struct RowLayout {
  int group;  // channels that share a scale
  int data_bytes, scales_at, scale_bytes, stride;
  int routes_at, token_stride;  // on the way out, its routes follow

  constexpr int scale_words() const { return ceil_div(scale_bytes, 4); }
};

}  // namespace ll_ep
