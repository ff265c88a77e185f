// Bits and arithmetic, for the platforms that GCC or clang compiles.
#pragma once

#include "platform/base.h"

namespace ll_ep {

constexpr u32 low_bits(u32 count) { return count < 32 ? (1u << count) - 1 : ~0u; }
constexpr int count_bits(u32 bits) { return __builtin_popcount(bits); }
constexpr int lowest_bit(u32 bits) { return __builtin_ffs(bits) - 1; }
constexpr u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
constexpr float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }

// Each rounds once: the build turns contraction off.
constexpr float add(float a, float b) { return a + b; }
constexpr float multiply(float a, float b) { return a * b; }
constexpr float divide(float a, float b) { return a / b; }

}  // namespace ll_ep
