// What a rank's experts have made of its own tokens. In a round of a batch, and in a call that is
// one kernel, those outputs skip the heap: the send leaves them in y, and the receive takes them
// from there.
#pragma once

#include "heap.h"
#include "platform/grid.h"
#include "routing/manifest.h"
#include "routing/placement.h"
#include "rows/movers.h"

namespace ll_ep {

enum OwnOutputs {
  OWN_SENT,         // like any other rank's
  OWN_IN_Y,         // each is a term of its token's sum
  OWN_TO_BE_SUMMED  // the send would have summed a token's, and now the receive does
};

// What the send would have put in the inbox for a token's kth choice.
template <OwnOutputs OWN>
DEVICE const u8* own_output(const Rank& me, const CombineReceive& args, int token, int k) {
  if (OWN == OWN_TO_BE_SUMMED) return args.out + u64(token) * ROW_BYTES;
  return args.own_y + u64(*at(args.plan, me.plan.own_rows, token * TOP_K + k)) * args.pitch;
}

// Parks each token's sum in its row of `out`. The lanes that store a piece are those that later
// read it and overwrite it, so no barrier is needed.
template <class Mover>
DEVICE void sum_own_outputs(const Rank& me, const CombineReceive& args) {
  each_piece(args.tokens, Mover::PIECES, [&](u32 token, int piece) {
    WaveArray<const u8*, TOP_K> rows;
    WaveArray<float, TOP_K> weights;
    weights.each([&](int k, float& weight) {
      const u32 choice = token * TOP_K + k, row = *at(args.plan, me.plan.own_rows, choice);
      const Address address = at(args.plan, me.plan.addresses, choice)->by_token;
      weight = at(args.plan, me.plan.choices, choice)->weight;
      const bool is_own = address >= 0 && rank_in(address) == me.index;
      rows.mine[k / WAVE] = is_own ? args.own_y + u64(row) * args.pitch : nullptr;
    });
    Mover mover;
    load_sum<PLAIN, lesser(TOP_K, 2)>(mover, piece, rows, weights);
    mover.store(args.out + u64(token) * ROW_BYTES, nullptr, piece);
  });
}

}  // namespace ll_ep
