// The library that config.h names for puts. copy.h describes each function.
#pragma once

#include "config.h"

#include LL_EP_TRANSPORT  // IWYU pragma: export

// A transport that defines LL_EP_TRACKS_PEERS also has is_busy(me, peer): whether anything that has
// been issued to the peer is incomplete, and may yet complete. Unlike quiet(), it never waits.
namespace ll_ep::transport {
#ifdef LL_EP_TRACKS_PEERS
constexpr bool TRACKS_PEERS = true;
#else
constexpr bool TRACKS_PEERS = false;
DEVICE bool is_busy(const Rank&, const Peer&) { return false; }
#endif
}  // namespace ll_ep::transport
