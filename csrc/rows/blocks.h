// The format in which the tree's sums are rounded and travel. reference.py states the same.
//
// A block is 8 channels under one exponent byte. With BITS for each channel in all, a value is a
// whole number of steps that fits in BITS - 1 bits with its sign. Rounding a block twice changes
// nothing, which is why a sum has the same bits wherever it is made.
#pragma once

#include "rows/packet.h"

namespace ll_ep {

constexpr int OCTETS = ceil_div(HIDDEN, BLOCK_CHANNELS);  // in a row

// The values of the channels that make one block.
struct Octet {
  float at[BLOCK_CHANNELS] = {};
};

// In 32 bits the values are plain floats.
constexpr bool is_rounding(int bits) { return DTYPE != FP32 || bits != 32; }

// Makes every count of steps positive, so that it can be cut out of a float's mantissa.
constexpr u32 bias_of(int bits) { return 1u << (bits - 2); }

// The float whose last place is the block's step, so that adding it does the rounding. It is NaN if
// a value is not finite, or so large that there is no such float.
DEVICE float aligner_of(const Octet& values, int bits) {
  float most = 0x1p-100f;  // so that no step is subnormal
  UNROLLED
  for (float value : values.at) most = larger_size(most, value);
  const u32 half_step = 1u << (25 - bits);  // may carry, so the largest value always fits
  const u32 scaled = (bits_of(most) & MAGNITUDE) + half_step + ((26 - bits) << 23);
  return float_of((lesser(scaled, INFINITE) & INFINITE) | bias_of(bits));
}

DEVICE Octet rounded(Octet values, int bits) {
  if (!is_rounding(bits)) return values;
  const float aligner = aligner_of(values, bits);
  UNROLLED
  for (float& value : values.at) value = add(add(value, aligner), -aligner);
  return values;
}

// A block as it travels: its aligner's exponent, and then each value's count of steps. A row has
// the heads of all its blocks and then their tails, so that every access is aligned.
template <int BITS>
struct Block {
  static constexpr bool IS_LEAF = false;
  static constexpr int WORDS = BITS / 4, FIELD_BITS = BITS - 1;
  static constexpr int HEAD_WORDS = WORDS >= 4 ? 4 : 2, TAIL_WORDS = WORDS - HEAD_WORDS;
  u32 word[WORDS] = {};

  static DEVICE Block of(const Octet& values) {
    Block block;
    if constexpr (is_rounding(BITS)) {
      const float aligner = aligner_of(values, BITS);
      block.word[0] = bits_of(aligner) >> 23;
      UNROLLED
      for (int i = 0; i < BLOCK_CHANNELS; ++i) {
        block.set_field(i, bits_of(add(values.at[i], aligner)) & FIELD_MASK);
      }
    } else {
      UNROLLED
      for (int i = 0; i < WORDS; ++i) block.word[i] = bits_of(values.at[i]);
    }
    return block;
  }

  // As a term of a tree. It has been weighted and rounded already.
  DEVICE Octet term(float, int) const {
    const u32 exponent = (word[0] << 23) & INFINITE;
    Octet values;
    UNROLLED
    for (int i = 0; i < BLOCK_CHANNELS; ++i) {
      if constexpr (is_rounding(BITS)) {
        values.at[i] = add(float_of(exponent | field(i)), -float_of(exponent | bias_of(BITS)));
      } else {
        values.at[i] = float_of(word[i]);
      }
    }
    return values;
  }

  DEVICE void load(const u8* row, int index) {
    load_part<0, HEAD_WORDS>(row, index);
    if constexpr (TAIL_WORDS > 0) load_part<HEAD_WORDS, TAIL_WORDS>(row, index);
  }

  DEVICE void store(u8* row, int index) const {
    store_part<0, HEAD_WORDS>(row, index);
    if constexpr (TAIL_WORDS > 0) store_part<HEAD_WORDS, TAIL_WORDS>(row, index);
  }

 private:
  static constexpr u32 FIELD_MASK = (1u << FIELD_BITS) - 1;

  static constexpr int first_bit(int i) { return 8 + i * FIELD_BITS; }
  static constexpr bool straddles(int i) { return first_bit(i) % 32 + FIELD_BITS > 32; }

  DEVICE void set_field(int i, u32 steps) {
    word[first_bit(i) / 32] |= steps << first_bit(i) % 32;
    if (straddles(i)) word[first_bit(i) / 32 + 1] |= steps >> (32 - first_bit(i) % 32);
  }

  DEVICE u32 field(int i) const {
    const u64 next = straddles(i) ? word[first_bit(i) / 32 + 1] : 0;
    return u32((next << 32 | word[first_bit(i) / 32]) >> first_bit(i) % 32) & FIELD_MASK;
  }

  template <int FIRST, int COUNT>
  DEVICE void load_part(const u8* row, int index) {
    Packet<4 * COUNT> packet;
    packet.load(row + 4 * (FIRST * OCTETS + COUNT * index));
    UNROLLED
    for (int i = 0; i < COUNT; ++i) word[FIRST + i] = packet.word[i];
  }

  template <int FIRST, int COUNT>
  DEVICE void store_part(u8* row, int index) const {
    Packet<4 * COUNT> packet;
    UNROLLED
    for (int i = 0; i < COUNT; ++i) packet.word[i] = word[FIRST + i];
    packet.template store<false>(row + 4 * (FIRST * OCTETS + COUNT * index));
  }
};

// The same channels of an ordinary row. Those beyond its end are zeros.
template <Format FORMAT>
struct RowOctet {
  static constexpr bool IS_LEAF = true;
  static constexpr int WIDTH = access_width(ROW_BYTES), ELEMENTS = Packet<WIDTH>::ELEMENTS;
  static constexpr int PACKETS = BLOCK_CHANNELS / ELEMENTS;
  Addend<FORMAT, WIDTH> parts[PACKETS] = {};

  static DEVICE int offset(int index, int i) { return (index * PACKETS + i) * WIDTH; }

  static DEVICE bool inside(int index, int i) {
    return HIDDEN % BLOCK_CHANNELS == 0 || offset(index, i) < ROW_BYTES;
  }

  DEVICE void load(const u8* row, int index) {
    UNROLLED
    for (int i = 0; i < PACKETS; ++i) {
      if (inside(index, i)) parts[i].load(row, offset(index, i));
    }
  }

  // Like a rounded value, a plain float is never -0.
  DEVICE Octet weighted(float weight) const {
    Octet values;
    UNROLLED
    for (int i = 0; i < BLOCK_CHANNELS; ++i) {
      values.at[i] = multiply(weight, parts[i / ELEMENTS].element(i % ELEMENTS));
      if (DTYPE == FP32) values.at[i] = add(0.0f, values.at[i]);
    }
    return values;
  }

  // As a leaf of a tree.
  DEVICE Octet term(float weight, int bits) const { return rounded(weighted(weight), bits); }

  static DEVICE void store(u8* row, int index, const Octet& values) {
    static_assert(FORMAT == PLAIN);
    UNROLLED
    for (int i = 0; i < PACKETS; ++i) {
      const float last_pair[] = {values.at[i * ELEMENTS], 0};  // a packet may hold half a word
      Packet<WIDTH> packet;
      packet.set_elements(ELEMENTS == 1 ? last_pair : values.at + i * ELEMENTS);
      if (inside(index, i)) packet.template store<true>(row + offset(index, i));
    }
  }
};

}  // namespace ll_ep
