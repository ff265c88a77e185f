// What a dispatch's receive records in the plan about the call as a whole, from the manifests
// alone.
#pragma once

#include "platform/grid.h"
#include "routing/manifest.h"
#include "routing/meanings.h"
#include "routing/pairing.h"
#include "routing/placement.h"
#include "routing/received.h"
#include "sync/failures.h"

namespace ll_ep {

// For each source, where an expert's rows from it begin and how many there are.
DEVICE void record_ranges(const Rank& me, u8* plan, const Manifests& manifests, int expert) {
  WaveArray<u32, WORLD> all_rows;
  all_rows.each([&](int source, u32& rows) { rows = manifests.rows_for(me, source, expert); });
  u32 earlier = 0;
  UNROLLED
  for (int i = 0; i < all_rows.PER_LANE; ++i) {
    const int source = i * WAVE + lane();
    const u32 rows = all_rows.mine[i];
    const u64 begin = earlier + sum_up_to_lane<WORLD>(rows) - rows;
    if (source < WORLD) *at<u64>(plan, plan::RANGES, expert, source) = begin << 32 | rows;
    if (WORLD > WAVE) earlier += wave_sum(rows);
  }
}

// What the plan keeps of a peer's manifest.
struct PeerHeader {
  ManifestHeader header;
  // Where the peer wants its outputs by token. On the relay route that differs from their place by
  // entry, since a node's follow each other without gaps.
  u32 token_place;

  static DEVICE PeerHeader of(const Rank& me, const Manifests& manifests, int peer) {
    if (manifests.recv.tags[peer] == ABSENT) return {{ABSENT}, ABSENT};
    u8* manifest = manifests.of(me, peer);
    return {*header_of(manifest), RELAYS ? node_header_of(manifest)->token_place : 0};
  }

  DEVICE void record(u8* plan, int peer) const {
    *at<u32>(plan, plan::FIRST_PLACES, BY_ENTRY, peer) = header.first_place;
    if (RELAYS) *at<u32>(plan, plan::FIRST_PLACES, BY_TOKEN, peer) = token_place;
    *at<u32>(plan, plan::NOTES, peer) = header.note;
  }
};

// Tells the host if a peer's call is unlike this rank's or means other experts, or if what has
// arrived from this rank is not the send of this call. Returns whether it is so.
DEVICE bool report_difference(const Rank& me, const Manifests& manifests, int peer, bool differs,
                              bool has_meanings) {
  u8 *manifest = manifests.of(me, peer), *own_manifest = manifests.of(me, me.index);
  if (differs) {
    report_unlike(me, peer, manifest, own_manifest);
    return true;
  }
  if (!has_meanings || !means_other_experts(me, manifest, own_manifest)) return false;
  halt(me, peer, OTHER_EXPERT_MAP);  // as the maps would spoil every later call too
  return true;
}

// Records each peer's header, and returns whether the call is spoilt: by a difference, or because a
// relay would put outputs that this rank has missed. Done by one wave.
DEVICE bool record_headers(const Rank& me, u8* plan, const Manifests& manifests) {
  constexpr int TOGETHER = lesser(WORLD, 4 * WAVE);  // loads in flight
  const ManifestHeader own = *header_of(manifests.of(me, me.index));
  const bool has_own = manifests.recv.tags[me.index] != ABSENT;
  const bool has_meanings = signature::STEP.in(own.signature) != TOTALS_STEP;
  bool spoilt = !has_own;
  ROLLED
  for (int first = 0; first < WORLD; first += TOGETHER) {
    WaveArray<PeerHeader, TOGETHER> peers;
    WaveArray<bool, TOGETHER> differences;
    peers.each([&](int i, PeerHeader& theirs) {
      theirs = PeerHeader::of(me, manifests, lesser(first + i, WORLD - 1));
    });
    peers.each([&](int i, const PeerHeader& theirs) {
      if (first + i >= WORLD) return;
      theirs.record(plan, first + i);
      differences.mine[i / WAVE] =
          first + i == me.index ? own.plan != name_of_plan(plan) : are_unlike(theirs.header, own);
    });
    differences.each([&](int i, bool differs) {
      if (first + i >= WORLD || !has_own) return;
      const bool is_absent = manifests.recv.tags[first + i] == ABSENT;
      spoilt |=
          is_absent ? RELAYS : report_difference(me, manifests, first + i, differs, has_meanings);
    });
  }
  return wave_or(spoilt);
}

// Rows that a peer sent with other arguments make no sense here. The plan is then poisoned: its
// combine sends no outputs, and gives NaN. Done by one wave.
DEVICE void record_call(const Rank& me, u8* plan, const Manifests& manifests,
                        bool is_spoilt = false) {
  const u32 generation = *at<u64>(me.heap, heap::GENERATION);
  const bool is_cut_short = was_cut_short(me);
  const bool poisoned = record_headers(me, plan, manifests) || is_spoilt || is_cut_short;
  u32 small_tokens = 0;
  if (manifests.may_poll) {
    small_tokens = manifests.sources->promise_next_call(me, manifests.recv);
  } else if (POLLS && lane() == 0) {
    BlankLines::promise(me, DISPATCH, manifests.recv.epoch, 0);
  }
  for (int peer = lane(); peer <= WORLD; peer += WAVE) {
    for (int listing = BY_ENTRY; listing <= BY_TOKEN; ++listing) {
      *at<u32>(plan, plan::STARTS, listing, peer) = poisoned ? 0 : manifests.starts[listing][peer];
    }
  }
  if (lane() != 0) return;
  // Ranks compare serials to know that they combine the same dispatch. Epochs restart at a reset,
  // so each generation numbers its calls from a point far from the others'.
  const u32 serial = manifests.recv.epoch + generation * 0x9e3779;
  // A peer that has not seen the mismatch for itself learns of it from a wrong serial.
  *at<u32>(plan, plan::SERIAL) = poisoned ? ~serial : serial;
  *at<u32>(plan, plan::POISONED) = poisoned;
  if (POLLS) *at<u32>(plan, plan::SMALL_TOKENS) = poisoned ? 0 : small_tokens;
}

}  // namespace ll_ep
