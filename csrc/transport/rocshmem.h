// Puts and signals through rocSHMEM. copy.h describes each function.
#pragma once

#include "platform/device.h"
#include "transport/signal.h"

// Its device bitcode exports these unmangled, so compiling needs no header.
extern "C" {
__attribute__((device)) void rocshmem_int64_p(long* word, long value, int pe);
__attribute__((device)) void rocshmem_uint64_atomic_add(unsigned long* word, unsigned long amount,
                                                        int pe);
__attribute__((device)) void rocshmem_putmem_signal_nbi_wave(void* to, const void* from,
                                                             unsigned long bytes,
                                                             unsigned long* word,
                                                             unsigned long value, int how, int pe);
__attribute__((device)) void rocshmem_getmem_nbi(void* to, const void* from, unsigned long bytes,
                                                 int pe);
__attribute__((device)) void rocshmem_quiet();
}

namespace ll_ep::transport {

constexpr int ROCSHMEM_SIGNAL_ADD = 1;

// A put of one word. Where the GPU drives the NIC, an atomic set takes two blocking round trips.
DEVICE void set(const Rank&, const Peer& peer, u64* word, u64 value) {
  rocshmem_int64_p((long*)word, value, peer.pe);
}

DEVICE void send_signal(const Rank& me, const Peer& peer, Signal signal) {
  if (peer.heap) return set(me, peer, signal.word, signal.sum);
  rocshmem_uint64_atomic_add((unsigned long*)signal.word, signal.amount, peer.pe);
}

DEVICE void put_with_signal(const Rank&, const Peer& peer, u8* to, const u8* from, u64 bytes,
                            Signal signal) {
  rocshmem_putmem_signal_nbi_wave(to, from, bytes, (unsigned long*)signal.word, signal.amount,
                                  ROCSHMEM_SIGNAL_ADD, peer.pe);
}

DEVICE void get(const Rank&, const Peer& peer, u64* to, const u64* word) {
  rocshmem_getmem_nbi(to, word, sizeof *word, peer.pe);
}

DEVICE void quiet(const Rank&) { rocshmem_quiet(); }
DEVICE void flush(const Rank&) {}
DEVICE void progress(const Rank&) {}

}  // namespace ll_ep::transport
