// Bits and arithmetic, for the platforms that GCC or clang compiles.
#pragma once

namespace ll_ep {

DEVICE u32 low_bits(u32 count) { return count < 32 ? (1u << count) - 1 : ~0u; }
DEVICE int count_bits(u32 bits) { return __builtin_popcount(bits); }
DEVICE int lowest_bit(u32 bits) { return __builtin_ffs(bits) - 1; }
DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }

// Each rounds once: the build turns contraction off.
DEVICE float add(float a, float b) { return a + b; }
DEVICE float multiply(float a, float b) { return a * b; }
DEVICE float divide(float a, float b) { return a / b; }

}  // namespace ll_ep
