// Moves a row that is already in its format: the data, and the scales as 32-bit words.
#pragma once

#include "platform/wave.h"
#include "rows/movers.h"

namespace ll_ep {

// A row of scales may end within a word, which is then filled with zeros.
template <Format FORMAT>
DEVICE u32 load_scale_word(const u8* scales, int index) {
  constexpr int BYTES = row_layout(FORMAT).scale_bytes;
  if constexpr (BYTES % 4 == 0) return ((const u32*)scales)[index];
  u32 word = 0;
  for (int i = 0; i < 4 && 4 * index + i < BYTES; ++i) word |= u32(scales[4 * index + i]) << 8 * i;
  return word;
}

template <Format FORMAT, int MAX_DEPTH>
struct ScaledCopy {
  static constexpr RowLayout ROW = row_layout(FORMAT);
  static constexpr int PIECES = RowCopy<ROW.data_bytes, MAX_DEPTH>::PIECES;
  static constexpr int PIECE_WORDS = greater(1, ceil_div(ROW.scale_words, PIECES));
  RowCopy<ROW.data_bytes, MAX_DEPTH, true> data;
  WaveArray<u32, PIECE_WORDS> words;

  template <class Visit>
  DEVICE void each_word(int piece, Visit visit) {
    words.each([&](int i, u32& word) {
      if (piece * PIECE_WORDS + i < ROW.scale_words) visit(piece * PIECE_WORDS + i, word);
    });
  }

  DEVICE void load(const u8* row, const u8* scales, int piece, Reading reading = READ_ONCE) {
    data.load(row, piece, reading);
    each_word(piece, [&](int index, u32& word) { word = load_scale_word<FORMAT>(scales, index); });
  }

  DEVICE void encode(float) {}

  DEVICE void store(u8* row, u8* scales, int piece) {
    data.store(row, nullptr, piece);
    each_word(piece, [&](int index, u32 word) { ((u32*)scales)[index] = word; });
  }
};

}  // namespace ll_ep
