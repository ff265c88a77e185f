// A manifest tells one destination which of a rank's tokens its experts get. It has an entry for
// each pair of an expert and a token, sorted by expert and then by token.
#pragma once

#include "platform/device.h"
#include "routing/nodes.h"

namespace ll_ep {

DEVICE u32 entry_of(int local_expert, int token) {
  return entry::EXPERT.pack(local_expert) | entry::TOKEN.pack(token);
}

DEVICE ManifestHeader* header_of(u8* manifest) {
  return at<ManifestHeader>(manifest, manifest::HEADER);
}

DEVICE SmallHeader* small_header_of(u8* manifest) {
  return at<SmallHeader>(manifest, manifest::SMALL_HEADER);
}

DEVICE NodeHeader* node_header_of(u8* manifest) {
  return at<NodeHeader>(manifest, manifest::NODE_HEADER);
}

// A message has the heads of its node's manifests, which are all but their entries. Then come the
// entries of them all. With one rank in the node, that is just a manifest.
DEVICE u8* head_in_message(const Rank& me, u8* manifests, int index) {
  return manifests + index * i64(me.entries.offset);
}

DEVICE u32* entries_in_message(const Rank& me, u8* manifests, int node) {
  return (u32*)head_in_message(me, manifests, ranks_in(node));
}

// The bitmap that covers a token. On the relay route one for the whole node follows it.
enum Audience { FOR_PEER, FOR_NODE };

DEVICE TokenBitmap* bitmap_in(u8* manifest, int token) {
  return at<TokenBitmap>(manifest, manifest::BITMAPS, token / 32);
}

DEVICE bool has_token(TokenBitmap bitmap, u32 token) { return bitmap.bits >> token % 32 & 1; }

// A token's index among those that go to the same destination.
DEVICE u32 index_of(TokenBitmap bitmap, u32 token) {
  return bitmap.earlier + count_bits(bitmap.bits & low_bits(token % 32));
}

// The place of the set bit that has n others below it.
DEVICE int nth_bit(u32 bits, int n) {
  int place = 0;
  UNROLLED
  for (int step = 16; step > 0; step /= 2) {
    if (count_bits(bits & low_bits(place + step)) <= n) place += step;
  }
  return place;
}

// The tag of a dispatch gives the sizes of its manifest.
DEVICE u32 sizes_tag(u32 entries, u32 tokens) {
  return dispatch_tag::TOKENS.pack(tokens) | dispatch_tag::ENTRIES.pack(entries);
}

// A polled one arrives before its sender has sorted, with sizes that no call can have.
constexpr u32 POLLED_DISPATCH = dispatch_tag::TOKENS.mask();
static_assert(dispatch_tag::TOKENS.in(POLLED_DISPATCH) > limit::MAX_TOKENS);

DEVICE u32 size_in(u32 tag, int listing) {
  if (tag == ABSENT) return 0;
  return listing == BY_TOKEN ? dispatch_tag::TOKENS.in(tag) : dispatch_tag::ENTRIES.in(tag);
}

}  // namespace ll_ep
