// Puts and signals through NVSHMEM. copy.h describes each function.
#pragma once

// nvshmem.h itself does not compile under NVRTC.
#include <device/nvshmem_defines.h>
#include <device/nvshmemx_defines.h>

#include "platform/device.h"

namespace ll_ep::transport {

DEVICE void put(const Rank&, const Peer& peer, u8* to, const u8* from, u64 bytes) {
  nvshmemx_putmem_nbi_warp(to, from, bytes, peer.pe);
}

// Signals only set. An add would take the network even to a peer that NVSHMEM has mapped.
DEVICE void signal(const Rank&, const Peer& peer, u64* word, u64 value) {
  nvshmemx_signal_op((uint64_t*)word, value, NVSHMEM_SIGNAL_SET, peer.pe);
}

// On IBGDA both calls drain queues, but NVSHMEM 3.4's fence misses some if a GPU has several NICs.
DEVICE void fence(const Rank&) {
  nvshmemi_device_state_d.ibgda_is_initialized ? nvshmem_quiet() : nvshmem_fence();
}

DEVICE void quiet(const Rank&) { nvshmem_quiet(); }

// A load may see a NIC's signal before the rows it follows. The test enforces consistency.
DEVICE bool confirm(u64* word, u64 value) {
  return nvshmem_uint64_test((uint64_t*)word, NVSHMEM_CMP_EQ, value);
}

DEVICE void progress(const Rank&) {}

}  // namespace ll_ep::transport
