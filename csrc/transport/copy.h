// Puts and signals as plain stores, for peers that have an address here but are not to be treated
// as mapped: GPUs without atomics between them, and those that the caller keeps apart.
//
// Every function names a place in the peer's heap by its address in this rank's own.
#pragma once

#include "platform/wave.h"
#include "rows/bytes.h"
#include "transport/signal.h"

namespace ll_ep::transport {

// Sets a word of the peer's heap, in no order with anything else. Called by one thread.
DEVICE void set(const Rank& me, const Peer& peer, u64* word, u64 value) {
  store_flag((u64*)(peer.heap + ((u8*)word - me.heap)), value);
}

// Copies `bytes`, a multiple of 16 or none, and then signals. It may return before either, and
// read the source until the signal has arrived. The source may have been written by this kernel,
// before a barrier that the caller has passed. Called by one wave.
DEVICE void put_with_signal(const Rank& me, const Peer& peer, u8* to, const u8* from, u64 bytes,
                            Signal signal) {
  copy_bytes(peer.heap + (to - me.heap), from, bytes, lane(), WAVE);
  sync_wave();
  if (lane() != 0) return;
  if (bytes > 0) release_fence();
  set(me, peer, signal.word, signal.sum);
}

// Copies a word of the peer's heap to this rank's, sooner or later. Called by one thread.
DEVICE void get(const Rank& me, const Peer& peer, u64* to, const u64* word) {
  store_flag(to, load_flag((u64*)(peer.heap + ((u8*)word - me.heap))));
}

// Returns once all that this rank has issued is complete. It may wait for ever for a dead peer.
DEVICE void quiet(const Rank&) {}

// Makes the puts visible whose signals have been seen. Called only if the host finds that an
// acquire fence is not enough for that.
DEVICE void flush(const Rank&) {}

// Called in every wait, for libraries that move data only while they are being called.
DEVICE void progress(const Rank&) {}

}  // namespace ll_ep::transport
