// Kernels that have the transport complete puts. No plain round trip needs them on an H100.
#pragma once

#include "sync/arrivals.h"
#include "sync/failures.h"
#include "sync/handover.h"
#include "transport/transport.h"

namespace ll_ep {

// Runs before a receive, on a GPU that can see a signal before the put that it follows. One flush
// serves all peers. The receive then finds every arrival collected or closed.
DEVICE void flush_arrivals(const Rank& me, const FlushArrivals& args) {
  SHARED RecvState recv;
  begin_kernel();
  wait_for_earlier_kernels();
  wait_for_arrivals(me, Kind(args.kind), recv, [](int, u32, u32) {}, [](int, u32) {});
  sync_block();
  let_next_kernel_start();
  if (thread() == 0) transport::flush(me);
}

// Runs before a heap is wiped or freed. A lost peer may be dead, and then never answers.
DEVICE void finish_puts(const Rank& me, const FinishPuts& args) {
  wait_for_earlier_kernels();
  const bool would_hang = !args.even_to_lost_peers && has_lost_any(me);
  if (thread() != 0) return;
  if (!would_hang) return transport::quiet(me);
  ROLLED
  for (int peer = 0; peer < WORLD; ++peer) {  // the others may still be waiting for their rows
    while (!is_lost(me, peer) && transport::is_busy(me, me.peers[peer])) transport::progress(me);
  }
}

}  // namespace ll_ep
