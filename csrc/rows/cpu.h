// Row movers for the CPU: whole rows, in loops that the compiler vectorises.
#pragma once

#include <string.h>

#include "platform/data.h"
#include "platform/soft_float.h"
#include "platform/wave.h"
#include "rows/formats.h"

namespace ll_ep {

DEVICE float read_element(const u8* row, int channel) {
  if constexpr (DTYPE == FP32) return ((const float*)row)[channel];
  const u32 code = ((const u16*)row)[channel];
  return DTYPE == FP16 ? soft::from_fp16(code) : float_of(code << 16);
}

DEVICE void write_element(u8* row, int channel, float value) {
  if constexpr (DTYPE == FP32) ((float*)row)[channel] = with_gpu_nan(value);
  if constexpr (DTYPE == FP16) ((u16*)row)[channel] = soft::to_fp16(value);
  if constexpr (DTYPE == BF16) ((u16*)row)[channel] = soft::to_bf16(value);
}

struct WholeRow {
  static constexpr int PIECES = 1;
  const u8* source = nullptr;

  static DEVICE u32 pieces(const RowLayout&) { return PIECES; }
  DEVICE void load(const u8* row, int) { source = row; }
};

template <int BYTES, int MAX_DEPTH, bool STREAMING = false, int MAX_WIDTH = 16>
struct RowCopy : WholeRow {
  static constexpr int PIECE_BYTES = ROW_BYTES;  // no format has more

  DEVICE void load_some(const u8* row, int, int, Reading) { source = row; }
  DEVICE void store_some(u8* row, int bytes, int) const { memcpy(row, source, bytes); }
  DEVICE void encode(float) {}
  DEVICE void store(u8* row, u8*, int) const { memcpy(row, source, BYTES); }
};

struct RowQuantizer : WholeRow {
  const RowLayout layout;
  u8 codes[HIDDEN + 1];
  u32 scale_words[row_layout(NVFP4).scale_words];  // no format has more

  RowQuantizer(const RowLayout& layout = row_layout(FP8)) : layout(layout) {}

  __attribute__((noinline)) void encode(float global_scale) {
    if (has_fnuz(layout.format)) return encode_groups<to_e4m3<FNUZ>>(global_scale);
    if (!is_format(layout.format, NVFP4)) return encode_groups<to_e4m3<false>>(global_scale);
    encode_groups<soft::to_e2m1>(global_scale);
    codes[HIDDEN] = 0;
    for (int i = 0; i < layout.data_bytes; ++i) codes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
  }

  DEVICE void store(u8* data, u8* scales, int) const {
    memcpy(data, codes, layout.data_bytes);
    memcpy(scales, scale_words, 4 * layout.scale_words);
  }

 private:
  template <auto CODE_OF>
  DEVICE void encode_groups(float global_scale) {
    const u8* __restrict row = source;
    scale_words[layout.scale_words - 1] = 0;
    for (int begin = 0, group = 0; begin < HIDDEN; begin += layout.group, ++group) {
      const int end = lesser<int>(begin + layout.group, HIDDEN);
      u32 amax = 0;
      for (int c = begin; c < end; ++c) {
        amax = greater(amax, bits_of(read_element(row, c)) & MAGNITUDE);
      }
      const Scaling scaling = scaling_for(layout.format, amax, global_scale);
      if (has_float_scales(layout.format)) {
        scale_words[group] = scaling.scale;
      } else {
        ((u8*)scale_words)[group] = scaling.scale;
      }
      for (int c = begin; c < end; ++c)
        codes[c] = CODE_OF(multiply(read_element(row, c), scaling.gain));
    }
  }
};

template <Format FORMAT>
__attribute__((noinline)) const u8* sum_rows(const WaveArray<const u8*, TOP_K>& rows,
                                             const WaveArray<float, TOP_K>& weights) {
  static thread_local u8 result[ROW_BYTES] __attribute__((aligned(64)));
  u8* __restrict out = result;
  constexpr int CHANNELS = FORMAT == FP8 ? row_layout(FP8).group : 2048;  // the sums stay in cache
  for (int begin = 0; begin < HIDDEN; begin += CHANNELS) {
    const int count = lesser(CHANNELS, HIDDEN - begin);
    float sums[CHANNELS] = {};
    for (int k = 0; k < TOP_K; ++k) {
      const u8* row = rows[k];
      if (!row) continue;
      const float* scales = (const float*)(row + row_layout(FP8).scales_at);
      for (int c = 0; c < count; ++c) {
        const float value =
            FORMAT == FP8 ? multiply(from_e4m3<FNUZ>(row[begin + c]), scales[begin / CHANNELS])
                          : read_element(row, begin + c);
        sums[c] = add(sums[c], multiply(weights[k], value));
      }
    }
    for (int c = 0; c < count; ++c) write_element(out, begin + c, sums[c]);
  }
  return result;
}

// Loads a mover with the sum of weights[k] * rows[k] in the order of k, leaving out null rows.
template <Format FORMAT, int BATCH>
DEVICE void load_sum(WholeRow& mover, int, const WaveArray<const u8*, TOP_K>& rows,
                     const WaveArray<float, TOP_K>& weights) {
  mover.source = sum_rows<FORMAT>(rows, weights);
}

}  // namespace ll_ep
