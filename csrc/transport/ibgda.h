// Puts and signals that the kernels write straight into the queues of NVSHMEM's IBGDA transport.
// Nothing of NVSHMEM is linked in. copy.h describes each function.
//
// Each peer has one queue, so its messages are carried out in order. A peer that has an address
// here gets stores instead. It is never given bytes: a whole block copies those, in kernels/post.h.
#pragma once

#include "platform/wave.h"
#include "transport/ibgda_links.h"
#include "transport/signal.h"

#define LL_EP_TRACKS_PEERS

namespace ll_ep::transport {

DEVICE const mlx5::Connection& connection_to(const Rank& me, const Peer& peer) {
  return mlx5::link_to(me.heap, peer.pe).connection;
}

template <class T>
DEVICE T* mapped(const Rank& me, const Peer& peer, T* place) {
  return (T*)(peer.heap + ((const u8*)place - me.heap));
}

RARE void set(const Rank& me, const Peer& peer, u64* word, u64 value) {
  if (peer.heap) return store_flag(mapped(me, peer, word), value);
  mlx5::set(connection_to(me, peer), word, value);
}

RARE void get(const Rank& me, const Peer& peer, u64* to, const u64* word) {
  if (peer.heap) return store_flag(to, load_flag(mapped(me, peer, word)));
  mlx5::get(connection_to(me, peer), to, word);
}

// It includes what the wave has stored so far.
DEVICE void put_with_signal(const Rank& me, const Peer& peer, u8* to, const u8* from, u64 bytes,
                            Signal signal) {
  sync_wave();
  if (lane() != 0) return;
  if (peer.heap) return store_flag(mapped(me, peer, signal.word), signal.sum);
  mlx5::put_and_add(connection_to(me, peer), to, from, bytes, signal.word, signal.amount);
}

DEVICE bool is_busy(const Rank& me, const Peer& peer) {
  return !peer.heap && mlx5::is_busy(connection_to(me, peer));
}

// A dead peer holds this up until the NIC's retries have run out.
DEVICE void quiet(const Rank& me) {
  ROLLED
  for (int peer = 0; peer < WORLD; ++peer) {
    while (is_busy(me, me.peers[peer])) continue;
  }
}

DEVICE void flush(const Rank&) {}  // hosts that need one use nvshmem.h
DEVICE void progress(const Rank&) {}

}  // namespace ll_ep::transport
