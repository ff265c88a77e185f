// Tells the experts where their outputs belong, so that a GEMM can store each one at its home: the
// place in a peer's inbox to which the next combine would copy it. That combine then only signals.
//
// Nothing waits here. The rows of a peer that is not mapped, or has not given credit yet, have
// their home in y, as this rank's own do. The combine sends those as it always does.
#pragma once

#include "heap.h"
#include "paths/path.h"
#include "platform/grid.h"
#include "routing/placement.h"
#include "routing/turns.h"
#include "sync/credits.h"
#include "testing/mirror.h"

namespace ll_ep {

// The home of a peer's first output, or null if its outputs stay in y. The plan tells the combine.
DEVICE u8* open_home(const Rank& me, const CombineHomes& args, int index) {
  Peer peer;
  copy_peer(peer, me.peers[index]);
  const u32 epoch = epoch_of(me, COMBINE, SEND);
  const u32 place = *at<u32>(args.plan, plan::FIRST_PLACES, RELAYS ? args.listing : 0, index);
  const bool is_open = has_credit(me, COMBINE, index, peer, epoch) && place != ABSENT &&
                       index != me.index && shares_memory(me, index, peer);
  *at<StoredHome>(args.plan, plan::HOMES, index) = {is_open, epoch};
  if (!is_open) return nullptr;
  acquire_fence();  // the experts' stores must not overtake the peer's reads of the slot
  const OutputRange range = {place, 0, 0, row_layout(PLAIN).stride};
  return MappedPath{me, index, peer.heap}.outputs_target(epoch, range);
}

// With wired mirrors a second address follows, which is that of the copy across the wire, or 0.
DEVICE void set_home(const Rank& me, const CombineHomes& args, u32 row, u8* home, int peer) {
  constexpr int ADDRESSES = PEERS == WIRED_MIRRORS ? 2 : 1;
  u64* addresses = args.homes + u64(row) * ADDRESSES;
  addresses[0] = u64(home ? home : args.y + u64(row) * ROW_BYTES);
  if (ADDRESSES > 1) addresses[1] = home && crosses_wire(peer) ? u64(across_wire(me, home)) : 0;
}

DEVICE void combine_homes(const Rank& me, const CombineHomes& args) {
  SHARED u8* first_home;
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const u32* starts = at<u32>(args.plan, plan::STARTS, args.listing, 0);
  const u32 outputs = starts[WORLD], is_poisoned = *at<u32>(args.plan, plan::POISONED);
  const auto listed = args.listing == BY_TOKEN ? me.plan.tokens : me.plan.rows;
  ROLLED
  for (int peer = block(); peer < WORLD; peer += blocks()) {
    const u32 begin = starts[peer], end = starts[peer + 1];
    if (is_bookkeeping_thread()) first_home = open_home(me, args, peer);
    sync_block();
    ROLLED
    for (u32 i = begin + thread(); i < end; i += threads()) {
      const PlannedRow planned = *at(args.plan, listed, turn_of(me, i, outputs));
      const u64 offset = u64(place_in(planned.address)) * row_layout(PLAIN).stride;
      set_home(me, args, planned.row, first_home ? first_home + offset : nullptr, peer);
    }
    sync_block();
  }
  // Such a plan lists no outputs, but the experts still have rows.
  ROLLED
  for (u32 row = spare_thread(); is_poisoned && row < args.rows; row += grid_threads()) {
    set_home(me, args, row, nullptr, me.index);
  }
}

}  // namespace ll_ep
