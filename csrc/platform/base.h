// Types and arithmetic that every platform shares. NVRTC has no standard library.
#pragma once

namespace ll_ep {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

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

// The bits that it takes to number so many things.
constexpr int bits_for(int count) { return count > 1 ? 1 + bits_for(ceil_div(count, 2)) : 0; }

// The widest access that stays aligned in every row of this many bytes.
constexpr int access_width(int row_bytes) { return lesser(16, row_bytes & -row_bytes); }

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

// Some bits of a 32-bit word. config.h declares each field, and checks that its values fit.
struct BitField {
  int shift, width;

  // The top bit is kept for words that stand for nothing.
  constexpr bool holds(u64 value) const { return value >> width == 0 && shift + width < 32; }
  constexpr u32 mask() const { return ((1u << width) - 1) << shift; }
  constexpr u32 pack(u32 value) const { return value << shift; }
  constexpr u32 in(u32 word) const { return (word & mask()) >> shift; }
};

// Whether a row that is being loaded is worth keeping in the caches.
enum Reading { READ_ONCE, REREAD };

// In place of a tag or a place, for a peer whose call has not arrived.
constexpr u32 ABSENT = ~0u;

// config.h checks with this that its structs are as the host has them.
template <class T>
constexpr bool is_laid_out(u64 size, u64 alignment) {
  return sizeof(T) == size && alignof(T) == alignment;
}

// An array of up to three dimensions in a block of memory, at a place that config.h fixes.
struct Region {
  u64 offset, stride0, stride1, stride2;
};

template <class T = u8>
constexpr T* at(u8* memory, Region region, u64 i = 0, u64 j = 0, u64 k = 0) {
  return (T*)(memory + region.offset + i * region.stride0 + j * region.stride1 +
              k * region.stride2);
}

// An array whose place depends on the token cap, so the host passes it with each launch.
template <class T>
struct Array {
  u32 offset;
};

// The sum is taken in 32 bits. The compiler would otherwise hold each array's address in registers.
template <class T>
constexpr T* at(u8* memory, Array<T> array, u32 index = 0) {
  return (T*)(memory + (array.offset + index * u32(sizeof(T))));
}

}  // namespace ll_ep
