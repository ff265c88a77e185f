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
  u32 earlier = 0;
  for (int first = 0; first < WORLD; first += WAVE) {
    const int source = first + lane();
    const u32 rows = source < WORLD ? manifests.rows_for(me, source, expert) : 0;
    const u64 begin = earlier + sum_up_to_lane<WORLD>(rows) - rows;
    if (source < WORLD) *at<u64>(plan, plan::RANGES, expert, source) = begin << 32 | rows;
    if (WORLD > WAVE) earlier += wave_sum(rows);
  }
}

// Where a source wants its outputs for each listing. They differ on the relay route, where a node's
// follow each other without gaps.
DEVICE void record_places(u8* plan, u8* manifest, int source, u32 first_place) {
  *at<u32>(plan, plan::FIRST_PLACES, BY_ENTRY, source) = first_place;
  if (!RELAYS) return;
  const u32 token_place = first_place == ABSENT ? ABSENT : node_header_of(manifest)->token_place;
  *at<u32>(plan, plan::FIRST_PLACES, BY_TOKEN, source) = token_place;
}

// Records each peer's header, and returns whether the call is spoilt: a peer's call is unlike this
// rank's or means other experts, what has arrived from this rank is not the send of this call, or a
// relay would put outputs that this rank has missed. Done by one wave.
DEVICE bool record_headers(const Rank& me, u8* plan, const Manifests& manifests) {
  u8* own_manifest = manifests.of(me, me.index);
  const ManifestHeader own = *header_of(own_manifest);
  const bool has_own = manifests.recv.tags[me.index] != ABSENT;
  bool spoilt = !has_own;
  for (int peer = lane(); peer < WORLD; peer += WAVE) {
    u8* manifest = manifests.of(me, peer);
    const bool absent = manifests.recv.tags[peer] == ABSENT;
    const ManifestHeader header = absent ? ManifestHeader{} : *header_of(manifest);
    record_places(plan, manifest, peer, absent ? ABSENT : header.first_place);
    *at<u32>(plan, plan::NOTES, peer) = header.note;
    const bool differs =
        peer == me.index ? own.plan != name_of_plan(plan) : are_unlike(header, own);
    if (differs && has_own && !absent) report_unlike(me, peer, manifest, own_manifest);
    spoilt |= absent ? RELAYS : differs;
    const bool has_meanings = signature::STEP.in(own.signature) != TOTALS_STEP;
    if (has_meanings && has_own && !absent && !differs &&
        means_other_experts(me, manifest, own_manifest)) {
      halt(me, peer, OTHER_EXPERT_MAP);  // as the maps would spoil every later call too
      spoilt = true;
    }
  }
  return wave_or(spoilt);
}

// Rows that a peer sent with other arguments make no sense here. The plan is then poisoned: its
// combine sends no outputs, and gives NaN. Done by one wave.
DEVICE void record_call(const Rank& me, u8* plan, const Manifests& manifests,
                        bool is_spoilt = false) {
  const u32 generation = *at<u64>(me.heap, heap::GENERATION);
  const bool poisoned = record_headers(me, plan, manifests) || is_spoilt;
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
}

}  // namespace ll_ep
