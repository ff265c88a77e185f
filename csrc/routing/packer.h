// Finds where tokens lie in staging, in which each node's rows are packed without gaps. Every block
// of a send works that out for itself, which spares a kernel before it.
#pragma once

#include "platform/grid.h"
#include "routing/nodes.h"
#include "routing/placement.h"
#include "routing/routes.h"

namespace ll_ep {

// It holds a bitmap for each node, of one tile of tokens at a time. It lives in shared memory.
struct Packer {
  static constexpr int WORDS = 4, TILE = 32 * WORDS;
  u32 bitmaps[NODES][WORDS];
  u32 earlier[NODES];  // tokens in the tiles before
  u32 choices[NODES];  // in the whole call
  u32 tokens, token_stride;

  // Includes a barrier.
  DEVICE void clear(const DispatchSend& args) {
    for (int node = thread(); node < NODES; node += threads()) {
      for (u32& word : bitmaps[node]) word = 0;
      earlier[node] = choices[node] = 0;
    }
    if (thread() == 0) tokens = args.routes.tokens, token_stride = args.row.token_stride;
    sync_block();
  }

  // Counts all choices, and marks those of the first tile. A barrier must follow.
  DEVICE void begin(const Routes& routes) {
    each_choice(routes, 0, choices_in(routes), [&](int node, u32 token) {
      shared_add(&choices[node], 1);
      if (token < TILE) mark(node, token);
    });
  }

  // Goes on to the tile that begins with this token. Includes barriers.
  DEVICE void advance(const Routes& routes, u32 first) {
    sync_block();
    for (int node = thread(); node < NODES; node += threads()) {
      for (u32& word : bitmaps[node]) earlier[node] += count_bits(word), word = 0;
    }
    sync_block();
    each_choice(routes, first * TOP_K, lesser((first + TILE) * TOP_K, choices_in(routes)),
                [&](int node, u32 token) { mark(node, token); });
    sync_block();
  }

  // A token's index among those for a node. It must be in the current tile.
  DEVICE u32 index_of(int node, u32 token) const {
    u32 index = earlier[node];
    UNROLLED
    for (int i = 0; i < WORDS; ++i) {
      index += count_bits(bitmaps[node][i] & low_bits(greater(int(token % TILE) - 32 * i, 0)));
    }
    return index;
  }

  // Where a node's manifests begin in staging, with room for its rows below them. All lanes of a
  // wave ask together.
  DEVICE u64 manifests_offset(const Rank& me, int node) const {
    u32 rows = 0;
    for (int first = 0; first < NODES; first += WAVE) {
      if (first + lane() <= node) rows += lesser(choices[first + lane()], tokens);
    }
    return u64(wave_sum(rows)) * token_stride + u64(node) * me.message_manifest_bytes;
  }

 private:
  DEVICE void mark(int node, u32 token) {
    shared_or(&bitmaps[node][token % TILE / 32], 1u << token % 32);
  }

  // From the middle of the block on, so that its first waves are free to load their rows.
  template <class Visit>
  static DEVICE void each_choice(const Routes& routes, u32 begin, u32 end, Visit visit) {
    ROLLED
    for (u32 choice = begin + (thread() ^ bookkeeping_thread()); choice < end;
         choice += threads()) {
      const u32 expert = chosen_expert(routes, choice);
      if (expert < EXPERTS) visit(node_of(rank_of(expert)), choice / TOP_K);
    }
  }
};

}  // namespace ll_ep
