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

// The rows of a dispatch's message. If it streams, they are cut into chunks of equally many.
struct MessageRows {
  u32 count = 0, stride = 0;
  bool streams = false;

  static DEVICE u32 in_chunk(u32 count) { return (count + CHUNKS - 1) / CHUNKS; }
  DEVICE u64 bytes() const { return u64(count) * stride; }
  DEVICE u32 chunk_bytes() const { return in_chunk(count) * stride; }
  DEVICE u32 chunks() const { return streams && count > 0 ? ceil_div(count, in_chunk(count)) : 1; }
};

// One peer's rows of a combine.
struct OutputRange {
  u32 first_place;  // where the peer wants them
  u32 begin, end;   // among all that this rank sends
  u64 stride;
};

}  // namespace ll_ep
