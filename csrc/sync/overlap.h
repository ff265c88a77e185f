// Lets a batch's receive run beside the kernel before it.
//
// A batch sends its next round before it receives this one, and the receive needs nothing of that
// send. All that it does need came earlier still, and is complete: a send lets the next kernel
// start only after its own wait for earlier kernels.
#pragma once

#include "platform/grid.h"

namespace ll_ep {

// Takes the place of wait_for_earlier_kernels(). The fence keeps older values from being read.
DEVICE void begin_overlap(bool overlaps) {
  overlaps ? acquire_fence() : wait_for_earlier_kernels();
}

// The next kernel waits only for this one, so this one must not end before the send has.
DEVICE void end_overlap(bool overlaps) {
  if (overlaps && block() == 0) wait_for_earlier_kernels();
}

}  // namespace ll_ep
