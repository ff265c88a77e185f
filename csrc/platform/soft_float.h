// Conversions in integer arithmetic, for processors that lack the instruction. They round to
// nearest even, give the NaN that a GPU gives, and are free of branches so that loops vectorise.
#pragma once

#include "platform/device.h"

namespace ll_ep::soft {

// The exponent and mantissa fields of a narrower format, for a magnitude within its range.
template <int MANTISSA, int BIAS>
DEVICE u32 narrow(u32 magnitude) {
  constexpr int DROPPED = 23 - MANTISSA;
  constexpr u32 LEAST_NORMAL = u32(128 - BIAS) << 23;
  // One unit in the last place of this float is one subnormal step, so adding it does the rounding.
  constexpr u32 ALIGNER = LEAST_NORMAL + (u32(DROPPED) << 23);
  const u32 subnormal = bits_of(add(float_of(magnitude), float_of(ALIGNER))) - ALIGNER;
  const u32 rounded = magnitude + (1u << (DROPPED - 1)) - 1 + (magnitude >> DROPPED & 1);
  const u32 normal = (rounded >> DROPPED) - (u32(127 - BIAS) << MANTISSA);
  return magnitude < LEAST_NORMAL ? subnormal : normal;
}

DEVICE float with_gpu_nan(float value) {
  return (bits_of(value) & MAGNITUDE) > INFINITE ? float_of(MAGNITUDE) : value;
}

// The larger of a size and a value's magnitude. Compared as integers, a NaN is the largest.
DEVICE float larger_size(float size, float value) {
  return float_of(greater(bits_of(size), bits_of(value) & MAGNITUDE));
}

template <bool IS_FNUZ>
DEVICE u32 to_e4m3(float value) {
  const u32 bits = bits_of(value), magnitude = bits & MAGNITUDE;
  const u32 size = narrow<3, 7 + IS_FNUZ>(lesser(magnitude, bits_of(fp8_max(IS_FNUZ))));
  const u32 code = IS_FNUZ && size == 0 ? 0 : size | (bits >> 24 & 0x80);
  return magnitude > INFINITE ? 0x7f + IS_FNUZ : code;
}

// This format has no NaN. The scale carries one instead.
DEVICE u32 to_e2m1(float value) {
  const u32 bits = bits_of(value), magnitude = bits & MAGNITUDE;
  const u32 code = narrow<1, 1>(lesser(magnitude, bits_of(FP4_MAX))) | (bits >> 28 & 8);
  return magnitude > INFINITE ? 0 : code;
}

DEVICE u32 to_fp16(float value) {
  const u32 bits = bits_of(value), magnitude = bits & MAGNITUDE;
  const u32 code = narrow<10, 15>(lesser(magnitude, bits_of(65536.0f))) | (bits >> 16 & 0x8000);
  return magnitude > INFINITE ? 0x7fff : code;
}

DEVICE u32 to_bf16(float value) {
  const u32 bits = bits_of(value);
  return (bits & MAGNITUDE) > INFINITE ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE float from_fp16(u32 code) {
  const u32 shifted = (code & 0x7fff) << 13;
  const u32 finite = bits_of(multiply(float_of(shifted), 0x1p112f));
  return float_of(((code & 0x7c00) == 0x7c00 ? shifted | INFINITE : finite) | (code >> 15) << 31);
}

template <bool IS_FNUZ>
DEVICE float from_e4m3(u32 code) {
  const u32 magnitude = code & 0x7f;
  const float finite = magnitude < 8 ? multiply(magnitude, IS_FNUZ ? 0x1p-10f : 0x1p-9f)
                                     : float_of((magnitude + ((120 - IS_FNUZ) << 3)) << 20);
  const bool is_nan = IS_FNUZ ? u8(code) == 0x80 : magnitude == 0x7f;
  return float_of(is_nan ? MAGNITUDE : bits_of(finite) | (code & 0x80) << 24);
}

}  // namespace ll_ep::soft
