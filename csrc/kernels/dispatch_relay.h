// A relay has a part in a dispatch only where a GPU can see a signal before the put that it
// follows. No other GPU can flush its heap, so it does that, as one block, and then tells its node.
#pragma once

#include "kernels/dispatch_fetch.h"
#include "transport/transport.h"

namespace ll_ep {

DEVICE void dispatch_relay(const Rank& me, const DispatchRelay& args) {
  SHARED RelayedPuts puts;
  begin_kernel();
  wait_for_earlier_kernels();

  const auto is_served = [&](int source) {
    return relay_for(source, node_of(me.index)) == me.index;
  };
  puts.wait(me, args.ahead, CHUNKS, /*once_flushed=*/false, is_served);
  sync_block();
  let_next_kernel_start();
  if (thread() == 0) transport::flush(me);
  sync_block();
  each_watched_peer([&](int source) {
    if (!puts.arrived[source]) return;
    release_fence();  // passes on the put that the block has acquired
    store_flag(flushed_signal_word(me.heap, source, puts.epoch), puts.signals[source]);
  });
}

}  // namespace ll_ep
