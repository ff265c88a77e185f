// Row movers for GPUs. A row is cut into PIECES; a wave holds one piece in its registers, so
// loading early and storing later overlaps the load with whatever comes between.
//
// Registers start as zeros. One that is only sometimes loaded would otherwise count as in use from
// the kernel's start, all round the loop of run_half(), and others would be spilled.
#pragma once

#include "platform/data.h"
#include "platform/soft_float.h"
#include "platform/wave.h"
#include "rows/formats.h"
#include "rows/packet.h"
#include "rows/polled.h"

namespace ll_ep {

// A lane has up to MAX_DEPTH loads in flight. Stores are STREAMING unless one of these kernels is
// about to read them back.
template <int BYTES, int MAX_DEPTH, bool STREAMING = false, int MAX_WIDTH = 16>
struct RowCopy {
  static constexpr int WIDTH = lesser(MAX_WIDTH, access_width(BYTES));
  static constexpr int PIECES = ceil_div(BYTES, WIDTH * WAVE * MAX_DEPTH);
  static constexpr int DEPTH = ceil_div(BYTES, WIDTH * WAVE * PIECES);
  static constexpr int PIECE_BYTES = DEPTH * WAVE * WIDTH;
  Packet<WIDTH> packets[DEPTH] = {};

  static DEVICE int offset(int piece, int i) {
    return ((piece * DEPTH + i) * WAVE + lane()) * WIDTH;
  }

  static DEVICE bool inside(int piece, int i) {
    return PIECES * PIECE_BYTES == BYTES || offset(piece, i) < BYTES;
  }

  DEVICE void load(const u8* row, int piece) {
    UNROLLED
    for (int i = 0; i < DEPTH; ++i) {
      if (inside(piece, i)) packets[i].load(row + offset(piece, i));
    }
  }

  DEVICE void encode(float) {}

  DEVICE int largest() const {
    int most = 0;
    UNROLLED
    for (const Packet<WIDTH>& packet : packets) most = greater(most, largest_word(packet));
    return most;
  }

  template <class Way = Counted>
  DEVICE void store(u8* row, u8*, int piece, Way way = {}) const {
    UNROLLED
    for (int i = 0; i < DEPTH; ++i) {
      if (inside(piece, i)) way.template store<STREAMING>(row + offset(piece, i), packets[i]);
    }
  }

  // The same for a row of another length.
  DEVICE void load_some(const u8* row, int bytes, int piece, Reading reading) {
    each_packet(row, bytes, piece, [&](const u8* from, auto& own) { own.load(from, reading); });
  }

  template <class Way = Counted>
  DEVICE void store_some(u8* row, int bytes, int piece, Way way = {}) {
    each_packet(row, bytes, piece,
                [&](u8* to, auto& own) { way.template store<STREAMING>(to, own); });
  }

  // Calls visit(address, packet) for this lane's part of such a row.
  template <class Byte, class Visit>
  DEVICE void each_packet(Byte* row, int bytes, int piece, Visit visit) {
    Byte* first = row + u32(offset(piece, 0));
    const int left = bytes - offset(piece, 0);
    UNROLLED
    for (int i = 0; i < DEPTH; ++i) {
      if (i * WAVE * WIDTH < left) visit(first + i * WAVE * WIDTH, packets[i]);
    }
  }
};

// A lane takes 16 consecutive channels, whose codes fill one store. A combine leaves `layout` as it
// is, and the compiler then drops the other formats.
struct RowQuantizer {
  static constexpr int CHANNELS = 16;
  static constexpr int WIDTH = access_width(ROW_BYTES);
  static constexpr int PIECES = ceil_div(HIDDEN, WAVE* CHANNELS);
  static constexpr int DEPTH = CHANNELS * ELEMENT_BYTES / WIDTH;
  const RowLayout layout = row_layout(FP8);
  Packet<WIDTH> packets[DEPTH] = {};
  Packet<16> codes = {};
  u32 scale = 0;  // a whole word, in the first lane of those that it covers
  bool has_channels = false;

  static DEVICE u32 pieces(const RowLayout&) { return PIECES; }

  static DEVICE int offset(int piece, int i) {
    return ((piece * WAVE + lane()) * DEPTH + i) * WIDTH;
  }

  static DEVICE bool inside(int piece, int i) {
    return HIDDEN % (CHANNELS * WAVE) == 0 || offset(piece, i) < ROW_BYTES;
  }

  DEVICE float value(int i) const {
    return packets[i / Packet<WIDTH>::ELEMENTS].element(i % Packet<WIDTH>::ELEMENTS);
  }

  DEVICE void load(const u8* row, int piece) {
    has_channels = inside(piece, 0);
    UNROLLED
    for (int i = 0; i < DEPTH; ++i) {
      packets[i] = {};
      if (inside(piece, i)) packets[i].load(row + offset(piece, i));
    }
  }

  DEVICE void encode(float global_scale) {
    u32 amax = 0;
    UNROLLED
    for (int i = 0; i < CHANNELS; ++i) amax = greater(amax, bits_of(value(i)) & MAGNITUDE);
    UNROLLED
    for (int step = 1; step < row_layout(FP8).group / CHANNELS; step *= 2) {
      const u32 theirs = from_lane(amax, lane() ^ step);
      if (step < group_lanes()) amax = greater(amax, theirs);
    }
    const Scaling scaling = scaling_for(layout.format, amax, global_scale);
    scale = has_channels ? scaling.scale : 0;
    if (!has_float_scales(layout.format)) {
      scale |= from_lane(scale, lane() ^ group_lanes()) << 8;
      scale |= from_lane(scale, lane() ^ 2 * group_lanes()) << 16;
    }
    if (is_format(layout.format, NVFP4)) {
      encode_pairs<8>(scaling.gain, [](float low, float high) {
        return soft::to_e2m1(low) | soft::to_e2m1(high) << 4;
      });
    } else if (has_fnuz(layout.format)) {
      encode_pairs<16>(scaling.gain,
                       [](float low, float high) { return to_e4m3x2<FNUZ>(low, high); });
    } else {
      encode_pairs<16>(scaling.gain,
                       [](float low, float high) { return to_e4m3x2<false>(low, high); });
    }
  }

  DEVICE int largest() const { return greater(largest_word(codes), int(scale)); }

  // May write up to the next multiple of 16 bytes of data, and zeros up to one of 4 bytes of
  // scales. A wave's few scales are a small store, which costs about a tenth of PCIe's rate.
  // Gathering a token's first would recover that, but adds 1 us to a round trip on an H100.
  template <class Way = Counted>
  DEVICE void store(u8* data, u8* scales, int piece, Way way = {}) const {
    const u32 index = piece * WAVE + lane(), word = index >> lowest_bit(word_lanes());
    const bool has_word = (index & (word_lanes() - 1)) == 0;
    // Without an else, each of these is one instruction with a predicate.
    const bool is_narrow = is_format(layout.format, NVFP4);
    if (has_channels & !is_narrow) way.store(data + 16 * index, codes);
    if (has_channels & is_narrow)
      way.store(data + 8 * index, Packet<8>{codes.word[0], codes.word[1]});
    if (has_channels & has_word) way.store(scales + 4 * word, Packet<4>{scale});
  }

 private:
  DEVICE int group_lanes() const { return layout.group / CHANNELS; }
  DEVICE int word_lanes() const {
    return group_lanes() * (has_float_scales(layout.format) ? 1 : 4);
  }

  template <int PAIR_BITS, class Convert>
  DEVICE void encode_pairs(float gain, Convert convert) {
    codes = {};
    UNROLLED
    for (int i = 0; i < CHANNELS / 2; ++i) {
      const u32 pair = convert(multiply(value(2 * i), gain), multiply(value(2 * i + 1), gain));
      codes.word[i * PAIR_BITS / 32] |= pair << i * PAIR_BITS % 32;
    }
  }
};

// Loads a mover with the sum of weights[k] * rows[k] in the order of k, leaving out null rows.
// BATCH rows are in flight at a time.
template <Format FORMAT, int BATCH, class Way, class Mover>
DEVICE void load_sum(Mover& mover, int piece, const WaveArray<const u8*, TOP_K>& rows,
                     const WaveArray<float, TOP_K>& weights, const PolledTerms& polled,
                     Polls& polls) {
  static_assert(TOP_K <= WAVE, "each lane holds one choice");
  static_assert(!Way::MAY_POLL || (FORMAT == PLAIN && Mover::DEPTH == 1));
  constexpr int DEPTH = Mover::DEPTH, ELEMENTS = Packet<Mover::WIDTH>::ELEMENTS;
  float sums[DEPTH][greater(ELEMENTS, 2)] = {};
  const bool has_term = rows.mine[0];
  u32 remaining = wave_or(lane() < TOP_K && has_term ? 1u << lane() : 0);
  // Several batches pass over the missing rows. A single one spares itself the search.
  constexpr bool SEARCHES = BATCH < TOP_K;
  const float own_weight = has_term ? weights.mine[0] : 0.0f;
  do {
    Addend<FORMAT, Mover::WIDTH> addends[BATCH][DEPTH] = {};
    const u8* sources[BATCH];
    u32 loading = remaining, awaited = SEARCHES ? 0 : polled.awaited;
    u32 dropped = SEARCHES ? 0 : polled.dropped;
    UNROLLED
    for (int b = 0; b < BATCH; ++b, loading &= loading - 1) {
      const u8* row = from_lane(rows.mine[0], SEARCHES ? lowest_bit(loading) : b);
      const bool is_there = row && (!SEARCHES || loading);
      sources[b] = row + Mover::offset(piece, 0);
      if (SEARCHES && polled.awaited & loading & -loading) awaited |= 1 << b;
      if (SEARCHES && polled.dropped & loading & -loading) dropped |= 1 << b;
      UNROLLED
      for (int i = 0; i < DEPTH; ++i) {
        if (!is_there || !Mover::inside(piece, i)) continue;
        if constexpr (Way::MAY_POLL) poll_words(addends[b][i].packet.word, sources[b]);
        if constexpr (!Way::MAY_POLL) addends[b][i].load(row, Mover::offset(piece, i));
      }
    }
    if constexpr (Way::MAY_POLL) {
      polls.complete(polled.shift, [&](auto visit) {
        UNROLLED
        for (int b = 0; b < BATCH; ++b) {
          if (awaited >> b & 1) visit(sources[b], addends[b][0].packet);
        }
      });
      UNROLLED
      for (int b = 0; b < BATCH; ++b) {
        if (dropped >> b & 1) addends[b][0].packet = {};
      }
    }
    // Without a branch here, ptxas starts adding after half of the loads, to save registers.
    if (!remaining) break;
    UNROLLED
    for (int b = 0; b < BATCH; ++b, remaining &= remaining - 1) {
      // A missing row adds 0 * 0, which is cheaper than a branch and changes no sum: one that
      // starts at +0 is never -0.
      const float given = from_lane(own_weight, SEARCHES ? lowest_bit(remaining) : b);
      const float weight = !SEARCHES || remaining ? given : 0.0f;
      UNROLLED
      for (int n = 0; n < DEPTH * ELEMENTS; ++n) {
        const int i = n / ELEMENTS, c = n % ELEMENTS;
        sums[i][c] = add(sums[i][c], multiply(weight, addends[b][i].element(c)));
      }
    }
  } while (SEARCHES && remaining);
  UNROLLED
  for (int i = 0; i < DEPTH; ++i) {
    mover.packets[i].set_elements(sums[i]);
    if (!Mover::inside(piece, i)) mover.packets[i] = {};  // an infinite weight makes NaN of padding
  }
}

}  // namespace ll_ep
