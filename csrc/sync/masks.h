// Lets a rank find out that it has been masked. Otherwise it would time out on the others in turn,
// mask them all, and answer with its own experts alone.
//
// The rank looks for itself, in the heap of a peer that keeps it waiting. So nothing is sent to a
// masked rank, which may be dead.
#pragma once

#include "sync/failures.h"
#include "sync/probes.h"

namespace ll_ep {

// Halts this rank if the peer has masked it. Returns whether the peer will send it nothing more.
RARE bool has_dropped_this_rank(const Rank& me, int peer) {
  if (peer == me.index || is_lost(me, peer)) return false;
  const u64 verdict =
      load_flag(is_put_peer(me, peer) ? &probe_of(me, peer).verdict
                                      : at<u64>(me.peers[peer].heap, heap::LOST, me.index));
  if (verdict != 0 && !(verdict & LEFT_BEHIND)) halt(me, peer, MASKED_BY_PEER);
  return verdict != 0;
}

}  // namespace ll_ep
