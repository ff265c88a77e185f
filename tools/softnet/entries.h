// Checks and decodes the entries of an mlx5 send queue. It also compiles for the CPU, for tests.
//
// An entry has segments of 16 bytes: control, a dynamic connection's peer, the remote address, and
// then a local address, inline bytes or an atomic's operands. Four segments make a block.
#pragma once
#include "nic.h"

#ifdef __CUDACC__
#define ON_NIC __device__ __forceinline__
#else
#define ON_NIC inline
#endif

namespace softnet {

enum Opcode { NOP = 0, WRITE = 8, READ = 0x10, ADD = 0x12, SWAP = 0x14, MASKED_ADD, DUMP = 0x23 };
enum Syndrome : uint8_t { FINE, BAD_ENTRY = 2, NO_ANSWER = 0x15 };
enum Op : uint8_t { NOTHING, COPY, COPY_WORD, SET_WORD, ADD_WORD, STOP };

struct alignas(16) Segment {
  uint32_t x, y, z, w;
};

// Registered memory, as the NICs see it.
struct Span {
  uint64_t address, bytes, at;
  int port;
  bool is_relaxed;
};

// Addresses are those of the NICs. `from` is the value itself for SET_WORD and ADD_WORD.
struct Transfer {
  uint64_t to, from;
  uint32_t bytes;
  Op op;
};

struct Decoded {
  Transfer transfer;
  bool is_good, wants_completion;
  bool is_relaxed;  // a plain write, to memory that was registered with relaxed ordering
};

// What decoding needs to know of a queue.
struct Ring {
  const Segment* segments;
  int16_t port, peer, number, log_depth;
};

ON_NIC uint32_t swapped(uint32_t word) {
  return word << 24 | (word & 0xff00) << 8 | (word >> 8 & 0xff00) | word >> 24;
}
ON_NIC uint64_t swapped(uint32_t high, uint32_t low) {
  return uint64_t(swapped(high)) << 32 | swapped(low);
}

// Where a block's segment lies. Below 0 and above 3 it is one of a neighbouring block.
ON_NIC const Segment* segment_of(const Ring& ring, uint16_t index, int segment) {
  return ring.segments + ((4 * index + segment) & ((4 << ring.log_depth) - 1));
}

// A block, and the first segment of each neighbour. Only entries of two blocks need those.
struct Fetched {
  Segment before, block[4], after;
};

// 0 unless the key is the port's, and covers the bytes.
ON_NIC uint64_t translate(const Span* spans, uint32_t key, int port, uint64_t address,
                          uint64_t bytes) {
  if (key - 1 >= REGIONS) return 0;
  const Span& span = spans[key - 1];
  const bool fits = address >= span.address && address + bytes <= span.address + span.bytes;
  return span.at && span.port == port && fits ? span.at + (address - span.address) : 0;
}

// The number of segments of the entry that this begins, or 0 if it is not the one expected.
ON_NIC uint32_t size_of(const Ring& ring, Segment control, uint16_t index) {
  const bool is_ours = swapped(control.y) >> 8 == uint32_t(ring.number);
  return is_ours && uint16_t(swapped(control.x) >> 8) == index ? swapped(control.y) & 0x3f : 0;
}

// Each block is decoded by itself, so that many can be at once. The second of an entry does
// nothing.
ON_NIC Decoded decode(const Ring& ring, uint16_t index, const Fetched& fetched, const Span* spans) {
  const auto& [before, block, after] = fetched;
  const bool skip = ring.peer == ANY_PEER;
  const Segment control = block[0], route = block[1], remote = skip ? block[2] : block[1];
  const Segment a = skip ? block[3] : block[2], b = skip ? after : block[3];
  if (size_of(ring, before, index - 1) > 4) return {{}, true};

  const uint32_t opcode = swapped(control.x) & 0xff, size = size_of(ring, control, index);
  const bool is_write = opcode == WRITE, is_inline = is_write && swapped(a.x) >> 31;
  Transfer transfer = {};
  bool is_good = size > 0 && size <= 8;
  if (is_inline) {
    transfer = {0, uint64_t(a.z) << 32 | a.y, swapped(a.x) & 0x3ff, SET_WORD};
    is_good &= transfer.bytes <= 8;
  } else if (is_write || opcode == READ) {
    const uint32_t bytes = swapped(a.x);
    const uint64_t local = translate(spans, swapped(a.y), ring.port, swapped(a.z, a.w), bytes);
    transfer = {0, local, bytes, COPY};
    is_good &= local != 0 && size == 3u + skip;
  } else if (opcode == ADD || opcode == MASKED_ADD || opcode == SWAP) {
    const bool is_short = swapped(control.x) >> 24 == 8;
    const uint64_t operand = is_short ? swapped(a.x) : swapped(a.x, a.y);
    transfer = {0, operand, is_short ? 4u : 8u, opcode == SWAP ? SET_WORD : ADD_WORD};
    if (opcode == SWAP) is_good &= is_short ? !(~a.z | a.w) : !(~b.x | ~b.y | b.z | b.w);
    if (opcode == MASKED_ADD) is_good &= is_short ? !a.y : !(a.z | a.w);
    is_good &= swapped(remote.y) % transfer.bytes == 0;
  } else {
    is_good &= opcode == NOP || opcode == DUMP;
  }
  const bool wants_completion = swapped(control.z) & 8;
  if (transfer.op == NOTHING) return {transfer, is_good, wants_completion};

  const int peer = skip ? (swapped(route.w) & 0xffff) - 1 : ring.peer;
  const uint32_t key = swapped(remote.z);
  transfer.to = translate(spans, key, peer, swapped(remote.x, remote.y), transfer.bytes);
  if (!is_good || !transfer.to) return {};
  if (opcode == READ) transfer = {transfer.from, transfer.to, transfer.bytes, COPY};
  // An aligned word moves in one piece, as it does on a real NIC.
  const bool is_word = transfer.bytes == 8 && (transfer.to | transfer.from) % 8 == 0;
  if (transfer.op == COPY && is_word) transfer.op = COPY_WORD;
  return {transfer, true, wants_completion, is_write && spans[key - 1].is_relaxed};
}

// The last 8 bytes of a completion: its entry's index, and whether that has failed.
ON_NIC uint64_t completion_word(uint16_t index, Syndrome syndrome) {
  return uint64_t(swapped(index << 16 | (syndrome ? 0xd0 : 0))) << 32;
}

}  // namespace softnet
