// What a send and a path tell each other about where things go.
#pragma once

#include "platform/device.h"

namespace ll_ep {

// The parts of one token, in the heap of any peer.
struct TokenOffsets {
  u64 data, scales, routes;
};

// The same, for one peer.
struct TokenTarget {
  u8 *data, *scales, *routes;
};

// Both are null for a peer that is lost.
struct ManifestTarget {
  u8* head;  // all but the entries
  u32* entries;
};

// The plan has a peer's first place for each listing, and then this one for node sums.
constexpr int AT_RELAY = BY_TOKEN + 1;

// One peer's rows of a combine.
struct OutputRange {
  u32 first_place;  // where the peer wants them
  u32 begin, end;   // among all that this rank sends
  u32 by_node;      // they are summed at the peer's relay, and the place is that there
  u64 stride;
};

}  // namespace ll_ep
