// Combine, first half: each expert row goes to the place that its token's rank chose for it.
#pragma once

namespace ll_ep {

struct CombineSend {
  Rank me;
  u8* plan;
  const u8* y;  // [experts, CAPACITY, HIDDEN]
};

DEVICE u8* returns_of(u8* peer_heap, const Rank& me, u32 epoch, u32 place) {
  return at(peer_heap, heap::RETURNS, epoch % 2, first_return_row(me.index) + place);
}

struct ReturningPiece {
  static constexpr u32 PIECES = RowCopy<ROW_BYTES>::PIECES;
  RowCopy<ROW_BYTES> data;
  PlannedRow planned;

  // Safe before the number of rows is known, so that both loads are in flight together.
  DEVICE void look_up(const CombineSend& p, u64 item) {
    planned =
        *at<PlannedRow>(p.plan, plan::ROWS, lesser<u64>(item / PIECES, WORLD * PAIR_ROWS - 1));
  }

  DEVICE void load(const CombineSend& p, u64 item) {
    data.load(p.y + u64(planned.row) * ROW_BYTES, item % PIECES);
  }

  // Staged rows keep the order of the plan, in which each peer's rows are consecutive.
  DEVICE void store(const Rank& me, const Outlets& outlets, Address answer, u64 item) const {
    const int peer = rank_in(answer);
    if (u8* peer_heap = outlets.heaps[peer]) {
      data.store(returns_of(peer_heap, me, outlets.epoch, place_in(answer)), item % PIECES);
    } else if (STAGED && outlets.staged[peer]) {
      data.store(at(me.heap, heap::STAGED_RETURNS, item / PIECES), item % PIECES);
    }
  }
};

DEVICE void combine_send(const CombineSend& p) {
  SHARED Outlets outlets;
  await_earlier_kernels();

  ReturningPiece piece;
  u64 item = wave() * blocks() + block();
  piece.look_up(p, item);
  const u32 serial = *at<u32>(p.plan, plan::SERIAL);
  const u64 items = u64(*at<u32>(p.plan, plan::SOURCE_STARTS, WORLD)) * ReturningPiece::PIECES;
  // Blocks without rows leave, which spares the peers their atomics.
  const int senders = lesser<u64>(blocks(), greater<u64>(items, 1));
  if (block() >= senders) return;

  if (item < items) piece.load(p, item);
  open_outlets(p.me, COMBINE, outlets, [&](int peer, u32 epoch) {
    if (block() != 0 || !outlets.heaps[peer]) return;
    store_flag(&arrival_at(outlets.heaps[peer], p.me, COMBINE, epoch)->tag, serial);
  });
  sync_block();
  while (item < items) {
    const Address answer = piece.planned.answer;
    const u64 next = item + WAVES * blocks();
    if (next < items) piece.look_up(p, next);
    piece.store(p.me, outlets, answer, item);
    if (next < items) piece.load(p, next);
    item = next;
  }
  announce(p.me, COMBINE, outlets, senders);
}

}  // namespace ll_ep
