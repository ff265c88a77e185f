// A path is the way from this rank to one peer. The rest of the protocol is written once, against
// these members:
//
//   SHARES_MEMORY      Rows can be stored and read in place.
//
//   manifest_target    Where a send writes the manifest,
//   token_target       one token (both asked by a whole wave),
//   outputs_target     and the expert outputs.
//   describe_dispatch  Give the call its tag and its extent. Called by one thread, before its block
//   describe_combine   signals.
//   signal_arrival     Publishes a block's stores. Called by one thread, after a barrier.
//
//   collect_arrival    The peer's arrival counter, given that and its signal word as just loaded.
//   awaited_rank       Who has to act for a call to arrive.
//   received_row       Where a token lies, given its manifest's bitmaps, or null if that is empty.
//   chunk_of           With which chunk it lands, given its manifest and that one's tag.
//
//   has_received       Whether the peer has received so many calls.
//   attach_credit      Called by each send, with the number of calls that this rank has received.
//
//   notify             Sets a word of the peer's heap, named by its address in this rank's own.
//
// The path to remote peers is the same for all of them, and so stands for the buffer's route. It
// has these members too:
//
//   holder_of_token    The rank that is sent a token for one of a rank's experts.
//   expert_to_send     How a choice travels with that copy,
//   route_to_send
//   route_received     and how a rank reads it: as one of its own experts, or as none.
//   describe_node      Adds to a manifest what a relay needs.
//
//   word_to_signal     Where a message of the outbox is announced,
//   next_signal        and with what, given the last signal to that word. Asked by a whole wave.
//   Signals            Loads the words that tell of a peer's calls, and picks the one for a call.
//   dispatch_signal    Loads the word that the chunks of its dispatch change.
#pragma once

#include "paths/mapped.h"
#include "paths/put.h"
#include "paths/relay.h"

namespace ll_ep {

using RemotePath = Choose<RELAYS, RelayPath, PutPath>;

// Calls visit(path) with the path to a peer. Only the paths of this buffer's route are compiled.
template <class Visit>
DEVICE auto with_path(const Rank& me, int index, const Peer& peer, Visit visit) {
  if constexpr (HAS_PUT_PEERS) {
    if (peer.path == PUT_PATH) return visit(RemotePath{PutPath{me, index}});
  }
  return visit(MappedPath{me, index, peer.heap});
}

DEVICE bool shares_memory(const Rank& me, int index, const Peer& peer) {
  return with_path(me, index, peer, [](auto path) { return path.SHARES_MEMORY; });
}

// Copied field by field: clang spills a copy of the whole struct to scratch memory on AMD.
DEVICE void copy_peer(Peer& to, const Peer& from) { to.heap = from.heap, to.path = from.path; }

}  // namespace ll_ep
