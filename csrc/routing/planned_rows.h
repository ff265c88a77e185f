// What a dispatch's receive records in the plan about each row, for the combine. Where the row lies
// in the result is for the receive to say.
#pragma once

#include "routing/placement.h"
#include "routing/received.h"
#include "routing/turns.h"

namespace ll_ep {

// Enters a token in the plan's list of received tokens, and returns its place there.
DEVICE u32 record_token(const Rank& me, u8* plan, const Manifests& manifests, int source, int token,
                        TokenBitmap bitmap) {
  const u32* starts = manifests.starts[BY_TOKEN];
  const u32 index = index_of(bitmap, token);
  const u32 turn = turn_of(me, starts[source] + index, starts[WORLD]);
  *at(plan, me.plan.tokens, turn) = {u32(source * me.max_tokens + token),
                                     address_of(source, index)};
  return turn;
}

// The weight of a row. A token that names an expert several times counts that row as often, so its
// weight is the mean of theirs.
DEVICE float mean_weight(WaveArray<Route, TOP_K>& routes, int expert) {
  static_assert(TOP_K <= 32, "a word has a bit for each choice");
  WaveArray<float, TOP_K> weights = {};
  u32 choices = 0;
  routes.each([&](int k, Route route) {
    weights.mine[k / WAVE] = route.weight;
    if (route.target == expert) choices |= 1u << k;
  });
  choices = wave_or(choices);
  float sum = 0;
  ROLLED
  for (u32 rest = choices; rest; rest &= rest - 1) sum = add(sum, weights[lowest_bit(rest)]);
  if ((choices & (choices - 1)) == 0) return sum;
  // Dividing floats is a call, around which registers would be spilled.
  return multiply(sum, multiply((1u << 31) / count_bits(choices), 0x1p-31f));
}

// Enters a row that stands for one expert, and returns its weight. The caller loads the token's
// bitmap and routes, so that they can be in flight while it finds the row. Done by one wave.
DEVICE float record_entry(const Rank& me, u8* plan, const Manifests& manifests, const Entry& entry,
                          TokenBitmap bitmap, WaveArray<Route, TOP_K>& routes, u32 row,
                          bool is_unweighted = false) {
  const int source = entry.source, token = entry.token, expert = entry.expert;
  // A combine that sums on this rank first finds each token's rows among its terms.
  const u32 first_term = TOP_K * record_token(me, plan, manifests, source, token, bitmap);
  routes.each([&](int k, Route route) {
    if (route.target >= 0 && route.target != expert) return;  // that expert's row enters itself
    *at(plan, me.plan.terms, first_term + k) = {route.target < 0 ? -1 : int(row),
                                                is_unweighted ? 1.0f : route.weight, expert};
    const bool is_own = source == me.index && route.target == expert;
    if (is_own) *at(plan, me.plan.own_rows, token * TOP_K + k) = row;
  });
  if (lane() == 0) {
    const u32* starts = manifests.starts[BY_ENTRY];
    const u32 turn = turn_of(me, starts[source] + entry.index, starts[WORLD]);
    *at(plan, me.plan.rows, turn) = {row, address_of(source, entry.index)};
  }
  return mean_weight(routes, expert);
}

}  // namespace ll_ep
