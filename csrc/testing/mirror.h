// For the benchmark, a rank's peers can be mirrors: what it sends to one arrives in its own heap,
// as if that peer had sent it. So one rank has the whole GPU, and peers that send exactly when it
// does.
//
// Wired mirrors also have a link's costs, for which PCIe stands in. None of this leaves an
// instruction in a program whose peers are real.
#pragma once

#include "platform/device.h"

namespace ll_ep {

// The number by which a mapped peer knows this rank.
DEVICE int index_at(const Rank& me, int peer) { return PEERS == REAL_PEERS ? me.index : peer; }

// Host memory: room for a copy of the heap, which nobody reads, and below it a line for each block.
DEVICE u8* wire(const Rank& me) { return *at<u8*>(me.heap, heap::WIRE, 0); }

// PCIe has a seventh of NVLink's bandwidth. So the rows for one of seven peers are also stored
// across it, which takes as long as all rows would on NVLink.
DEVICE bool crosses_wire(int peer) { return PEERS == WIRED_MIRRORS && peer == 1; }
DEVICE u8* across_wire(const Rank& me, u8* in_heap) { return wire(me) + (in_heap - me.heap); }

// On a link, a fence waits for the peer's answer. This waits for the host's, which is zero.
DEVICE u32 answer_across_wire(const Rank& me) {
  if (PEERS != WIRED_MIRRORS) return 0;
  return load_flag((u64*)(wire(me) - (launched_block() + 1) * LINE_BYTES));
}

}  // namespace ll_ep
