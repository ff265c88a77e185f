// A batch is a dispatch of any number of tokens, whose rows travel in rounds. If it may take
// several, it opens with totals: manifests that list nothing, but count the rows of all rounds.
// From those each rank works out a summary, which says where every round's rows belong.
#pragma once

#include "platform/grid.h"
#include "routing/manifest.h"
#include "routing/pairing.h"
#include "routing/placement.h"
#include "routing/received.h"
#include "routing/routes.h"
#include "sync/failures.h"
#include "sync/optional_rounds.h"

namespace ll_ep {

// The plan's NEXT_ROWS has a line for each expert of a packed result, and this one for a dense one.
constexpr int TOKEN_LINE = LOCAL_EXPERTS;

// What a batch has for one peer. It lives in shared memory.
struct Tally {
  u32 rows[LOCAL_EXPERTS], tokens;

  // Includes barriers.
  DEVICE void count(const Routes& routes, int peer) {
    sync_block();
    for (int expert = thread(); expert < LOCAL_EXPERTS; expert += threads()) rows[expert] = 0;
    if (thread() == 0) tokens = 0;
    sync_block();
    u32 own_tokens = 0;
    ROLLED
    for (int token = thread(); token < routes.tokens; token += threads()) {
      own_tokens += count_token(routes, peer, token);
    }
    own_tokens = wave_sum(own_tokens);
    if (lane() == 0) shared_add(&tokens, own_tokens);
    sync_block();
  }

 private:
  // Returns whether the token goes to the peer. An expert that it names twice gets one row.
  DEVICE bool count_token(const Routes& routes, int peer, int token) {
    u32 experts[TOP_K];
    bool is_sent = false;
    UNROLLED
    for (int k = 0; k < TOP_K; ++k) {
      experts[k] = chosen_expert(routes, token * TOP_K + k) - first_expert(peer);
    }
    UNROLLED
    for (int k = 0; k < TOP_K; ++k) {
      bool is_new = experts[k] < experts_on(peer);
      UNROLLED
      for (int earlier = 0; earlier < k; ++earlier) is_new &= experts[earlier] != experts[k];
      if (is_new) shared_add(&rows[experts[k]], 1);
      is_sent |= is_new;
    }
    return is_sent;
  }
};

// Makes manifests that have arrived as totals answer for the whole batch. A peer that is in another
// call has sent none, and counts as empty. Includes barriers.
DEVICE void take_totals(const Rank& me, Manifests& manifests, u32 signature) {
  for (int source = thread(); source < WORLD; source += threads()) {
    if (manifests.recv.tags[source] == ABSENT) continue;
    u8* manifest = manifests.of(me, source);
    const bool has_totals =
        header_of(manifest)->signature == signature && !has_other_shape(me, manifest);
    manifests.recv.tags[source] = sizes_tag(has_totals, 0);
  }
  sync_block();
  if (wave() == 0) {
    running_totals<WORLD>(manifests.starts[BY_TOKEN], WORLD, 0, [&](int source) {
      return manifests.size(source, BY_ENTRY) ? header_of(manifests.of(me, source))->first_place
                                              : 0;
    });
  }
  sync_block();
}

// These two write a batch's summary, given where each packed expert begins. Done by one block.
DEVICE void record_counts(const Rank& me, u8* plan, u32 first_load, const Manifests& manifests,
                          const u32* firsts) {
  ROLLED
  for (int expert = wave(); expert < experts_on(me.index); expert += waves()) {
    const u32 rows = manifests.rows_before(me, WORLD, expert);
    if (lane() != 0) continue;
    *at<u32>(plan, plan::COUNTS, expert) = rows;
    *at<u32>(plan, plan::ENDS, expert) = firsts[expert] + rows;
    *at<u32>(plan, plan::OFFSETS, expert) = firsts[expert + 1];
    add_to_flag(at<u64>(me.heap, heap::EXPERT_TOKENS, first_load + expert), rows);
  }
}

DEVICE void record_first_rows(const Rank& me, u8* plan, const Manifests& manifests,
                              const u32* firsts) {
  ROLLED
  for (int expert = wave(); expert < experts_on(me.index); expert += waves()) {
    running_totals<WORLD>(at<u32>(plan, plan::NEXT_ROWS, expert), WORLD, firsts[expert],
                          [&](int source) { return manifests.rows_for(me, source, expert); });
  }
  for (int source = thread(); source <= WORLD; source += threads()) {
    *at<u32>(plan, plan::NEXT_ROWS, TOKEN_LINE, source) = manifests.starts[BY_TOKEN][source];
  }
}

// All ranks must skip the same rounds, so none is skipped unless all have sent totals. Nor with
// masking, since those of a rank that dies may reach only some. Done by one wave.
DEVICE void record_needed_rounds(const Rank& me, u8* plan, const Manifests& manifests) {
  u32 needed = MASKING ? ALL_ROUNDS : 1;
  for (int peer = lane(); peer < WORLD; peer += WAVE) {
    const u32* rounds = at<u32>(manifests.of(me, peer), manifest::ROUNDS);
    needed = greater(needed, manifests.size(peer, BY_ENTRY) ? *rounds : ALL_ROUNDS);
  }
  UNROLLED
  for (int step = 1; step < lesser(WAVE, WORLD); step *= 2) {
    needed = greater(needed, from_lane(needed, lane() ^ step));
  }
  if (lane() == 0) *at<u32>(plan, plan::NEEDED_ROUNDS) = needed;
}

// Returns whether a rank has refused the batch, and tells the host. A rank that refuses has an
// error of its own to raise. Done by one wave.
DEVICE bool report_refusals(const Rank& me, const Manifests& manifests) {
  const ManifestHeader& own = *header_of(manifests.of(me, me.index));
  bool spoilt = false;
  for (int peer = lane(); peer < WORLD; peer += WAVE) {
    if (manifests.recv.tags[peer] == ABSENT) continue;
    const ManifestHeader& theirs = *header_of(manifests.of(me, peer));
    const u32 refusal = are_unlike(theirs, own) ? 0 : batch_note::REFUSAL.in(theirs.note);
    if (refusal && !batch_note::REFUSAL.in(own.note)) report(me, status::REFUSED, peer, refusal);
    spoilt |= refusal;
  }
  return wave_or(spoilt);
}

}  // namespace ll_ep
