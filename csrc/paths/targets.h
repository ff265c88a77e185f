// Where the parts of one token go.
#pragma once

#include "platform/base.h"

namespace ll_ep {

// In the heap of any peer.
struct TokenOffsets {
  u64 data, scales, routes;
};

// For one peer.
struct TokenTarget {
  u8 *data, *scales, *routes;
};

}  // namespace ll_ep
