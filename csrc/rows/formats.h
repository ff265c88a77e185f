// The arithmetic of the quantized formats. reference.py states the same in PyTorch.
#pragma once

#include "platform/data.h"

namespace ll_ep {

template <Format FORMAT>
constexpr bool HAS_FLOAT_SCALES = FORMAT == FP8 || FORMAT == FP8_POW2;

// The standards of MXFP8 and NVFP4 prescribe their E4M3, whatever the chip's own is.
template <Format FORMAT>
constexpr bool HAS_FNUZ = FNUZ && FORMAT != MXFP8 && FORMAT != NVFP4;

// What a group of channels is multiplied by, and the bits of the scale that undoes it.
struct Scaling {
  float gain;
  u32 scale;
};

// `amax` is a float's bits: compared as integers, a NaN is the largest magnitude.
template <Format FORMAT>
DEVICE Scaling scaling_for(u32 amax, float global_scale) {
  if constexpr (FORMAT == NVFP4) {
    const u32 scale = to_e4m3<false>(divide(multiply(global_scale, float_of(amax)), FP4_MAX));
    return {scale == 0 ? 0.0f : divide(global_scale, from_e4m3<false>(scale)), scale};
  }
  constexpr float FP8_MAX = fp8_max(HAS_FNUZ<FORMAT>);
  const float bounded = float_of(greater(amax, bits_of(FP8_MIN_AMAX)));
  const u32 scale = bits_of(with_gpu_nan(multiply(bounded, 1 / FP8_MAX)));
  if constexpr (FORMAT == FP8) return {divide(FP8_MAX, bounded), scale};
  const u32 exponent = (lesser(scale, INFINITE) + 0x7fffff) >> 23;  // rounded up
  const float gain = exponent == 255 ? 0.0f : float_of((254 - exponent) << 23);
  return {gain, FORMAT == FP8_POW2 ? exponent << 23 : exponent};
}

// Scales lie as GEMMs read them: 32-bit ones in columns, 8-bit ones in tiles of 128 rows by 4.
template <Format FORMAT>
DEVICE u64 scale_word_index(u64 plane, u64 rows, u64 row, u32 word) {
  constexpr u64 WORDS = row_layout(FORMAT).scale_words;
  if constexpr (FORMAT != MXFP8 && FORMAT != NVFP4) return (plane * WORDS + word) * rows + row;
  const u64 tile = plane * ceil_div(rows, 128) + row / 128;
  return (tile * WORDS + word) * 128 + row % 32 * 4 + row % 128 / 32;
}

template <Format FORMAT>
struct FormatTag {
  static constexpr Format VALUE = FORMAT;
};

// Calls body(FormatTag<format>{}), which specialises it for each format that is compiled. The host
// refuses the others.
template <Format FORMAT = PLAIN, class Body>
DEVICE void with_format(int format, Body body) {
  constexpr bool IS_LAST = COMPILED_FORMATS >> FORMAT == 1;
  if constexpr (COMPILED_FORMATS >> FORMAT & 1) {
    if (IS_LAST || format == FORMAT) return body(FormatTag<FORMAT>{});
  }
  if constexpr (!IS_LAST) with_format<Format(FORMAT + 1)>(format, body);
}

}  // namespace ll_ep
