// Row movers for the CPU: whole rows, in loops that the compiler vectorises.
#pragma once

namespace ll_ep {

DEVICE float read_element(const u8* row, int channel) {
  if constexpr (DTYPE == FP32) return ((const float*)row)[channel];
  const u32 code = ((const u16*)row)[channel];
  return DTYPE == FP16 ? soft::from_fp16(code) : float_of(code << 16);
}

DEVICE float with_gpu_nan(float value) {
  return (bits_of(value) & MAGNITUDE) > INFINITE ? float_of(MAGNITUDE) : value;
}

DEVICE void write_element(u8* row, int channel, float value) {
  if constexpr (DTYPE == FP32) ((float*)row)[channel] = with_gpu_nan(value);
  if constexpr (DTYPE == FP16) ((u16*)row)[channel] = soft::to_fp16(value);
  if constexpr (DTYPE == BF16) ((u16*)row)[channel] = soft::to_bf16(value);
}

template <int BYTES>
struct RowCopy {
  static constexpr int PIECES = 1;
  const u8* source;

  DEVICE void load(const u8* row, int) { source = row; }
  DEVICE void encode() {}
  DEVICE void store(u8* row, int) const { memcpy(row, source, BYTES); }
};

struct RowQuantizer {
  static constexpr int PIECES = 1;
  const u8* source;
  u8 codes[HIDDEN];
  float scales[FP8_GROUPS];

  DEVICE void load(const u8* row, int) { source = row; }

  DEVICE void encode() {
    const u8* __restrict row = source;
    for (int group = 0; group < FP8_GROUPS; ++group) {
      const int begin = group * FP8_GROUP, end = lesser(begin + FP8_GROUP, HIDDEN);
      u32 amax = bits_of(FP8_MIN_AMAX);  // compared as integers, so that a NaN wins
      for (int c = begin; c < end; ++c) {
        amax = greater(amax, bits_of(read_element(row, c)) & MAGNITUDE);
      }
      scales[group] = with_gpu_nan(multiply(float_of(amax), 1 / FP8_MAX));
      const float gain = divide(FP8_MAX, float_of(amax));
      for (int c = begin; c < end; ++c) {
        codes[c] = soft::to_e4m3(multiply(read_element(row, c), gain));
      }
    }
  }

  DEVICE void store(u8* wire, int) const {
    memcpy(wire, codes, sizeof codes);
    memcpy(wire + FP8_SCALES_AT, scales, sizeof scales);
  }
};

struct RowSum {
  static constexpr int CHANNELS = 2048;  // their sums stay in the first-level cache
  static constexpr int PIECES = ceil_div(HIDDEN, CHANNELS);

  // Adds up weights[k] * table[rows[k]] in the order of k, leaving out negative rows.
  static DEVICE void run(u8* out, int piece, const u8* table, const WaveArray<int, TOP_K>& rows,
                         const WaveArray<float, TOP_K>& weights) {
    const int begin = piece * CHANNELS, count = lesser(CHANNELS, HIDDEN - begin);
    float sums[CHANNELS] = {};
    for (int k = 0; k < TOP_K; ++k) {
      if (rows[k] < 0) continue;
      const u8* row = table + u64(rows[k]) * ROW_STRIDE;
      for (int c = 0; c < count; ++c) {
        sums[c] = add(sums[c], multiply(weights[k], read_element(row, begin + c)));
      }
    }
    for (int c = 0; c < count; ++c) write_element(out, begin + c, sums[c]);
  }
};

}  // namespace ll_ep
