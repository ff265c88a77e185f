// A synchronous call as one kernel, whose first blocks send while the others receive. The halves
// are the usual ones, so peers cannot tell. No half waits for a kernel to end, and the host makes
// one launch.
//
// No block needs another to be resident. Blocks start in their order in practice, and if the
// receive's ever filled the GPU first, most would leave; see sync/handover.h.
#pragma once

#include "kernels/combine_receive.h"
#include "kernels/combine_send.h"
#include "kernels/dispatch_receive.h"
#include "kernels/dispatch_send.h"
#include "sync/handover.h"

namespace ll_ep {

template <Kind KIND, auto SEND_HALF, auto RECEIVE_HALF, class Args>
DEVICE void run_both_halves(const Rank& me, const Args& args) {
  if (launched_block() < args.send_blocks) {
    run_half<KIND, SEND_HALF>(me, args.send, 0, args.send_blocks);
  } else {
    run_half<KIND, RECEIVE_HALF>(me, args.receive, args.send_blocks);
  }
}

// The receive waits for this rank's arrival as for any other. Results by rank have a kernel of
// their own, since the code for all layouts would not fit in what a GPU fetches ahead.
template <Layouts LAYOUTS, class Way>
DEVICE void dispatch_whole(const Rank& me, const WholeDispatch& args) {
  run_both_halves<DISPATCH, dispatch_send<Way>, dispatch_receive<LAYOUTS, Way>>(me, args);
}

// The receive reads this rank's own outputs from y, so it needs nothing of the send.
template <class Sum>
DEVICE void combine_whole(const Rank& me, const WholeCombine& args) {
  run_both_halves<COMBINE, combine_send<RowOutput<PLAIN>>, combine_receive<Sum, OWN_IN_Y>>(me,
                                                                                           args);
}

// Polled outputs are sooner sent like any others than looked up in y.
DEVICE void combine_whole_polled(const Rank& me, const WholeCombine& args) {
  run_both_halves<COMBINE, combine_send<PolledOutput>, combine_receive<PolledSums>>(me, args);
}

}  // namespace ll_ep
