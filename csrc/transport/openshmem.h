// Puts and signals through OpenSHMEM 1.4, on the CPU. copy.h describes each function.
#pragma once

#include "platform/device.h"
#include "transport/signal.h"

// Declared here so that compiling needs no header. The library is loaded before the kernels.
extern "C" {
void shmem_putmem_nbi(void* to, const void* from, size_t bytes, int pe);
void shmem_getmem_nbi(void* to, const void* from, size_t bytes, int pe);
void shmem_ulonglong_atomic_set(unsigned long long* word, unsigned long long value, int pe);
void shmem_ulonglong_atomic_add(unsigned long long* word, unsigned long long amount, int pe);
void shmem_fence();
void shmem_quiet();
void opal_progress();
}

namespace ll_ep::transport {

DEVICE void set(const Rank&, const Peer& peer, u64* word, u64 value) {
  shmem_ulonglong_atomic_set(word, value, peer.pe);
}

// This version has no call for both, and only a fence orders them.
DEVICE void put_with_signal(const Rank&, const Peer& peer, u8* to, const u8* from, u64 bytes,
                            Signal signal) {
  if (bytes > 0) shmem_putmem_nbi(to, from, bytes, peer.pe), shmem_fence();
  shmem_ulonglong_atomic_add(signal.word, signal.amount, peer.pe);
}

DEVICE void get(const Rank&, const Peer& peer, u64* to, const u64* word) {
  shmem_getmem_nbi(to, word, sizeof *word, peer.pe);
}

DEVICE void quiet(const Rank&) { shmem_quiet(); }
DEVICE void flush(const Rank&) {}

// Open MPI's own tests and waits do not poll the network.
DEVICE void progress(const Rank&) { opal_progress(); }

}  // namespace ll_ep::transport
