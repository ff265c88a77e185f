// Combine, first half: each answer goes to the place that its token's rank chose for it.
#pragma once

namespace ll_ep {

struct CombineMode {
  u8 listing;
  u8 by_rank;  // y has a row for each token, which is that token's sum already
  u8 fp8;
  u8 input;  // 0, or 1 + the slot of the combine input that y is

  DEVICE u64 stride() const { return fp8 ? row_layout(FP8).stride : row_layout(PLAIN).stride; }

  // Ranks must agree on all but the input.
  DEVICE u32 tag(u32 serial) const {
    return (serial & 0xffffff) | listing << 24 | fp8 << 25 | input << 26;
  }
};

DEVICE int input_in(u32 tag) { return IN_PLACE ? tag >> 26 : 0; }

struct CombineSend {
  Rank me;
  u8* plan;
  const u8* y;
  CombineMode mode;
  u32 pitch;  // DeepEP's zero-copy buffer has gaps between its rows

  DEVICE const u8* row(u64 index) const { return y + index * (DEEP_EP ? pitch : ROW_BYTES); }
};

// The answers of one writer begin here, each mode.stride() after the last.
DEVICE u8* combine_inbox_of(u8* token_heap, int writer, u32 epoch) {
  return at(token_heap, heap::COMBINE_INBOX, epoch % 2, inbox_part(writer));
}

DEVICE u32* input_rows_of(u8* token_heap, int writer, u32 epoch) {
  return at<u32>(token_heap, heap::INPUT_ROWS, epoch % 2, inbox_part(writer));
}

// A block's view of where the answers go, in shared memory.
struct OutputTargets {
  SendState send;
  u8* rows[WORLD];  // null if the peer gets no rows
  u32* row_numbers[WORLD];

  DEVICE void open(const CombineSend& p) {
    const Rank& me = p.me;
    u32 serial = 0, first_places[WATCHED];
    each_watched_peer([&](int peer) {
      serial = *at<u32>(p.plan, plan::SERIAL);
      first_places[peer / LEAST_THREADS] = *at<u32>(p.plan, plan::FIRST_PLACES, peer);
    });
    wait_for_credit(me, COMBINE, send, [&](int peer, u32 epoch) {
      const u32 first = first_places[peer / LEAST_THREADS];
      u8* peer_heap = send.heaps[peer];
      rows[peer] =
          HAS_PUT_PEERS && send.staged[peer] ? staging(me, heap::STAGED_OUTPUTS, peer) : nullptr;
      if (!peer_heap) return;
      if (!p.mode.input)
        rows[peer] = combine_inbox_of(peer_heap, me.index, epoch) + first * p.mode.stride();
      row_numbers[peer] = input_rows_of(peer_heap, me.index, epoch) + first;
      if (block() == 0) set_tag(peer_heap, me, COMBINE, epoch, p.mode.tag(serial));
    });
  }
};

// Safe before the number of answers is known, so that both loads are in flight together.
DEVICE PlannedRow planned_row(const CombineSend& p, u32 listed) {
  if (p.mode.listing == BY_TOKEN) {
    return *at<PlannedRow>(p.plan, plan::TOKENS, lesser<u32>(listed, CAPACITY - 1));
  }
  return *at<PlannedRow>(p.plan, plan::ROWS, lesser<u32>(listed, WORLD * PAIR_ROWS - 1));
}

// One piece of one answer: a row of y, or if SUMMING the weighted sum of a token's rows.
template <Format FORMAT, bool SUMMING>
struct OutputPiece {
  using Mover = Choose<FORMAT == FP8, RowQuantizer<FP8>, RowCopy<ROW_BYTES, SUMMING ? 2 : 8>>;
  static constexpr u32 PIECES = Mover::PIECES;
  Mover mover;
  PlannedRow planned;
  WaveArray<Route, TOP_K> terms;

  DEVICE void look_up(const CombineSend& p, u32 listed) {
    planned = planned_row(p, listed);
    if constexpr (SUMMING) {
      listed = lesser<u32>(listed, CAPACITY - 1);
      terms.each([&](int k, Route& term) { term = *at<Route>(p.plan, plan::TERMS, listed, k); });
    }
  }

  DEVICE void load(const CombineSend& p, int piece) {
    if constexpr (SUMMING) {
      WaveArray<const u8*, TOP_K> rows;
      WaveArray<float, TOP_K> weights;
      terms.each([&](int k, Route term) {
        rows.mine[k / WAVE] = term.target < 0 ? nullptr : p.row(term.target);
        weights.mine[k / WAVE] = term.weight;
      });
      load_sum<PLAIN, lesser(TOP_K, 2)>(mover, piece, rows, weights);
    } else {
      mover.load(p.row(planned.row), piece);
    }
  }
};

// Returns how many blocks had rows. The others stay silent, which spares the peers their atomics.
template <Format FORMAT, bool SUMMING>
DEVICE int send_outputs(const CombineSend& p, const OutputTargets& targets, u32 outputs) {
  using Piece = OutputPiece<FORMAT, SUMMING>;
  Piece piece;
  PieceCursor<Piece::PIECES> cursor;
  piece.look_up(p, cursor.row);
  if (cursor.row < outputs) piece.load(p, cursor.piece);
  sync_block();  // the outlets are open
  while (cursor.row < outputs) {
    const Address answer = piece.planned.answer;
    const int current = cursor.piece;
    cursor.advance();
    piece.look_up(p, cursor.row);
    piece.mover.encode(1);
    if (u8* rows = targets.rows[rank_in(answer)]) {
      u8* row = rows + u64(place_in(answer)) * row_layout(FORMAT).stride;
      piece.mover.store(row, row + row_layout(FORMAT).scales_at, current);
    }
    if (cursor.row < outputs) piece.load(p, cursor.piece);
  }
  return lesser<u64>(blocks(), greater<u64>(u64(outputs) * Piece::PIECES, 1));
}

// Tells the mapped peers which rows of the input to read. By rank they know already.
DEVICE void send_row_numbers(const CombineSend& p, const OutputTargets& targets, u32 outputs) {
  u32 listed = block() * threads() + thread();
  PlannedRow planned = planned_row(p, listed);
  sync_block();  // the outlets are open
  for (; listed < outputs; listed += grid_threads(), planned = planned_row(p, listed)) {
    const int peer = rank_in(planned.answer);
    if (targets.send.heaps[peer]) targets.row_numbers[peer][place_in(planned.answer)] = planned.row;
  }
}

template <Format FORMAT, bool SUMMING>
DEVICE void combine_send(const CombineSend& p) {
  SHARED OutputTargets targets;
  wait_for_earlier_kernels();

  const u32 outputs = *at<u32>(p.plan, plan::STARTS, p.mode.listing, WORLD);
  targets.open(p);
  const bool pulled = IN_PLACE && FORMAT == PLAIN && !SUMMING && p.mode.input;
  if (pulled && !p.mode.by_rank) send_row_numbers(p, targets, outputs);
  const int copy_blocks =
      !pulled || HAS_PUT_PEERS ? send_outputs<FORMAT, SUMMING>(p, targets, outputs) : 0;
  signal_arrival(p.me, COMBINE, targets.send, pulled ? blocks() : copy_blocks);
}

}  // namespace ll_ep
