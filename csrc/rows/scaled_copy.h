// Moves a row that is already in its format: the data, and the scales as 32-bit words.
#pragma once

#include "platform/wave.h"
#include "rows/movers.h"

namespace ll_ep {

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

  DEVICE void load(const u8* row, const u8* scales, int piece) {
    data.load(row, piece);
    each_word(piece, [&](int index, u32& word) {
      if constexpr (ROW.scale_bytes % 4 == 0) {
        word = ((const u32*)scales)[index];
      } else {
        word = 0;
        for (int i = 0; i < 4 && 4 * index + i < ROW.scale_bytes; ++i) {
          word |= u32(scales[4 * index + i]) << 8 * i;
        }
      }
    });
  }

  DEVICE void encode(float) {}

  DEVICE void store(u8* row, u8* scales, int piece) {
    data.store(row, nullptr, piece);
    each_word(piece, [&](int index, u32 word) { ((u32*)scales)[index] = word; });
  }
};

}  // namespace ll_ep
