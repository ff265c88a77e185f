// Where things lie in a heap. All ranks' heaps have the same layout, so each function takes the
// address of any of them.
#pragma once

#include "platform/device.h"
#include "routing/nodes.h"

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

// A dispatch by puts arrives in one stretch. Its manifests begin at this offset, and its rows lie
// below that, the first one highest. So neither place depends on the number of rows or their size.
DEVICE u64 message_offset(const Rank& me, int sender, u32 epoch) {
  const RowRegion& inbox = RELAYS ? me.regions.relay_inbox : me.regions.dispatch_inbox;
  return offset_in(inbox, slot_of(epoch), sender + 1) - me.message_manifest_bytes;
}

DEVICE u8* row_below(u8* manifests, u32 index, u64 stride) {
  return manifests - (index + 1) * stride;
}

DEVICE u8* manifest_from(const Rank& me, u8* heap, int source, u32 epoch) {
  if (HAS_PUT_PEERS && !RELAYS) return heap + message_offset(me, source, epoch);
  return heap + offset_in(me.regions.manifests, slot_of(epoch), source);
}

// For a mapped source. With relays only the ranks of this node are.
DEVICE u64 dispatch_inbox_offset(const Rank& me, int source, u32 epoch) {
  const int writer = RELAYS ? index_in_node(source) : source;
  return offset_in(me.regions.dispatch_inbox, slot_of(epoch), writer);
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

// Staging has slots too: a put may read its source until the peer has received the call.
DEVICE u8* staging(const Rank& me, const RowRegion& region, u32 epoch) {
  return me.heap + offset_in(region, slot_of(epoch));
}

DEVICE u64 room_for_outputs(const Rank& me) {
  return u64(me.regions.staged_outputs.stride0) * LINE_BYTES;
}

// In a relay's heap: the offset at which a rank of its node has staged its outputs for a source.
DEVICE u64* offer_word(u8* heap, int served, int index, u32 epoch) {
  return at<u64>(heap, heap::OFFERS, slot_of(epoch), served, index);
}

DEVICE Message& outbox(const Rank& me, Kind kind, int index) {
  return *at<Message>(me.heap, heap::OUTBOX, kind, index);
}

}  // namespace ll_ep
