// The second half of one round of a batch. Its first half is an ordinary dispatch's, and so is the
// plan that it leaves for a combine. Only the rows go elsewhere: to their places in the whole
// result.
#pragma once

#include "kernels/dispatch_receive.h"
#include "kernels/round_copy.h"
#include "routing/places.h"
#include "routing/planned_rows.h"
#include "routing/totals.h"
#include "routing/turns.h"
#include "rows/bytes.h"
#include "sync/overlap.h"

namespace ll_ep {

// Each row has an id and a weight: one of a packed result, and one for each choice of a dense one.
DEVICE void set_label(const RoundReceive& args, u64 label, int expert, float weight) {
  if (args.id_bytes == 8) ((i64*)args.ids)[label] = expert;
  if (args.id_bytes == 4) ((int*)args.ids)[label] = expert;
  args.weights[label] = weight;
}

// Done by `markers` threads, of which this one has the given number.
DEVICE void mark_unused(const Places& places, u32 begin, u32 end, u32 number, u32 markers) {
  const u64 labels = places.is_dense() ? TOP_K : 1;
  ROLLED
  for (u64 i = begin * labels + number; i < lesser(end, places.args.rows) * labels; i += markers) {
    set_label(places.args, i, -1, 0);
  }
}

// Enters and labels a row that stands for a token. Done by one wave.
DEVICE void record_dense_row(const Rank& me, const Places& places, u32 listed,
                             const PlacedRow& placed, WaveArray<Route, TOP_K>& routes) {
  const RoundReceive& args = places.args;
  routes.each([&](int k, Route route) {
    const bool is_here = u32(route.target) < experts_on(me.index);
    set_label(args, u64(placed.row) * TOP_K + k, is_here ? route.target : -1, route.weight);
    if (is_here && placed.source == me.index) {
      *at(args.plan, me.plan.own_rows, placed.token * TOP_K + k) = placed.row;
    }
  });
  if (lane() != 0) return;
  const u32 turn = turn_of(me, listed, places.count());
  *at(args.plan, me.plan.tokens, turn) = {placed.row, address_of(placed.source, placed.index)};
}

// Notes all that combine and the caller need to know of a row. Done by one wave.
DEVICE void describe_row(const Rank& me, const RoundReceive& args, const Places& places,
                         u32 listed) {
  const PlacedRow placed = places[listed];
  const u32 row = placed.row;
  if (row >= args.rows) return;
  const Manifests& manifests = places.manifests;
  const u8* sent = manifests.inbox_row(me, placed.source, placed.token, args.row.token_stride);
  WaveArray<Route, TOP_K> routes = received_routes(me, sent + args.row.routes_at);
  const TokenBitmap bitmap = manifests.bitmap(me, placed.source, placed.token);
  const u32 choices = routes.where([&](Route route) {
    return places.is_dense() ? u32(route.target) < experts_on(me.index)
                             : route.target == placed.expert;
  });
  if (lane() == 0) {
    args.sources[row] = placed.source;
    args.sources[u64(args.rows) + row] = args.round * me.max_tokens + placed.token;
    args.sources[2 * u64(args.rows) + row] = choices;
  }
  if (places.is_dense()) return record_dense_row(me, places, listed, placed, routes);
  const float weight =
      record_entry(me, args.plan, manifests, placed, bitmap, routes, row, args.unweighted);
  if (lane() == 0) set_label(args, row, placed.expert, weight);
}

DEVICE void describe_rows(const Rank& me, const RoundReceive& args, const Places& places) {
  ROLLED
  for (u32 row = spare_thread() / WAVE; row < places.count(); row += grid_threads() / WAVE) {
    describe_row(me, args, places, row);
  }
}

// Marks the padding after each packed expert, and the room that no routing has taken.
DEVICE void mark_padding(const Rank& me, const RoundReceive& args, const Places& places) {
  mark_unused(places, places.used(), args.rows, spare_thread(), grid_threads());
  if (places.is_dense() || args.expert_alignment == 1) return;
  const u32 spread = args.zeroes_padding ? args.expert_alignment : 1;  // waves for each expert
  ROLLED
  for (u32 job = spare_thread() / WAVE; job < experts_on(me.index) * spread;
       job += grid_threads() / WAVE) {
    const int expert = job / spread;
    const u32 begin = places.first_row(expert, WORLD), row = begin + job % spread;
    const u32 end = lesser(places.offset(expert), args.rows);
    if (row == begin) mark_unused(places, begin, end, lane(), WAVE);
    if (!args.zeroes_padding || row >= end) continue;
    zero_bytes(args.x + u64(row) * args.row.data_bytes, args.row.data_bytes, lane(), WAVE);
    for (u32 word = lane(); word < args.scale_words; word += WAVE) {
      args.scales[strided_scales(args, row)[word]] = 0;
    }
  }
}

// Notes where the next round goes on. Returns whether the batch is spoilt, which it is if a peer's
// rows do not add up to its totals, unless that peer is lost. Done by one block.
DEVICE bool advance_places(const Rank& me, const RoundReceive& args, const Places& places) {
  const Manifests& manifests = places.manifests;
  const bool was_spoilt = *at<u32>(args.earlier, plan::POISONED);
  const bool is_last = places.is_last();
  const int experts = experts_on(me.index);
  bool spoilt = was_spoilt || places.used() > args.rows;
  ROLLED
  for (int run = thread(); run < (experts + 1) * (WORLD + 1); run += threads()) {
    const int source = run % (WORLD + 1), expert = run / (WORLD + 1);
    const int line = expert < experts ? expert : TOKEN_LINE;
    u32 next = *at<u32>(args.earlier, plan::NEXT_ROWS, line, source);
    if (source < WORLD) {
      const u32 end = *at<u32>(args.summary, plan::NEXT_ROWS, line, source + 1);
      const bool is_absent = manifests.recv.tags[source] == ABSENT;
      next += line == TOKEN_LINE ? manifests.size(source, BY_TOKEN)
                                 : manifests.rows_for(me, source, line);
      if (is_last && (line == TOKEN_LINE) == places.is_dense() && is_absent) {
        mark_unused(places, next, end, 0, 1);
      }
      const bool has_changed = next > end || (is_last && next < end && !is_absent);
      if (has_changed && !was_spoilt) report(me, status::REFUSED, source, ROUTING_CHANGED);
      spoilt |= has_changed;
    }
    *at<u32>(args.plan, plan::NEXT_ROWS, line, source) = next;
  }
  return sync_block_or(spoilt);
}

// The send has kept the weights of this rank's own tokens for the combine.
DEVICE void forget_weights(const Rank& me, const RoundReceive& args) {
  ROLLED
  for (u32 choice = spare_thread(); choice < args.tokens * TOP_K; choice += grid_threads()) {
    at(args.plan, me.plan.choices, choice)->weight = 1;
  }
}

// Done by one block, ahead of its rows. Afterwards these loads would keep the whole grid waiting.
DEVICE void record_round(const Rank& me, const RoundReceive& args, const Places& places) {
  const bool stays_spoilt = args.summary && advance_places(me, args, places);
  if (!is_recording_wave()) return;
  const bool spoilt = report_refusals(me, places.manifests) || stays_spoilt;
  record_call(me, args.plan, places.manifests, spoilt);
}

DEVICE void dispatch_round_receive(const Rank& me, const RoundReceive& args) {
  SHARED ArrivedManifests arrived;
  SHARED u32 firsts[LOCAL_EXPERTS + 1];
  begin_overlap(args.overlaps);

  if (!wait_for_step(me, arrived)) return;
  Manifests manifests(arrived);
  const Places places = {me, args, manifests, firsts};
  const bool is_last = places.is_last();  // in flight during the copies
  const bool sums_up = !args.summary && block() == blocks() - 1;
  if (sums_up || (!args.summary && !places.is_dense())) {
    find_expert_starts(me, manifests, args.expert_alignment, firsts);
  }
  if (sums_up) record_counts(me, args.plan, args.first_load, manifests, firsts);
  if (is_recording_block()) record_round(me, args, places);
  copy_round(me, args, places);
  describe_rows(me, args, places);
  if (args.unweighted) forget_weights(me, args);
  if (is_last) mark_padding(me, args, places);
  record_relayed(me, args.plan, manifests.recv);
  return_credit(me, DISPATCH);
  end_overlap(args.overlaps);
}

}  // namespace ll_ep
