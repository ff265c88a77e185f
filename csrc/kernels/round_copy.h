// Copies the rows of one round of a batch, and their scales, to their places in the result.
#pragma once

#include "platform/grid.h"
#include "routing/places.h"
#include "rows/formats.h"
#include "rows/scaled_copy.h"

namespace ll_ep {

DEVICE ScaleWords strided_scales(const RoundReceive& args, u64 row) {
  return {row * args.scale_row_step, args.scale_word_step};
}

// A token as it has come. This rank's own may have stayed where the send found them.
struct SentToken {
  const u8 *data, *scales;

  DEVICE SentToken(const Rank& me, const Places& places, const PlacedRow& placed) {
    data =
        places.manifests.inbox_row(me, placed.source, placed.token, places.args.row.token_stride);
    scales = data + places.args.row.scales_at;
    if (places.args.own_x && placed.source == me.index) {
      data = places.args.own_x + u64(placed.token) * places.args.row.data_bytes;
      scales = places.args.own_scales + placed.token * places.args.row.scale_bytes;
    }
  }
};

// A row beyond the result belongs to a batch that is spoilt, and is dropped.
DEVICE void copy_rows(const Rank& me, const RoundReceive& args, const Places& places,
                      bool with_scales) {
  // A packed result has a row for each of a token's experts, all copied from the one that came.
  const Reading reading = places.is_dense() ? READ_ONCE : REREAD;
  using Mover = ScaledCopy<8>;
  each_piece(places.count(), Mover::pieces(args.row), [&](u32 listed, int piece) {
    Mover mover = {args.row};
    const PlacedRow placed = places[listed];
    const SentToken sent(me, places, placed);
    mover.load(sent.data, sent.scales, piece, reading);
    if (placed.row >= args.rows) return;
    mover.store_data(args.x + u64(placed.row) * args.row.data_bytes, piece);
    if (!with_scales) return;
    const ScaleWords words = args.tiles_scales
                                 ? scales_for_gemms(args.row, 0, args.rows, placed.row)
                                 : strided_scales(args, placed.row);
    mover.each_word(piece, [&](int word, u32 bits) {
      if (word < args.scale_words) args.scales[words[word]] = bits;
    });
  });
}

// A wave that stores one row's scales in columns touches a cache line with every word. Here
// neighbouring lanes take neighbouring rows, so their words share lines.
DEVICE void copy_scale_columns(const Rank& me, const RoundReceive& args, const Places& places) {
  constexpr int WORDS = 8;  // for each thread
  const u32 rows = places.count(), jobs = rows * ceil_div(args.scale_words, WORDS);
  ROLLED
  for (u32 job = (wave() * blocks() + block()) * WAVE + lane(); job < jobs; job += grid_threads()) {
    const PlacedRow placed = places.entry_for_lane(job % rows);
    const SentToken sent(me, places, placed);
    const u32 first = job / rows * WORDS;
    const u32 count = placed.row < args.rows ? args.scale_words - first : 0;
    u32 words[WORDS] = {};
    UNROLLED
    for (u32 i = 0; i < WORDS; ++i) {
      if (i < count) words[i] = load_scale_word(args.row, sent.scales, first + i);
    }
    UNROLLED
    for (u32 i = 0; i < WORDS; ++i) {
      if (i < count) args.scales[strided_scales(args, placed.row)[first + i]] = words[i];
    }
  }
}

DEVICE void copy_round(const Rank& me, const RoundReceive& args, const Places& places) {
  const bool has_columns = !args.tiles_scales && args.scale_word_step > 1;
  const bool scales_apart = has_columns && places.answers_lanes();
  if (QUANTIZES && scales_apart) copy_scale_columns(me, args, places);
  copy_rows(me, args, places, !scales_apart);
}

}  // namespace ll_ep
