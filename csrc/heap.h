// Where things lie in a heap. All ranks' heaps have the same layout, so each function takes the
// address of any of them.
#pragma once

#include "platform/device.h"

namespace ll_ep {

DEVICE u64 offset_in(const RowRegion& region, u32 i, u32 j = 0) {
  return u64(region.offset + i * region.stride0 + j * region.stride1) * LINE_BYTES;
}

// Calls of one kind are numbered by their epoch, and take two slots in turn. So a sender can fill
// one while the receiver still reads the other.
static_assert(SLOTS == 2, "SlotPair loads both with one index");
DEVICE u32 slot_of(u32 epoch) { return epoch % SLOTS; }

// The rows that all ranks together can send to one expert.
DEVICE u32 capacity(const Rank& me) { return WORLD * me.max_tokens; }

DEVICE u8* manifest_from(const Rank& me, u8* heap, int source, u32 epoch) {
  return heap + offset_in(me.regions.manifests, slot_of(epoch), source);
}

DEVICE u64 dispatch_inbox_offset(const Rank& me, int source, u32 epoch) {
  return offset_in(me.regions.dispatch_inbox, slot_of(epoch), source);
}

// A masked rank may wake up and write at any time, so with masking each writer has rows of its own.
DEVICE int inbox_part(int writer) { return MASKING ? writer : 0; }

DEVICE u8* combine_inbox(const Rank& me, u8* heap, int writer, u32 epoch) {
  return heap + offset_in(me.regions.combine_inbox, slot_of(epoch), inbox_part(writer));
}

// For outputs that are read in place: their rows in the writer's combine input, by place.
DEVICE u32* input_row_numbers(const Rank& me, u8* heap, int writer, u32 epoch) {
  return (u32*)(heap + offset_in(me.regions.input_rows, slot_of(epoch), inbox_part(writer)));
}

// A rank stages nothing for itself.
DEVICE u8* staging(const Rank& me, const RowRegion& region, int peer) {
  return me.heap + offset_in(region, peer - (peer > me.index));
}

}  // namespace ll_ep
