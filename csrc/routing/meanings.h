// Each rank has its own expert map, and may replace it at any time. So a manifest says which ids
// its sender takes each of the peer's experts to stand for, and the peer compares that with its own
// view. Otherwise a token could meet the weights of another expert.
#pragma once

#include "platform/grid.h"
#include "routing/placement.h"
#include "routing/routes.h"

namespace ll_ep {

// Done by one block.
DEVICE void write_meanings(const Routes& routes, int peer, u8* manifest) {
  ROLLED
  for (int expert = thread(); expert < experts_on(peer); expert += threads()) {
    *at<u32>(manifest, manifest::MEANINGS, expert) =
        meaning_of(routes, first_expert(peer) + expert);
  }
}

// A peer may use fewer of this rank's experts than this rank lists, but no others.
DEVICE bool means_other_experts(const Rank& me, u8* their_manifest, u8* own_manifest) {
  u32 unknown = 0;
  for (int expert = 0; REPLICAS > 0 && expert < experts_on(me.index); ++expert) {
    unknown |= *at<u32>(their_manifest, manifest::MEANINGS, expert) &
               ~*at<u32>(own_manifest, manifest::MEANINGS, expert);
  }
  return unknown;
}

}  // namespace ll_ep
