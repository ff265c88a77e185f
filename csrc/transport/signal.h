// What a transport is given to announce a put with.
#pragma once

#include "platform/device.h"

namespace ll_ep::transport {

// Takes a word of the peer's heap to `sum` by adding `amount`. Only the sender changes that word.
//
// It has to be an atomic add: a NIC may let a plain write pass the put before it, and libraries
// send a signal that sets as a plain write. A peer that has an address here is not behind a NIC and
// may lack atomics, so there a transport can store the sum after a fence.
struct Signal {
  u64* word;
  u64 sum, amount;
};

}  // namespace ll_ep::transport
