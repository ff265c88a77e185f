// Puts and signals as plain stores, for peers that have an address here but are not to be treated
// as mapped: GPUs without atomics between them, and peers named in `unmapped`.
#pragma once

#include "platform/wave.h"

namespace ll_ep::transport {

// One wave copies `bytes`, a multiple of 16. `to` names the destination by this rank's own heap.
DEVICE void put(const Rank& me, const Peer& peer, u8* to, const u8* from, u64 bytes) {
  struct alignas(16) Unit {
    u64 low, high;
  };
  Unit* destination = (Unit*)(peer.heap + (to - me.heap));
  for (u64 i = lane(); i < bytes / 16; i += WAVE) destination[i] = ((const Unit*)from)[i];
}

// Sets a word of the peer's heap. Only `fence` orders it after earlier puts.
DEVICE void signal(const Rank& me, const Peer& peer, u64* word, u64 value) {
  store_flag((u64*)(peer.heap + ((u8*)word - me.heap)), value);
}

// Orders the puts that this thread knows to have been issued before its later signals.
DEVICE void fence(const Rank&) { release_fence(); }

// Returns once the sources of all earlier puts may be overwritten.
DEVICE void quiet(const Rank&) {}

// Makes the puts visible that came before a signal, which was seen to hold `value`.
DEVICE bool confirm(u64*, u64) {
  acquire_fence();
  return true;
}

// Called in every wait, for libraries that move data only while they are being called.
DEVICE void progress(const Rank&) {}

}  // namespace ll_ep::transport
