// Row movers for the CPU: whole rows, in loops that the compiler vectorises.
#pragma once

#include <string.h>

#include "platform/data.h"
#include "platform/soft_float.h"
#include "platform/wave.h"
#include "rows/formats.h"
#include "rows/polled.h"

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

DEVICE void store_bytes(u8* to, const u8* from, int bytes, Counted) { memcpy(to, from, bytes); }

DEVICE void store_bytes(u8* to, const u8* from, int bytes, Polled way) {
  for (int at = 0; at < bytes; at += 4) {
    Packet<4> packet;
    memcpy(&packet, from + at, 4);
    way.store(to + at, packet);
  }
}

DEVICE int largest_in(const u8* from, int bytes) {
  int largest = 0;
  for (int at = 0, word; at + 4 <= bytes; at += 4) {
    memcpy(&word, from + at, 4);
    largest = greater(largest, word);
  }
  return largest;
}

// Takes the place of registers, for a row that is polled.
struct alignas(64) RowOfWords {
  Packet<4> words[POLLS ? ceil_div(ROW_BYTES, 4) : 1];

  template <class Visit>
  DEVICE const u8* each_packet(const u8* row, int bytes, Visit visit) {
    for (int i = 0; i < bytes / 4; ++i) visit(row + 4 * i, words[i]);
    return (const u8*)words;
  }
};

static thread_local RowOfWords landed[TOP_K];

struct WholeRow {
  static constexpr int PIECES = 1;
  const u8* source = nullptr;

  static DEVICE u32 pieces(const RowLayout&) { return PIECES; }
  DEVICE void load(const u8* row, int) { source = row; }
};

template <int BYTES, int MAX_DEPTH, bool STREAMING = false, int MAX_WIDTH = 16>
struct RowCopy : WholeRow {
  static constexpr int PIECE_BYTES = ROW_BYTES;  // no format has more
  int loaded = BYTES;

  DEVICE void load_some(const u8* row, int bytes, int, Reading) { source = row, loaded = bytes; }
  DEVICE void encode(float) {}
  DEVICE int largest() const { return largest_in(source, loaded); }

  template <class Way = Counted>
  DEVICE void store_some(u8* row, int bytes, int, Way way = {}) const {
    store_bytes(row, source, bytes, way);
  }

  template <class Way = Counted>
  DEVICE void store(u8* row, u8*, int, Way way = {}) const {
    store_bytes(row, source, BYTES, way);
  }

  template <class Visit>
  DEVICE void each_packet(const u8* row, int bytes, int, Visit visit) {
    source = landed[0].each_packet(row, bytes, visit);
  }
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

  DEVICE int largest() const {
    return greater(largest_in(codes, layout.data_bytes),
                   largest_in((const u8*)scale_words, 4 * layout.scale_words));
  }

  template <class Way = Counted>
  DEVICE void store(u8* data, u8* scales, int, Way way = {}) const {
    store_bytes(data, codes, layout.data_bytes, way);
    store_bytes(scales, (const u8*)scale_words, 4 * layout.scale_words, way);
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
template <Format FORMAT, int BATCH, class Way>
DEVICE void load_sum(WholeRow& mover, int, WaveArray<const u8*, TOP_K> rows,
                     const WaveArray<float, TOP_K>& weights, const PolledTerms& polled,
                     Polls& polls) {
  for (int k = 0; Way::MAY_POLL && k < TOP_K; ++k) {
    if (!(polled.awaited >> k & 1)) continue;
    const auto each = [&](auto visit) { landed[k].each_packet(rows[k], ROW_BYTES, visit); };
    Polls::begin(each);
    polls.complete(polled.shift, each);
    rows.mine[k] = polled.dropped >> k & 1 ? nullptr : (const u8*)landed[k].words;
  }
  mover.source = sum_rows<FORMAT>(rows, weights);
}

}  // namespace ll_ep
