// Conversions in integer arithmetic, for processors that lack the instruction. They round to
// nearest even, give the NaN that a GPU gives, and are free of branches so that loops vectorise.
#pragma once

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

DEVICE u32 to_e4m3(float value) {
  const u32 bits = bits_of(value), magnitude = bits & MAGNITUDE;
  const u32 code = narrow<3, 7>(lesser(magnitude, bits_of(FP8_MAX))) | (bits >> 24 & 0x80);
  return magnitude > INFINITE ? 0x7f : code;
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

}  // namespace ll_ep::soft
