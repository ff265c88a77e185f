// Dispatch, second half. The manifests, end to end, list every row of the result. A wave takes a
// piece of one row and finds its place from the manifests alone, so blocks never wait for each
// other.
#pragma once

namespace ll_ep {

struct DispatchReceive {
  Rank me;
  u8* plan;
  u8* x;          // [experts, CAPACITY, HIDDEN]
  float* scales;  // [experts, FP8_GROUPS, CAPACITY]
};

// A row of the result as the plan records it for combine.
struct alignas(8) PlannedRow {
  u32 row;
  Address answer;
};

template <Format FORMAT>
struct IncomingPiece {
  static constexpr int BYTES = FORMAT == FP8 ? HIDDEN : ROW_BYTES;
  static constexpr u32 PIECES = RowCopy<BYTES>::PIECES;
  static constexpr int GROUPS = FORMAT == FP8 ? FP8_GROUPS : 0;
  static constexpr int PIECE_GROUPS = ceil_div(FP8_GROUPS, PIECES);
  RowCopy<BYTES> data;
  WaveArray<float, PIECE_GROUPS> scales;

  template <class Visit>
  DEVICE void each_scale(int piece, Visit visit) {
    scales.each([&](int i, float& scale) {
      if (piece * PIECE_GROUPS + i < GROUPS) visit(piece * PIECE_GROUPS + i, scale);
    });
  }

  DEVICE void load(const u8* wire, int piece) {
    data.load(wire, piece);
    const float* from = (const float*)(wire + FP8_SCALES_AT);
    each_scale(piece, [&](int group, float& scale) { scale = from[group]; });
  }

  DEVICE void store(const DispatchReceive& p, u64 expert, u32 place, int piece) {
    data.store(p.x + (expert * CAPACITY + place) * BYTES, piece);
    each_scale(piece, [&](int group, float scale) {
      p.scales[(expert * GROUPS + group) * CAPACITY + place] = scale;
    });
  }
};

// What has arrived, in shared memory.
struct Delivery {
  u8* heap;
  int slot;
  const u32* starts;  // of each source's rows, in the list of all rows

  DEVICE u8* manifest_of(int source) const { return at(heap, heap::MANIFESTS, slot, source); }
  DEVICE bool has_rows(int source) const { return starts[source + 1] > starts[source]; }

  DEVICE u32 first_entry(int source, int expert) const {
    return *at<u32>(manifest_of(source), manifest::STARTS, expert);
  }

  DEVICE u32 rows_for(int source, int expert) const {
    return has_rows(source) ? first_entry(source, expert + 1) - first_entry(source, expert) : 0;
  }

  DEVICE int source_of(u32 row) const {
    u32 passed = 0;
    for (int source = lane(); source < WORLD; source += WAVE) passed += starts[source + 1] <= row;
    return wave_sum(passed);
  }

  DEVICE u32 rows_before(int source, int expert) const {
    u32 rows = 0;
    for (int first = 0; first < WORLD; first += WAVE) {
      if (first + lane() < source) rows += rows_for(first + lane(), expert);
    }
    return wave_sum(rows);
  }
};

template <Format FORMAT>
DEVICE void unpack_piece(const DispatchReceive& p, const Delivery& delivery, u32 row, int piece) {
  const int source = delivery.source_of(row);
  const u32 index = row - delivery.starts[source];
  const u32 entry = *at<u32>(delivery.manifest_of(source), manifest::ENTRIES, index);
  const u32 first_place = *at<u32>(delivery.manifest_of(source), manifest::FIRST_PLACE);
  const int expert = expert_in(entry), token = token_in(entry);

  IncomingPiece<FORMAT> incoming;
  incoming.load(at(p.me.heap, heap::INBOX, delivery.slot, source) + token * Wire<FORMAT>::STRIDE,
                piece);
  const u32 first_entry = delivery.first_entry(source, expert);
  const u32 place = delivery.rows_before(source, expert) + index - first_entry;
  incoming.store(p, expert, place, piece);

  if (piece != 0 || lane() != 0) return;
  const u32 result_row = expert * CAPACITY + place;
  *at<int>(p.plan, plan::SRC_RANK, result_row) = source;
  *at<int>(p.plan, plan::SRC_TOKEN, result_row) = token;
  *at<PlannedRow>(p.plan, plan::ROWS, row) = {result_row, address_of(source, first_place + index)};
}

// The last waves of the grid do this, as they are the last to get rows.
DEVICE void count_rows(const DispatchReceive& p, const Delivery& delivery) {
  const int experts = first_expert(p.me.index + 1) - first_expert(p.me.index);
  const int waves = WAVES * blocks();
  for (int expert = waves - 1 - (wave() * blocks() + block()); expert < experts; expert += waves) {
    const u32 rows = delivery.rows_before(WORLD, expert);
    if (lane() != 0) continue;
    *at<u32>(p.plan, plan::COUNTS, expert) = rows;
    add_to_flag(at<u64>(p.me.heap, heap::EXPERT_TOKENS, expert), u64(rows));
  }
}

// Rows in another format are dropped, so nobody will answer them: the result is spoilt.
DEVICE void record_call(const DispatchReceive& p, Format format, const Inlets& inlets,
                        const u32* starts) {
  u32 spoilt = 0;
  for (int peer = lane(); peer < WORLD; peer += WAVE) {
    *at<u32>(p.plan, plan::SOURCE_STARTS, peer) = starts[peer];
    if (inlets.tags[peer] == ABSENT || format_in(inlets.tags[peer]) == format) continue;
    report_mismatch(p.me, DISPATCH, peer);
    spoilt = 1;
  }
  spoilt = wave_or(spoilt);
  if (lane() != 0) return;
  *at<u32>(p.plan, plan::SOURCE_STARTS, WORLD) = starts[WORLD];
  *at<u32>(p.plan, plan::SPOILT) = spoilt;
  *at<u32>(p.plan, plan::SERIAL) = inlets.epoch & MAGNITUDE;
}

template <Format FORMAT>
DEVICE void dispatch_receive(const DispatchReceive& p) {
  SHARED Inlets inlets;
  SHARED u32 starts[WORLD + 1];
  await_earlier_kernels();

  await_inlets(p.me, DISPATCH, inlets, [](int, u32, u32) {});
  WORLD > WAVE ? sync_block() : sync_wave();
  if (wave() == WAVES - 1) {
    running_totals<WORLD>(starts, WORLD, 0, [&](int peer) {
      return format_in(inlets.tags[peer]) == FORMAT ? entries_in(inlets.tags[peer]) : 0;
    });
  }
  sync_block();

  const Delivery delivery{p.me.heap, int(inlets.epoch % 2), starts};
  constexpr u32 PIECES = IncomingPiece<FORMAT>::PIECES;
  const u64 items = u64(starts[WORLD]) * PIECES;
  for (u64 item = wave() * blocks() + block(); item < items; item += WAVES * blocks()) {
    unpack_piece<FORMAT>(p, delivery, item / PIECES, item % PIECES);
  }
  count_rows(p, delivery);
  if (block() == 0 && wave() == WAVES - 1) record_call(p, FORMAT, inlets, starts);
  acknowledge(p.me, DISPATCH, inlets);
}

}  // namespace ll_ep
