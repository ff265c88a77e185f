// How a combine's outputs travel, and the tag that tells the peers.
#pragma once

#include "platform/device.h"

namespace ll_ep {

// From one output to the next in the combine inbox, if they travel as rows, or in blocks of BITS.
DEVICE u64 row_stride_of(const CombineMode& mode) {
  return mode.fp8 ? row_layout(FP8).stride : row_layout(PLAIN).stride;
}

constexpr u64 block_stride(int bits) { return bits == NARROW_BITS ? NARROW_STRIDE : WIDE_STRIDE; }

DEVICE u64 stride_of(const CombineMode& mode) {
  return mode.in_blocks ? block_stride(mode.bits) : row_stride_of(mode);
}

DEVICE u32 tag_of(const CombineMode& mode, u32 serial, Withheld withheld) {
  using namespace combine_tag;
  return (SERIAL.pack(serial) & SERIAL.mask()) | mode.tag | WITHHELD.pack(withheld);
}

// From a rank of this node: it offers its outputs for the node's sums. From another: they are such.
DEVICE bool is_joint(u32 tag) { return combine_tag::JOINT.in(tag); }

// Its rank blanks the inbox for the next call in this slot.
DEVICE bool is_small_combine(u32 tag) { return POLLS && combine_tag::SMALL.in(tag); }

DEVICE bool is_polled(u32 tag) { return POLLS && tag != ABSENT && combine_tag::POLLED.in(tag); }

DEVICE bool are_unlike(u32 tag, u32 other) {
  using namespace combine_tag;
  return (tag ^ other) &
         ~(INPUT.mask() | WITHHELD.mask() | JOINT.mask() | SMALL.mask() | POLLED.mask());
}

// The first argument of the combine in which two tags differ, or NO_FIELD.
DEVICE Field differing_field(u32 tag, u32 other) {
  using namespace combine_tag;
  if (SERIAL.in(tag ^ other)) return RECV;
  if (PAYLOAD.in(tag ^ other)) return COMBINE_METHOD;
  if (QUANTIZED.in(tag ^ other)) return COMBINE_QUANT;
  return MERGING.in(tag ^ other) ? REDUCE : NO_FIELD;
}

// 0, or 1 + the slot of the combine input from which the peer's outputs are to be read.
DEVICE int input_in(u32 tag) { return IN_PLACE ? combine_tag::INPUT.in(tag) : 0; }

}  // namespace ll_ep
