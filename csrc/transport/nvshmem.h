// Puts and signals through NVSHMEM. copy.h describes each function.
#pragma once

#include "platform/wave.h"
#include "transport/nvshmem_headers.h"
#include "transport/signal.h"

namespace ll_ep::transport {

DEVICE void set(const Rank&, const Peer& peer, u64* word, u64 value) {
  nvshmemx_signal_op((NvshmemWord*)word, value, NVSHMEM_SIGNAL_SET, peer.pe);
}

DEVICE void put_with_signal(const Rank&, const Peer& peer, u8* to, const u8* from, u64 bytes,
                            Signal signal) {
  // An add would take the network even to a peer that NVSHMEM has mapped.
  const bool adds = !peer.heap;
  const int operation = adds ? NVSHMEM_SIGNAL_ADD : NVSHMEM_SIGNAL_SET;
  const u64 operand = adds ? signal.amount : signal.sum;
  NvshmemWord* word = (NvshmemWord*)signal.word;
  if (bytes > 0) {
    nvshmemx_putmem_signal_nbi_warp(to, from, bytes, word, operand, operation, peer.pe);
  } else if (lane() == 0) {
    nvshmemx_signal_op(word, operand, operation, peer.pe);
  }
}

DEVICE void get(const Rank&, const Peer& peer, u64* to, const u64* word) {
  nvshmem_getmem_nbi(to, word, sizeof *word, peer.pe);
}

DEVICE void quiet(const Rank&) { nvshmem_quiet(); }

// Any test that succeeds enforces consistency for all that has arrived.
DEVICE void flush(const Rank& me) {
  nvshmem_uint64_test(at<NvshmemWord>(me.heap, heap::GENERATION), NVSHMEM_CMP_GE, 0);
}

DEVICE void progress(const Rank&) {}

}  // namespace ll_ep::transport
