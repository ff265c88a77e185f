// Combine, first half: each expert output goes to the place that its token's rank chose for it.
#pragma once

#include "heap.h"
#include "platform/grid.h"
#include "routing/combine_mode.h"
#include "routing/placement.h"
#include "rows/movers.h"
#include "sync/credits.h"
#include "sync/handover.h"
#include "sync/held_slots.h"

namespace ll_ep {

// A large send by puts is launched twice, so that the NIC can start before the mapped peers' rows
// have been stored.
DEVICE bool ends_send(const CombineSend& args) {
  return !HAS_PUT_PEERS || args.recipients != PUT_PEERS;
}

DEVICE bool is_recipient(const Rank& me, const CombineSend& args, int peer) {
  if (!HAS_PUT_PEERS || RELAYS || args.recipients == ALL_PEERS) return true;
  return (me.peers[peer].path == PUT_PATH) == (args.recipients == PUT_PEERS);
}

DEVICE bool stays_in_y(const Rank& me, const CombineSend& args, int peer) {
  return args.keeps_own_rows && peer == me.index;
}

// A block's view of where the outputs go, in shared memory.
struct OutputTargets {
  SendState send;
  u8* rows[WORLD];          // null if the peer gets no rows
  u32* row_numbers[WORLD];  // null unless it reads the combine input in place

  // A barrier and stays_after_wait() must follow.
  DEVICE void open(const Rank& me, const CombineSend& args) {
    const int listing = args.mode.listing;
    u32 serial = 0;
    bool is_overwritten = false;
    OutputRange ranges[WATCHED];
    each_watched_peer([&](int peer) {
      const u32* starts = at<u32>(args.plan, plan::STARTS, listing, peer);
      serial = *at<u32>(args.plan, plan::SERIAL);
      ranges[peer / MIN_THREADS] = {
          *at<u32>(args.plan, plan::FIRST_PLACES, RELAYS ? listing : 0, peer), starts[0],
          starts[!args.failed], stride_of(args.mode)};
      if (IN_PLACE && block() == 0) is_overwritten = have_been_used(me, args.marked_slots);
      rows[peer] = nullptr;
      if (IN_PLACE) row_numbers[peer] = nullptr;
    });
    wait_for_credit(me, COMBINE, send, [&](int peer, auto path, u32 epoch) {
      if (is_overwritten) halt(me, me.index, SLOT_OVERWRITTEN);
      if (!is_recipient(me, args, peer)) return;
      const OutputRange& range = ranges[peer / MIN_THREADS];
      // The peer would otherwise sum whatever an earlier combine has left in its inbox.
      const Withheld withheld = args.failed || is_overwritten ? EXPERTS_FAILED
                                : range.first_place == ABSENT ? DISPATCH_MISSED
                                                              : NOT_WITHHELD;
      if (block() == 0) path.describe_combine(epoch, tag_of(args.mode, serial, withheld), range);
      if constexpr (IN_PLACE && path.SHARES_MEMORY) {
        if (args.mode.input) {
          row_numbers[peer] = input_row_numbers(me, path.heap, me.index, epoch) + range.first_place;
          return;
        }
      }
      if (!stays_in_y(me, args, peer)) rows[peer] = path.outputs_target(epoch, range);
    });
  }

  // A relay takes this rank's arrival to mean that its outputs for all peers are there. So on that
  // route a rank that has lost any peer stores and signals nothing. A whole wave asks together.
  DEVICE bool is_cut_off() const { return RELAYS && send.has_lost_any(); }
};

// Outputs are taken in the plan's order; see routing/turns.h. The index is clamped, so this load
// can be in flight before the number of outputs is known.
DEVICE PlannedRow planned_row(const Rank& me, const CombineSend& args, u32 turn) {
  if (args.mode.listing == BY_TOKEN) {
    return *at(args.plan, me.plan.tokens, lesser(turn, capacity(me) - 1));
  }
  return *at(args.plan, me.plan.rows, lesser(turn, capacity(me) * ROWS_PER_TOKEN - 1));
}

// One piece of one output: a row of y, or if SUMMING the weighted sum of a token's rows.
template <Format FORMAT, bool SUMMING>
struct OutputPiece {
  using Mover = Choose<FORMAT == FP8, RowQuantizer, RowCopy<ROW_BYTES, SUMMING ? 2 : 8>>;
  static constexpr u32 PIECES = Mover::PIECES;
  Mover mover;
  PlannedRow planned;
  WaveArray<Route, TOP_K> terms;

  DEVICE void look_up(const Rank& me, const CombineSend& args, u32 turn) {
    planned = planned_row(me, args, turn);
    if constexpr (SUMMING) {
      const u32 first = TOP_K * lesser(turn, capacity(me) - 1);
      terms.each([&](int k, Route& term) { term = *at(args.plan, me.plan.terms, first + k); });
    }
  }

  DEVICE void load(const CombineSend& args, int piece) {
    const auto row_of_y = [&](u32 row) { return args.y + u64(row) * args.pitch; };
    if constexpr (SUMMING) {
      WaveArray<const u8*, TOP_K> rows;
      WaveArray<float, TOP_K> weights;
      terms.each([&](int k, Route term) {
        rows.mine[k / WAVE] = term.target < 0 ? nullptr : row_of_y(term.target);
        weights.mine[k / WAVE] = term.weight;
      });
      load_sum<PLAIN, lesser(TOP_K, 2)>(mover, piece, rows, weights);
    } else {
      mover.load(row_of_y(planned.row), piece);
    }
  }
};

// Returns how many blocks had rows. The others need not signal, which spares the peers atomics.
template <Format FORMAT, bool SUMMING>
DEVICE int send_outputs(const Rank& me, const CombineSend& args, const OutputTargets& targets,
                        u32 outputs) {
  using Piece = OutputPiece<FORMAT, SUMMING>;
  Piece piece;
  PieceCursor cursor(Piece::PIECES);
  const auto is_wanted = [&] {
    const int peer = rank_in(piece.planned.address);
    return cursor.row < outputs && is_recipient(me, args, peer) && !stays_in_y(me, args, peer);
  };
  piece.look_up(me, args, cursor.row);
  if (is_wanted()) piece.load(args, cursor.piece);  // in flight while the wait ends
  sync_block();
  if (!stays_after_wait() || targets.is_cut_off()) return 0;
  while (cursor.row < outputs) {
    const Address address = piece.planned.address;
    const int current = cursor.piece;
    cursor.advance();
    piece.look_up(me, args, cursor.row);
    if (u8* rows = targets.rows[rank_in(address)]) {
      u8* row = rows + u64(place_in(address)) * row_layout(FORMAT).stride;
      piece.mover.encode(1);
      piece.mover.store(row, row + row_layout(FORMAT).scales_at, current);
    }
    if (is_wanted()) piece.load(args, cursor.piece);
  }
  return lesser<u64>(blocks(), greater<u64>(u64(outputs) * Piece::PIECES, 1));
}

// Tells the peers that read the combine input in place which rows to read.
DEVICE void send_row_numbers(const Rank& me, const CombineSend& args, const OutputTargets& targets,
                             u32 outputs) {
  u32 turn = block() * threads() + thread();
  PlannedRow planned = planned_row(me, args, turn);
  sync_block();
  if (!stays_after_wait()) return;
  for (; turn < outputs; turn += grid_threads(), planned = planned_row(me, args, turn)) {
    if (u32* numbers = targets.row_numbers[rank_in(planned.address)]) {
      numbers[place_in(planned.address)] = planned.row;
    }
  }
}

// This call's receive would take the outputs of one that its host does not know to be outstanding.
DEVICE void check_turn(const Rank& me, const CombineSend& args, const SendState& send) {
  const int outstanding = send.epoch - send.combines;
  if (__builtin_expect(outstanding > args.outstanding, 0)) halt(me, me.index, OUT_OF_TURN);
}

template <Format FORMAT, bool SUMMING>
DEVICE void combine_send(const Rank& me, const CombineSend& args) {
  SHARED OutputTargets targets;
  wait_for_earlier_kernels();

  const u32 outputs = args.failed ? 0 : *at<u32>(args.plan, plan::STARTS, args.mode.listing, WORLD);
  targets.open(me, args);
  const bool in_place = IN_PLACE && FORMAT == PLAIN && !SUMMING && args.mode.input;
  // By rank, a reader knows the rows of its tokens already.
  if (in_place) send_row_numbers(me, args, targets, args.mode.by_rank ? 0 : outputs);
  const bool copies = !in_place || HAS_PUT_PEERS;
  const int copy_blocks = copies ? send_outputs<FORMAT, SUMMING>(me, args, targets, outputs) : 0;
  if (has_left() || !ends_send(args)) return;
  if (block() == 0 && is_bookkeeping_thread()) check_turn(me, args, targets.send);
  signal_arrival(me, COMBINE, targets.send,
                 in_place && !targets.is_cut_off() ? blocks() : copy_blocks);
  if (IN_PLACE && args.held_slots && block() == 0 && thread() == 0) {
    clear_marks(me, args.held_slots);
  }
}

// The copies come last, where no peer waits for them.
template <Format FORMAT, bool SUMMING>
DEVICE void lone_combine_send(const Rank& me, const LoneCombineSend& args) {
  const KeptChoices& choices = args.choices;
  wait_for_earlier_kernels();
  if (const u32 first = spare_thread(); first < choices.count) {
    prefetch((const u8*)(choices.weights + first));
    if (REVISES_IDS) prefetch((const u8*)(choices.ids + first));
  }
  combine_send<FORMAT, SUMMING>(me, args.send);
  ROLLED
  for (u32 choice = spare_thread(); choice < choices.count; choice += grid_threads()) {
    const float weight = choices.weights[choice];
    if (REVISES_IDS) choices.kept_ids[choice] = choices.ids[choice];
    choices.kept_weights[choice] = weight;
  }
}

}  // namespace ll_ep
