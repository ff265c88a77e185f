// Combine, second half: the weighted sum of each token's answers, in the order of its choices.
#pragma once

namespace ll_ep {

struct CombineReceive {
  Rank me;
  u8* plan;
  const float* weights;  // null: those that the plan holds
  u8* out;               // [tokens, HIDDEN]
  int tokens;
};

enum Standing : u8 {
  ANSWERED,
  SILENT,  // its answers are missing
  ROGUE,   // it may have written over anybody's answers
};

// A lost peer can still write the two combines that it had slots for. Until those slots come round
// again it writes only where its own answers belong.
DEVICE Standing standing_of(const Rank& me, int peer, u32 epoch, u32 tag, u32 serial) {
  if (tag == serial) return ANSWERED;
  if (tag != ABSENT) {
    report_mismatch(me, COMBINE, peer);
    return ROGUE;
  }
  const u64 lost = load_flag(at<u64>(me.heap, heap::LOST, peer));
  return !MASKING && lost != 0 && epoch - u32(lost) >= 2 ? ROGUE : SILENT;
}

struct Terms {
  WaveArray<int, TOP_K> rows;  // addresses, until they are resolved
  WaveArray<float, TOP_K> weights;

  DEVICE void load(const CombineReceive& p, int token) {
    const float* from = p.weights ? p.weights : at<float>(p.plan, plan::WEIGHTS);
    rows.each(
        [&](int k, int& row) { row = *at<Address>(p.plan, plan::ADDRESSES, token * TOP_K + k); });
    weights.each([&](int k, float& weight) { weight = from[token * TOP_K + k]; });
  }

  // A term that cannot be had gets a NaN weight, so that the sum cannot pass for right.
  DEVICE void resolve(const Standing* standings, bool spoilt) {
    rows.each([&](int k, int& row) {
      const Address address = row;
      const bool silent = address >= 0 && standings[rank_in(address)] == SILENT;
      if (spoilt || address == MISROUTED || (silent && !MASKING)) {
        row = 0;
        weights.mine[k / WAVE] = float_of(MAGNITUDE);
      } else if (address == UNROUTED || silent) {
        row = -1;
      } else {
        row = first_return_row(rank_in(address)) + place_in(address);
      }
    });
  }
};

DEVICE void combine_receive(const CombineReceive& p) {
  SHARED Inlets inlets;
  SHARED Standing standings[WORLD];
  constexpr u32 PIECES = RowSum::PIECES;
  const u32 items = p.tokens * PIECES;
  u32 item = wave() * blocks() + block();
  await_earlier_kernels();

  Terms terms;
  if (item < items) terms.load(p, item / PIECES);
  const u32 serial = *at<u32>(p.plan, plan::SERIAL);
  u32 spoilt = *at<u32>(p.plan, plan::SPOILT);
  await_inlets(p.me, COMBINE, inlets, [&](int peer, u32 epoch, u32 tag) {
    standings[peer] = standing_of(p.me, peer, epoch, tag, serial);
  });
  sync_block();
  for (int peer = lane(); peer < WORLD; peer += WAVE) spoilt |= standings[peer] == ROGUE;
  spoilt = wave_or(spoilt);

  const u8* returns = at(p.me.heap, heap::RETURNS, inlets.epoch % 2);
  while (item < items) {
    Terms current = terms;
    const u32 next = item + WAVES * blocks();
    if (next < items) terms.load(p, next / PIECES);
    current.resolve(standings, spoilt);
    RowSum::run(p.out + u64(item / PIECES) * ROW_BYTES, item % PIECES, returns, current.rows,
                current.weights);
    item = next;
  }
  acknowledge(p.me, COMBINE, inlets);
}

}  // namespace ll_ep
