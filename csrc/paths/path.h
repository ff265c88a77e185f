// A path is the way from this rank to one peer. The rest of the protocol is written once, against
// these members:
//
//   PACKS_ROWS       Tokens lie without gaps in the dispatch inbox, not at their own indices.
//   SHARES_MEMORY    Rows can be stored and read in place.
//
//   manifest_target  Where a send writes the manifest,
//   token_target     one token,
//   outputs_target   and the expert outputs, given their offset in the peer's combine inbox.
//   set_tag          Describes the call. Called by one thread, before its block signals.
//   signal_arrival   Publishes a block's stores. Called by one thread, after a barrier.
//   collect_arrival  Called before each poll of the peer's arrival counter.
//
//   has_received     Whether the peer has received so many calls, given the credits that it gave.
//   attach_credit    Called by each send, with the number of calls that this rank has received.
//   return_credit    Called when a receive has ended.
//
//   notify           Sets a word of the peer's heap, named by its address in this rank's own.
#pragma once

#include "paths/mapped.h"
#include "paths/put.h"

namespace ll_ep {

// Calls visit(path) with the path to a peer. If all peers are mapped, no other path is compiled.
template <class Visit>
DEVICE auto with_path(const Rank& me, int index, const Peer& peer, Visit visit) {
  if constexpr (HAS_PUT_PEERS) {
    if (peer.path == PUT_PATH) return visit(PutPath{me, index});
  }
  return visit(MappedPath{me, peer.heap});
}

DEVICE bool shares_memory(const Rank& me, int index, const Peer& peer) {
  return with_path(me, index, peer, [](auto path) { return path.SHARES_MEMORY; });
}

// Copied field by field: clang spills a copy of the whole struct to scratch memory on AMD.
DEVICE void copy_peer(Peer& to, const Peer& from) { to.heap = from.heap, to.path = from.path; }

}  // namespace ll_ep
