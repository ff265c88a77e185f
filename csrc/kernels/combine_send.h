// Combine, first half: each expert output goes to the place that its token's rank chose for it.
#pragma once

#include "heap.h"
#include "platform/grid.h"
#include "routing/combine_mode.h"
#include "routing/placement.h"
#include "rows/movers.h"
#include "rows/tree.h"
#include "sync/credits.h"
#include "sync/handover.h"
#include "sync/held_slots.h"
#include "sync/passes.h"
#include "testing/mirror.h"

namespace ll_ep {

DEVICE bool stays_in_y(const Rank& me, const CombineSend& args, int peer) {
  return args.keeps_own_rows && peer == me.index;
}

constexpr bool MAY_OVERFLOW = WORLD * ROWS_PER_TOKEN > STAGED_SHARES* TOP_K;

DEVICE bool fits_staging(const Rank& me, u8* plan, const CombineMode& mode) {
  const u64 outputs = *at<u32>(plan, plan::STARTS, mode.listing, WORLD);
  return !MAY_OVERFLOW || outputs * stride_of(mode) <= room_for_outputs(me);
}

// Whether they are staged for the node's sums, and so are not posted yet.
DEVICE bool offers_outputs(const Rank& me, const CombineSend& args) {
  return RELAYS && args.mode.by_node && fits_staging(me, args.plan, args.mode);
}

DEVICE bool streams(const CombineSend& args) { return HAS_PUT_PEERS && args.head_rows > 0; }

// Of each message. Outputs that overflow staging are posted whole.
DEVICE u32 head_rows(const Rank& me, const CombineSend& args) {
  return streams(args) && fits_staging(me, args.plan, args.mode) ? args.head_rows : 0;
}

// What the plan says of one peer's outputs.
struct PlannedOutputs {
  const CombineMode& mode;
  OutputRange range;
  u32 serial, small_tokens;
  StoredHome home;

  DEVICE u32 small_lines() const { return small_combine_lines(mode, small_tokens); }
};

// A block's view of where the outputs go, in shared memory.
struct OutputTargets {
  SendState send;
  u8* rows[WORLD];          // null if the peer gets no rows
  u32* row_numbers[WORLD];  // null unless it reads the combine input in place

  // A barrier and stays_after_wait() must follow.
  template <class Output>
  DEVICE void open(const Rank& me, const CombineSend& args) {
    using Way = typename Output::Way;
    const int listing = args.mode.listing;
    const bool offers = offers_outputs(me, args);
    bool is_overwritten = false;
    const auto look_up = [&](int peer) {
      const u32* starts = at<u32>(args.plan, plan::STARTS, listing, peer);
      const u32 first_place = *at<u32>(args.plan, plan::FIRST_PLACES, RELAYS ? listing : 0, peer);
      if (IN_PLACE && block() == 0) is_overwritten = have_been_used(me, args.marked_slots);
      rows[peer] = nullptr;
      if (IN_PLACE) row_numbers[peer] = nullptr;
      return PlannedOutputs{
          args.mode,
          {first_place, starts[0], starts[!args.failed], Output::stride_in(args.mode)},
          *at<u32>(args.plan, plan::SERIAL),
          Way::MAY_POLL ? *at<u32>(args.plan, plan::SMALL_TOKENS) : 0,
          Output::IS_AS_IN_Y && args.has_homes ? *at<StoredHome>(args.plan, plan::HOMES, peer)
                                               : StoredHome{}};
    };
    const auto opened = [&](int peer, auto path, u32 epoch, bool is_polled,
                            const PlannedOutputs& planned) {
      if (is_overwritten) halt(me, me.index, SLOT_OVERWRITTEN);
      const OutputRange& range = planned.range;
      const bool is_elsewhere = planned.home.is_open && planned.home.epoch != epoch;
      if (__builtin_expect(is_elsewhere, 0)) halt(me, me.index, OUT_OF_TURN);
      // The peer would otherwise sum whatever an earlier combine has left in its inbox.
      const Withheld withheld = args.failed || is_overwritten || is_elsewhere ? EXPERTS_FAILED
                                : range.first_place == ABSENT                 ? DISPATCH_MISSED
                                                                              : NOT_WITHHELD;
      const u32 joint = combine_tag::JOINT.pack(offers && path.SHARES_MEMORY && !withheld);
      const u32 tag =
          tag_of(args.mode, planned.serial, withheld) | joint | combine_tag::POLLED.pack(is_polled);
      if (block() == 0) path.describe_combine(epoch, tag, range, head_rows(me, args));
      if constexpr (IN_PLACE && path.SHARES_MEMORY) {
        if (args.mode.input) {
          row_numbers[peer] =
              input_row_numbers(me, path.heap, path.sender(), epoch) + range.first_place;
          return;
        }
      }
      if (stays_in_y(me, args, peer) || planned.home.is_open) return;
      rows[peer] = path.outputs_target(epoch, range);
    };
    wait_for_credit<Way>(me, COMBINE, send, look_up, opened);
  }

  // All lanes of a wave ask together.
  DEVICE bool wants_any_rows() const {
    bool wants = false;
    for (int peer = lane(); peer < WORLD; peer += WAVE) wants |= rows[peer] != nullptr;
    return wave_or(wants);
  }

  // A relay takes this rank's arrival to mean that its outputs for all peers are there. So on that
  // route a rank that has lost any peer stores and signals nothing. A whole wave asks together.
  DEVICE bool is_cut_off() const { return RELAYS && send.has_lost_any(); }

  // Done by one block, before it signals.
  DEVICE void offer_to_relays(const Rank& me) const {
    if (is_cut_off()) return;
    each_watched_peer([&](int peer) {
      if (send.peers[peer].path != PUT_PATH) return;
      RelayPath{{me, peer}}.offer_outputs(send.epoch, rows[peer]);
    });
  }
};

// Outputs are taken in the plan's order; see routing/turns.h. The index is clamped, so this load
// can be in flight before the number of outputs is known.
DEVICE PlannedRow planned_row(const Rank& me, const CombineSend& args, u32 turn) {
  if (args.mode.listing == BY_TOKEN) {
    return *at(args.plan, me.plan.tokens, lesser(turn, capacity(me) - 1));
  }
  return *at(args.plan, me.plan.rows, lesser(turn, capacity(me) * ROWS_PER_TOKEN - 1));
}

// One piece of an output that is a row of y.
template <Format FORMAT, class WAY = Counted>
struct RowOutput {
  using Way = WAY;
  using Mover = Choose<FORMAT == FP8, RowQuantizer, RowCopy<ROW_BYTES, Way::MAY_POLL ? 4 : 8>>;
  static constexpr bool IS_AS_IN_Y = FORMAT == PLAIN;
  static constexpr u64 STRIDE = row_layout(FORMAT).stride;
  Mover mover;
  PlannedRow planned;

  static DEVICE u64 stride_in(const CombineMode& mode) { return row_stride_of(mode); }

  DEVICE RowOutput(const CombineSend&) {}
  DEVICE u32 pieces() const { return Mover::PIECES; }

  DEVICE void look_up(const Rank& me, const CombineSend& args, u32 turn) {
    planned = planned_row(me, args, turn);
  }

  DEVICE void load(const CombineSend& args, int piece) {
    mover.load(args.y + u64(planned.row) * args.pitch, piece);
  }

  DEVICE int largest() const { return mover.largest(); }

  DEVICE void store(u8* row, int piece, Way way) {
    mover.encode(1);
    mover.store(row, row + row_layout(FORMAT).scales_at, piece, way);
  }
};

using PolledOutput = RowOutput<PLAIN, Polled>;

// One piece of an output that is this rank's subtree for a token. By rank that is one row of y.
template <int BITS>
struct SumOutput {
  using Way = Counted;
  static constexpr int WORDS_IN_FLIGHT = 12;  // few sums have more than three terms
  static constexpr bool IS_AS_IN_Y = false;
  static constexpr u64 STRIDE = block_stride(BITS);
  const OctetPieces cut;
  PlannedRow planned;
  WaveArray<Term, TOP_K> terms;
  Tree<TOP_K> tree;

  static DEVICE u64 stride_in(const CombineMode&) { return STRIDE; }

  // Peers have likely sent as many tokens as this rank.
  DEVICE SumOutput(const CombineSend& args)
      : cut(OctetPieces::for_rows(args.tokens * lesser(TOP_K, WORLD))) {}
  DEVICE u32 pieces() const { return cut.count(); }

  DEVICE void look_up(const Rank& me, const CombineSend& args, u32 turn) {
    const u32 listed = lesser(turn, capacity(me) - 1);
    planned = *at(args.plan, me.plan.tokens, listed);
    terms.each(
        [&](int k, Term& term) { term = *at(args.plan, me.plan.terms, listed * TOP_K + k); });
  }

  // The sums that wait for their sibling leave no registers for a whole piece, so it is only
  // brought into the cache.
  DEVICE void load(const CombineSend& args, int piece) {
    constexpr int OCTET_BYTES = BLOCK_CHANNELS * ELEMENT_BYTES;
    const int begin = cut.first_octet(piece) * OCTET_BYTES;
    const int end = lesser(cut.end_octet(piece) * OCTET_BYTES, ROW_BYTES);
    WaveArray<const u8*, TOP_K> rows;
    WaveArray<float, TOP_K> weights;
    WaveArray<u32, TOP_K> keys;
    terms.each([&](int k, Term term) {
      if (args.mode.by_rank) term = {k == 0 ? int(planned.row) : -1, 1, 0};
      if (term.row < 0) return;
      rows.mine[k / WAVE] = args.y + u64(term.row) * args.pitch;
      weights.mine[k / WAVE] = term.weight;
      keys.mine[k / WAVE] = key_of_choice(term.expert, k);
      prefetch(rows.mine[k / WAVE] + begin, end - begin);
    });
    tree = Tree<TOP_K>::of<choice_key_bits(LOCAL_EXPERTS)>(rows, weights, keys);
  }

  DEVICE int largest() const { return 0; }  // sums are never polled

  DEVICE void store(u8* row, int piece, Way) const {
    const bool is_short = tree.count == 1 || tree.count == 2;
    if (is_short) return tree.store_short_sum<RowOctet<PLAIN>, BITS>(row, cut, piece);
    tree.store_sum<RowOctet<PLAIN>, WORDS_IN_FLIGHT, BITS>(row, cut, piece);
  }
};

// Returns how many blocks had rows. The others need not signal, which spares the peers atomics.
// `piece` has looked up the wave's first output.
template <class Output>
DEVICE int send_outputs(const Rank& me, const CombineSend& args, const OutputTargets& targets,
                        Output& piece, u32 outputs, Pass pass) {
  PieceCursor cursor(piece.pieces());
  const auto is_in_pass = [&] {
    if (cursor.row >= outputs) return false;
    const Address address = piece.planned.address;
    if (!streams(args)) return true;
    const bool is_head =
        u32(place_in(address)) < args.head_rows && is_put_peer(me, rank_in(address));
    return is_head == (pass == HEAD_PASS);
  };
  const auto load = [&] {
    const bool is_wanted = is_in_pass() && !stays_in_y(me, args, rank_in(piece.planned.address));
    if (is_wanted) piece.load(args, cursor.piece);
    return is_wanted;
  };
  bool is_loaded = load();  // in flight while the wait ends
  sync_block();
  if (!stays_after_wait() || targets.is_cut_off()) return 0;
  if (Output::IS_AS_IN_Y && args.has_homes && !targets.wants_any_rows()) return 1;
  while (cursor.row < outputs) {
    const Address address = piece.planned.address;
    const int current = cursor.piece;
    cursor.advance();
    piece.look_up(me, args, cursor.row);
    u8* rows = targets.rows[rank_in(address)];
    if (rows && (is_loaded || !HAS_PUT_PEERS)) {
      u8* row = rows + u64(place_in(address)) * Output::STRIDE;
      const auto store = [&](auto way) {
        piece.store(row, current, way);
        if (crosses_wire(rank_in(address))) piece.store(across_wire(me, row), current, way);
      };
      typename Output::Way(targets.send.shift).send([&] { return piece.largest(); }, store);
    }
    is_loaded = load();
  }
  return lesser<u64>(blocks(), greater<u64>(u64(outputs) * piece.pieces(), 1));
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

template <class Output>
DEVICE void combine_send(const Rank& me, const CombineSend& args) {
  SHARED OutputTargets targets;
  wait_for_earlier_kernels();

  const u32 outputs = args.failed ? 0 : *at<u32>(args.plan, plan::STARTS, args.mode.listing, WORLD);
  const bool offers = offers_outputs(me, args);
  Output piece(args);
  const auto look_up_first = [&] { piece.look_up(me, args, PieceCursor(piece.pieces()).row); };
  look_up_first();  // in flight with the credits
  targets.open<Output>(me, args);
  const bool in_place = IN_PLACE && Output::IS_AS_IN_Y && args.mode.input;
  // By rank, a reader knows the rows of its tokens already.
  if (in_place) send_row_numbers(me, args, targets, args.mode.by_rank ? 0 : outputs);
  int copy_blocks = 0;
  ROLLED
  for (Pass pass = streams(args) ? HEAD_PASS : LAST_PASS;; pass = LAST_PASS) {
    if (!in_place || HAS_PUT_PEERS)
      copy_blocks = send_outputs(me, args, targets, piece, outputs, pass);
    if (has_left()) return;
    if (pass == LAST_PASS) break;
    end_head_pass(me);
    look_up_first();
  }
  if (!offers) end_pass(me, COMBINE, LAST_PASS);
  if (offers && block() == 0) targets.offer_to_relays(me);
  if (block() == 0 && is_bookkeeping_thread()) check_turn(me, args, targets.send);
  signal_arrival<typename Output::Way>(me, COMBINE, targets.send,
                                       in_place && !targets.is_cut_off() ? blocks() : copy_blocks);
  if (IN_PLACE && args.held_slots && block() == 0 && thread() == 0) {
    clear_marks(me, args.held_slots);
  }
}

// The copies come last, where no peer waits for them.
template <class Output>
DEVICE void lone_combine_send(const Rank& me, const LoneCombineSend& args) {
  const KeptChoices& choices = args.choices;
  wait_for_earlier_kernels();
  if (const u32 first = spare_thread(); first < choices.count) {
    prefetch((const u8*)(choices.weights + first));
    if (REVISES_IDS) prefetch((const u8*)(choices.ids + first));
  }
  combine_send<Output>(me, args.send);
  ROLLED
  for (u32 choice = spare_thread(); choice < choices.count; choice += grid_threads()) {
    const float weight = choices.weights[choice];
    if (REVISES_IDS) choices.kept_ids[choice] = choices.ids[choice];
    choices.kept_weights[choice] = weight;
  }
}

}  // namespace ll_ep
