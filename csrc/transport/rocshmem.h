// Puts and signals through rocSHMEM. copy.h describes each function.
#pragma once

#include "platform/wave.h"
#include "transport/signal.h"

// Its device bitcode exports these unmangled, so compiling needs no header. ll_ep/_jit/amdgpu.py
// links the functions that are declared here, and no others.
extern "C" {
__attribute__((device)) void rocshmem_int64_p(long* word, long value, int pe);
__attribute__((device)) void rocshmem_uint64_atomic_add(unsigned long* word, unsigned long amount,
                                                        int pe);
__attribute__((device)) void rocshmem_putmem_nbi_wave(void* to, const void* from,
                                                      unsigned long bytes, int pe);
__attribute__((device)) void rocshmem_getmem_nbi(void* to, const void* from, unsigned long bytes,
                                                 int pe);
__attribute__((device)) void rocshmem_fence_pe(int pe);
__attribute__((device)) void rocshmem_quiet();
}

// Each function holds the code of all back ends, and needs a stack. Inlined into every wait, that
// would take long to compile, and compete with the rows for registers.
#define OUT_OF_LINE [[clang::noinline]]

namespace ll_ep::transport {

// A put of one word. Where the GPU drives the NIC, an atomic set takes two blocking round trips.
DEVICE void set(const Rank&, const Peer& peer, u64* word, u64 value) {
  OUT_OF_LINE rocshmem_int64_p((long*)word, value, peer.pe);
}

// rocSHMEM's own put with a signal waits for the put's acknowledgement, even in its "nbi" form.
// Its fence need not: with one queue pair for each peer, as by default, the NIC keeps the order.
DEVICE void put_with_signal(const Rank& me, const Peer& peer, u8* to, const u8* from, u64 bytes,
                            Signal signal) {
  if (bytes > 0) {
    release_fence();  // the NIC reads what this kernel has written
    OUT_OF_LINE rocshmem_putmem_nbi_wave(to, from, bytes, peer.pe);
    sync_wave();  // to a peer that has an address here, every lane has copied a part
  }
  if (lane() != 0) return;
  if (bytes > 0) OUT_OF_LINE rocshmem_fence_pe(peer.pe);
  if (peer.heap) return set(me, peer, signal.word, signal.sum);
  OUT_OF_LINE rocshmem_uint64_atomic_add((unsigned long*)signal.word, signal.amount, peer.pe);
}

DEVICE void get(const Rank&, const Peer& peer, u64* to, const u64* word) {
  OUT_OF_LINE rocshmem_getmem_nbi(to, word, sizeof *word, peer.pe);
}

DEVICE void quiet(const Rank&) { OUT_OF_LINE rocshmem_quiet(); }
DEVICE void flush(const Rank&) {}
DEVICE void progress(const Rank&) {}

}  // namespace ll_ep::transport
