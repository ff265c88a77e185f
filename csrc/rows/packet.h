// The few bytes of a row that one instruction loads or stores, and the channels that they hold.
#pragma once

#include "platform/data.h"

namespace ll_ep {

template <int BYTES>
struct alignas(greater(BYTES, 4)) Packet {
  static constexpr int ELEMENTS = BYTES / ELEMENT_BYTES;
  u32 word[ceil_div(BYTES, 4)];

  DEVICE void load(const u8* from, Reading reading = READ_ONCE) {
    if constexpr (BYTES >= 8) load_words(word, from, reading);
    if constexpr (BYTES == 4) word[0] = *(const u32*)from;
    if constexpr (BYTES == 2) word[0] = *(const u16*)from;
    if constexpr (BYTES == 1) word[0] = *from;
  }

  template <bool STREAMING>
  DEVICE void store(u8* to) const {
    if constexpr (BYTES >= 8) store_words<STREAMING>(to, word);
    if constexpr (BYTES == 4) *(u32*)to = word[0];
    if constexpr (BYTES == 2) *(u16*)to = word[0];
    if constexpr (BYTES == 1) *to = word[0];
  }

  DEVICE float element(int i) const {
    if constexpr (DTYPE == FP32) return float_of(word[i]);
    if constexpr (DTYPE == FP16) return from_fp16(word[i / 2] >> i % 2 * 16);
    return float_of(i % 2 ? word[i / 2] & 0xffff0000 : word[i / 2] << 16);
  }

  // Reads an even number of values unless the elements are 32 bits wide.
  DEVICE void set_elements(const float* values) {
    UNROLLED
    for (int i = 0; i < ceil_div(BYTES, 4); ++i) {
      if constexpr (DTYPE == FP32) word[i] = bits_of(with_gpu_nan(values[i]));
      if constexpr (DTYPE == FP16) word[i] = to_fp16x2(values[2 * i], values[2 * i + 1]);
      if constexpr (DTYPE == BF16) word[i] = to_bf16x2(values[2 * i], values[2 * i + 1]);
    }
  }
};

// One packet's worth of the channels of a row, as they arrived.
template <Format FORMAT, int WIDTH>
struct Addend {
  Packet<FORMAT == FP8 ? WIDTH / ELEMENT_BYTES : WIDTH> packet;
  float scale;

  DEVICE void load(const u8* row, int offset) {
    if constexpr (FORMAT == FP8) {
      packet.load(row + offset / ELEMENT_BYTES);
      constexpr RowLayout ROW = row_layout(FP8);
      scale = ((const float*)(row + ROW.scales_at))[offset / ELEMENT_BYTES / ROW.group];
    } else {
      packet.load(row + offset);
    }
  }

  DEVICE float element(int i) const {
    if constexpr (FORMAT == FP8) {
      return multiply(from_e4m3<FNUZ>(packet.word[i / 4] >> i % 4 * 8), scale);
    } else {
      return packet.element(i);
    }
  }
};

}  // namespace ll_ep
