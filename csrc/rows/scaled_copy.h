// Moves a row that is already in its format: the data, and the scales as 32-bit words.
#pragma once

#include "platform/wave.h"
#include "rows/movers.h"
#include "rows/polled.h"

namespace ll_ep {

// A row of scales may end within a word, which is then filled with zeros.
DEVICE u32 load_scale_word(const RowLayout& layout, const u8* scales, int index) {
  constexpr bool ALL_ARE_WHOLE = bits_in_any(&RowLayout::scale_bytes) % 4 == 0;
  if (ALL_ARE_WHOLE || layout.scale_bytes % 4 == 0) return ((const u32*)scales)[index];
  u32 word = 0;
  UNROLLED
  for (int i = 0; i < 4; ++i) {
    if (4 * index + i < layout.scale_bytes) word |= u32(scales[4 * index + i]) << 8 * i;
  }
  return word;
}

// Pieces are sized for rows with a byte for each channel. Other formats take more or fewer pieces.
template <int MAX_DEPTH>
struct ScaledCopy {
  static constexpr int WIDTH = access_width(bits_in_any(&RowLayout::data_bytes));
  using Data = RowCopy<QUANTIZES ? HIDDEN : ROW_BYTES, MAX_DEPTH, true, WIDTH>;
  // NVFP4 has the most scales: a byte for 8 of data.
  static constexpr int PIECE_WORDS = ceil_div(lesser(Data::PIECE_BYTES, HIDDEN), 32);
  const RowLayout& layout;
  Data data = {};
  WaveArray<Packet<4>, PIECE_WORDS> words = {};

  static DEVICE u32 pieces(const RowLayout& layout) {
    return (layout.data_bytes - 1) / Data::PIECE_BYTES + 1;
  }

  template <class Visit>
  DEVICE void each_word(int piece, Visit visit) {
    each_scale(piece, [&](int index, Packet<4>& scale) { visit(index, scale.word[0]); });
  }

  // For `Polls`: the packets of a row in an inbox.
  DEVICE auto packets(const u8* row, int piece) {
    return [this, row, piece](auto visit) {
      data.each_packet(row, layout.data_bytes, piece, visit);
      const u8* scales = row + layout.scales_at;
      each_scale(piece, [&](int index, Packet<4>& scale) { visit(scales + 4 * index, scale); });
    };
  }

  DEVICE void load(const u8* row, const u8* scales, int piece, Reading reading = READ_ONCE) {
    data.load_some(row, layout.data_bytes, piece, reading);
    each_word(piece, [&](int index, u32& word) { word = load_scale_word(layout, scales, index); });
  }

  DEVICE void encode(float) {}

  DEVICE int largest() {
    int most = data.largest();
    words.each([&](int, const Packet<4>& scale) { most = greater(most, largest_word(scale)); });
    return most;
  }

  DEVICE void store_data(u8* row, int piece) { data.store_some(row, layout.data_bytes, piece); }

  template <class Way = Counted>
  DEVICE void store(u8* row, u8* scales, int piece, Way way = {}) {
    data.store_some(row, layout.data_bytes, piece, way);
    each_scale(piece, [&](int index, Packet<4>& scale) { way.store(scales + 4 * index, scale); });
  }

 private:
  template <class Visit>
  DEVICE void each_scale(int piece, Visit visit) {
    words.each([&](int i, Packet<4>& scale) {
      const int index = piece * PIECE_WORDS + i;
      if (QUANTIZES && index < layout.scale_words) visit(index, scale);
    });
  }
};

}  // namespace ll_ep
