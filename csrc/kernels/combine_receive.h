// Combine, second half: the weighted sum of each token's outputs.
#pragma once

#include "heap.h"
#include "platform/grid.h"
#include "routing/combine_mode.h"
#include "routing/expert_outputs.h"
#include "routing/terms.h"
#include "rows/movers.h"
#include "rows/tree.h"
#include "sync/arrivals.h"
#include "sync/handover.h"
#include "sync/late_rows.h"
#include "sync/overlap.h"
#include "sync/readers.h"
#include "sync/small_calls.h"

namespace ll_ep {

// Adds a token's outputs in the order of its choices. A lane takes WIDTH bytes of a row.
template <Format FORMAT, int WIDTH = SUM_WIDTH, class WAY = Counted>
struct ExactSum {
  using Way = WAY;
  using Mover = RowCopy<ROW_BYTES, 1, true, WIDTH>;
  static constexpr bool IS_TREE = false, TAKES_SUMS = false, TAKES_Y = FORMAT == PLAIN;
  // A lane has all of a token's outputs in flight at once, if its registers allow. One that polls
  // keeps their addresses too.
  static constexpr int BATCH = ceil_div(TOP_K, ceil_div(TOP_K, Way::MAY_POLL ? 10 : 16));

  static DEVICE u64 stride_in(const CombineMode& mode) { return row_stride_of(mode); }
  static DEVICE u32 pieces(const CombineReceive&) { return Mover::PIECES; }

  static DEVICE void store(const CombineReceive& args, int token, int piece,
                           const WaveArray<const u8*, TOP_K>& rows,
                           const WaveArray<float, TOP_K>& weights, const WaveArray<u32, TOP_K>&,
                           const PolledTerms& polled, Polls& polls) {
    Mover mover;
    load_sum<FORMAT, BATCH, Way>(mover, piece, rows, weights, polled, polls);
    mover.store(args.out + u64(token) * ROW_BYTES, nullptr, piece);
  }
};

using FewSums = ExactSum<PLAIN, NARROW_SUM_WIDTH>;
using PolledSums = ExactSum<PLAIN, NARROW_SUM_WIDTH, Polled>;

// Finishes a token's tree. Its terms are the sums of ranks or nodes in blocks of BITS, or if that
// is 0 the leaves, as rows of a format. Whole ranks are subtrees in the order of their numbers.
template <int BITS, Format FORMAT = PLAIN>
struct TreeSum {
  using Way = Counted;
  static constexpr bool IS_TREE = true, TAKES_SUMS = BITS > 0, TAKES_Y = false;
  static constexpr int MOST = TAKES_SUMS ? lesser(TOP_K, WORLD) : TOP_K;
  static constexpr int KEY_BITS =
      greater(bits_for(WORLD), TAKES_SUMS ? 0 : choice_key_bits(EXPERTS));
  static constexpr int WORDS_IN_FLIGHT = 32;
  using Term = Choose<TAKES_SUMS, Block<TAKES_SUMS ? BITS : WIDE_BITS>, RowOctet<FORMAT>>;

  static DEVICE u64 stride_in(const CombineMode&) {
    return TAKES_SUMS ? block_stride(BITS) : row_layout(FORMAT).stride;
  }
  static DEVICE u32 pieces(const CombineReceive& args) {
    return OctetPieces::for_rows(args.tokens).count();
  }

  static DEVICE void store(const CombineReceive& args, int token, int piece,
                           WaveArray<const u8*, TOP_K> rows, WaveArray<float, TOP_K> weights,
                           const WaveArray<u32, TOP_K>& keys, const PolledTerms&, Polls&) {
    // A NaN weight spoils the whole token. Terms that cannot be had have one, and no key.
    weights.each([&](int k, float& weight) { weight = rows.mine[k / WAVE] ? weight : 0; });
    const bool is_spoilt = weights.where([](float weight) { return weight != weight; });
    if (is_spoilt) rows = {};
    const auto tree = Tree<MOST>::template of<KEY_BITS>(rows, weights, keys);
    const auto finish = [&](int index, Octet sum) {
      UNROLLED
      for (float& value : sum.at) value = is_spoilt ? float_of(MAGNITUDE) : value;
      RowOctet<PLAIN>::store(args.out + u64(token) * ROW_BYTES, index, sum);
    };
    tree.template sum<Term, WORDS_IN_FLIGHT>(OctetPieces::for_rows(args.tokens), piece,
                                             TAKES_SUMS ? BITS : args.mode.bits, finish);
  }
};

// `terms` holds those of the wave's first piece.
template <class Sum, OwnOutputs OWN>
DEVICE void sum_outputs(const Rank& me, const CombineReceive& args, const ExpertOutputs& outputs,
                        Terms<Sum, OWN>& terms, bool poisoned, Polls& polls) {
  for (PieceCursor cursor(Sum::pieces(args)); cursor.row < args.tokens;) {
    const int token = cursor.row, piece = cursor.piece;
    auto rows = terms.locate(me, args, outputs, token, poisoned);
    PolledTerms polled;
    if constexpr (Sum::Way::MAY_POLL) {
      if (!poisoned) polled = terms.locate_polled(me, args, outputs, rows);
    }
    const auto weights = terms.weights;
    const auto keys = terms.keys;
    cursor.advance();
    if (cursor.row < args.tokens) terms.load(me, args, cursor.row);
    Sum::store(args, token, piece, rows, weights, keys, polled, polls);
  }
}

// Returns how many lines, in the waves that blank or keep the books. The others need not wait for
// it.
DEVICE u32 blank_for_next_combine(const Rank& me, const CombineReceive& args) {
  if (!is_blanking_wave() && !is_bookkeeping_wave()) return 0;
  const u32 tokens = *at<u32>(args.plan, plan::SMALL_TOKENS),
            epoch = epoch_of(me, COMBINE, RECEIVE);
  const u32 lines = small_combine_lines(args.mode, tokens);
  u8* area = combine_inbox(me, me.heap, 0, epoch) + polled_shift(me, COMBINE, epoch + SLOTS);
  blank_areas<1>([&](int) { return area; }, [&](int) { return lines; });
  return lines;
}

template <class Sum, OwnOutputs OWN = OWN_SENT, bool IS_ROUND = false>
DEVICE void combine_receive(const Rank& me, const CombineReceive& args) {
  constexpr bool MAY_READ_IN_PLACE = IN_PLACE && Sum::TAKES_Y && !IS_ROUND;
  using Way = typename Sum::Way;
  SHARED ExpertOutputs outputs;
  SHARED Leases leases;
  begin_overlap(IS_ROUND && args.overlaps);

  // These loads are in flight during the wait.
  prefetch_arrivals(me, COMBINE);
  Terms<Sum, OWN> terms = {};
  const auto load_first_terms = [&] {
    const PieceCursor first(Sum::pieces(args));
    if (first.row < args.tokens) terms.load(me, args, first.row);
  };
  load_first_terms();
  if (MAY_READ_IN_PLACE) leases.take(me);
  const u32 small_lines = Way::MAY_POLL ? blank_for_next_combine(me, args) : 0;
  const bool awaits_own_send = OWN == OWN_SENT || IS_ROUND;
  bool poisoned = sync_block_or(outputs.wait<Way>(me, args, awaits_own_send));
  if (!stays_after_wait()) return;
  if (Way::MAY_POLL) finish_blanking();
  if (block() == 0) {
    outputs.report_faults(me, args);
    if (POLLS && is_bookkeeping_wave()) outputs.promise_next_call(me, small_lines);
    if (POLLS && poisoned) outlast_unread_rows(me, outputs.recv);
  }
  sync_wave();  // or ptxas adds 7 KB of code for lanes that might have parted

  // Whenever a pass turns out to be wrong, another overwrites its sums.
  const auto was_read = [&](int peer) { return outputs.is_in_place(me, peer); };
  ROLLED
  for (Polls polls;; load_first_terms()) {
    sum_outputs(me, args, outputs, terms, poisoned, polls);
    if (Way::MAY_POLL && tries_again(me, COMBINE, outputs.recv, polls)) continue;
    if (!MAY_READ_IN_PLACE || poisoned || !leases.were_broken(me, was_read)) break;
    poisoned = true;  // an input was refilled while it was read
  }
  if (terms.were_revised_too_late) halt(me, me.index, CHOICES_CHANGED);
  return_credit(me, COMBINE);
  end_overlap(IS_ROUND && args.overlaps);
}

DEVICE void combine_round_receive(const Rank& me, const CombineReceive& args) {
  combine_receive<ExactSum<PLAIN>, OWN_IN_Y, /*IS_ROUND=*/true>(me, args);
}

// A tree's receive serves a batch's rounds too.
template <int BITS, Format FORMAT = PLAIN>
DEVICE void combine_tree_receive(const Rank& me, const CombineReceive& args) {
  combine_receive<TreeSum<BITS, FORMAT>, OWN_SENT, /*IS_ROUND=*/true>(me, args);
}

}  // namespace ll_ep
