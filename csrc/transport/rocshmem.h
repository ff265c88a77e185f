// Puts and signals through rocSHMEM. copy.h describes each function.
#pragma once

#include "platform/device.h"

// Its device bitcode exports these unmangled, so compiling needs no header.
extern "C" {
__attribute__((device)) void rocshmem_putmem_nbi_wave(void* to, const void* from,
                                                      unsigned long bytes, int pe);
__attribute__((device)) void rocshmem_uint64_atomic_set(unsigned long* word, unsigned long value,
                                                        int pe);
__attribute__((device)) int rocshmem_uint64_test(unsigned long* word, int test,
                                                 unsigned long value);
__attribute__((device)) void rocshmem_fence();
__attribute__((device)) void rocshmem_quiet();
}

namespace ll_ep::transport {

constexpr int ROCSHMEM_CMP_EQ = 0;

DEVICE void put(const Rank&, const Peer& peer, u8* to, const u8* from, u64 bytes) {
  rocshmem_putmem_nbi_wave(to, from, bytes, peer.pe);
}

// NICs that the GPU drives have 64-bit atomics only.
DEVICE void signal(const Rank&, const Peer& peer, u64* word, u64 value) {
  rocshmem_uint64_atomic_set((unsigned long*)word, value, peer.pe);
}

DEVICE void fence(const Rank&) { rocshmem_fence(); }
DEVICE void quiet(const Rank&) { rocshmem_quiet(); }

// The test does not promise to invalidate what the caches hold of the rows.
DEVICE bool confirm(u64* word, u64 value) {
  const bool holds = rocshmem_uint64_test((unsigned long*)word, ROCSHMEM_CMP_EQ, value);
  acquire_fence();
  return holds;
}

DEVICE void progress(const Rank&) {}

}  // namespace ll_ep::transport
