// The arithmetic of the quantized formats. reference.py states the same in PyTorch.
//
// A format is a value and not a template argument, so that one copy of a kernel's code serves all.
// A copy for each would not fit in what a GPU fetches ahead; see RARE in platform/cuda.h.
#pragma once

#include "platform/data.h"

namespace ll_ep {

constexpr bool is_compiled(int format) { return COMPILED_FORMATS >> format & 1; }
constexpr bool QUANTIZES = COMPILED_FORMATS != 1 << PLAIN;

// The host refuses a format that is not compiled, so its code can be left out.
constexpr bool is_format(int format, Format wanted) {
  return is_compiled(wanted) && format == wanted;
}

// Those of all compiled formats, ORed. So the lowest bit tells what they are all aligned to.
constexpr int bits_in_any(u32 RowLayout::* size) {
  int bits = 0;
  for (int format = 0; format < FORMAT_COUNT; ++format) {
    if (is_compiled(format)) bits |= row_layout(Format(format)).*size;
  }
  return bits;
}

constexpr bool has_float_scales(int format) {
  return is_format(format, FP8) || is_format(format, FP8_POW2);
}

constexpr bool has_microscales(int format) {
  return is_format(format, MXFP8) || is_format(format, NVFP4);
}

// The standards of MXFP8 and NVFP4 prescribe their E4M3, whatever the chip's own is.
constexpr bool has_fnuz(int format) { return FNUZ && !has_microscales(format); }

// What a group of channels is multiplied by, and the bits of the scale that undoes it.
struct Scaling {
  float gain;
  u32 scale;
};

// `amax` is a float's bits: compared as integers, a NaN is the largest magnitude.
DEVICE Scaling scaling_for(int format, u32 amax, float global_scale) {
  if (is_format(format, NVFP4)) {
    const u32 scale = to_e4m3<false>(divide(multiply(global_scale, float_of(amax)), FP4_MAX));
    return {scale == 0 ? 0.0f : divide(global_scale, from_e4m3<false>(scale)), scale};
  }
  const float inverse = has_fnuz(format) ? 1 / fp8_max(true) : 1 / fp8_max(false);
  const float bounded = float_of(greater(amax, bits_of(FP8_MIN_AMAX)));
  const u32 scale = bits_of(with_gpu_nan(multiply(bounded, inverse)));
  if (is_format(format, FP8)) return {divide(fp8_max(FNUZ), bounded), scale};
  const u32 exponent = (lesser(scale, INFINITE) + 0x7fffff) >> 23;  // rounded up
  const float gain = exponent == 255 ? 0.0f : float_of((254 - exponent) << 23);
  return {gain, is_format(format, FP8_POW2) ? exponent << 23 : exponent};
}

// Where the words of one row's scales lie in a result.
struct ScaleWords {
  u64 first;
  u32 step;

  DEVICE u64 operator[](u32 word) const { return first + u64(word) * step; }
};

// Scales lie as GEMMs read them: 32-bit ones in columns, 8-bit ones in tiles of 128 rows by 4.
DEVICE ScaleWords scales_for_gemms(const RowLayout& layout, u32 plane, u32 rows, u32 row) {
  const u64 words = layout.scale_words;
  if (!has_microscales(layout.format)) return {plane * words * rows + row, rows};
  const u32 tile = plane * ((rows + 127) / 128) + row / 128;
  return {tile * words * 128 + row % 32 * 4 + row % 128 / 32, 128};
}

}  // namespace ll_ep
