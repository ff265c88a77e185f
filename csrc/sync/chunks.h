// A large message goes in several puts, its chunks; see kernels/post.h and sync/landing.h.
#pragma once

#include "platform/device.h"

namespace ll_ep {

// In place of the number of chunks that have landed: all that ever will, since a peer is lost.
constexpr u32 CUT_SHORT = CHUNKS + 1;

// Some of every message, such as those that have landed since a block last asked.
struct Chunks {
  u32 begin = 0, end = CHUNKS;

  DEVICE bool are_first() const { return begin == 0; }
  DEVICE bool are_last() const { return end >= CHUNKS; }
  DEVICE bool are_all() const { return are_first() && are_last(); }
  DEVICE bool are_cut_short() const { return end == CUT_SHORT; }
  DEVICE bool include(u32 chunk) const { return chunk >= begin && chunk < end; }
};

}  // namespace ll_ep
