// What a rank's experts have made of its own tokens. In a round of a batch, and in a call that is
// one kernel, those outputs skip the heap: the send leaves them in y, and the receive takes them
// from there.
#pragma once

#include "platform/device.h"

namespace ll_ep {

enum OwnOutputs {
  OWN_SENT,  // like any other rank's
  OWN_IN_Y   // each is a term of its token's sum
};

// What the send would have put in the inbox for a token's kth choice.
DEVICE const u8* own_output(const Rank& me, const CombineReceive& args, int token, int k) {
  return args.own_y + u64(*at(args.plan, me.plan.own_rows, token * TOP_K + k)) * args.pitch;
}

}  // namespace ll_ep
