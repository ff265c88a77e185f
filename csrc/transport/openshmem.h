// Puts and signals through OpenSHMEM 1.4, on the CPU. copy.h describes each function.
#pragma once

#include "platform/device.h"

// Declared here so that compiling needs no header. The library is loaded before the kernels.
extern "C" {
void shmem_putmem_nbi(void* to, const void* from, size_t bytes, int pe);
void shmem_ulonglong_atomic_set(unsigned long long* word, unsigned long long value, int pe);
int shmem_ulonglong_test(volatile unsigned long long* word, int test, unsigned long long value);
void shmem_fence();
void shmem_quiet();
void opal_progress();
}

namespace ll_ep::transport {

constexpr int SHMEM_CMP_EQ = 0;

DEVICE void put(const Rank&, const Peer& peer, u8* to, const u8* from, u64 bytes) {
  shmem_putmem_nbi(to, from, bytes, peer.pe);
}

DEVICE void signal(const Rank&, const Peer& peer, u64* word, u64 value) {
  shmem_ulonglong_atomic_set(word, value, peer.pe);
}

DEVICE void fence(const Rank&) { shmem_fence(); }
DEVICE void quiet(const Rank&) { shmem_quiet(); }
DEVICE bool confirm(u64* word, u64 value) {
  return shmem_ulonglong_test(word, SHMEM_CMP_EQ, value);
}

// Open MPI's shmem_test does not poll the network.
DEVICE void progress(const Rank&) { opal_progress(); }

}  // namespace ll_ep::transport
