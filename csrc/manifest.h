// A manifest tells one destination which of this rank's tokens its experts get. The sender sorts,
// because it has the fewest ids to look at and can do so while its rows are on their way.
#pragma once

namespace ll_ep {

struct Routes {
  const void* ids;  // [tokens, TOP_K]
  int tokens;
  int wide;  // 64-bit ids

  DEVICE i64 id(int choice) const {
    return wide ? ((const i64*)ids)[choice] : ((const int*)ids)[choice];
  }
};

// An entry of a manifest. Entries are sorted by expert, then token.
DEVICE u32 entry_of(int local_expert, int token) { return local_expert << 16 | token; }
DEVICE int expert_in(u32 entry) { return entry >> 16; }
DEVICE int token_in(u32 entry) { return entry & 0xffff; }

// Sorts with one bitmap of tokens per expert: a token's place is the number of bits before it.
// Experts are taken a tile at a time, as many as shared memory has room for.
struct Sorter {
  static constexpr int WORDS = ceil_div(MAX_TOKENS, 32) | 1;  // odd, against bank conflicts
  static constexpr int TILE = lesser(LOCAL_EXPERTS, 4096 / WORDS);
  u32 bitmaps[TILE][WORDS];
  u32 starts[TILE + 1];
  u32 earlier;  // choices of experts on lower ranks, whose answers come first in `returns`

  DEVICE void clear() {
    for (int i = thread(); i < TILE * WORDS; i += THREADS) bitmaps[i / WORDS][i % WORDS] = 0;
    if (thread() == 0) earlier = 0;
    sync_block();
  }

  DEVICE u32 tokens_before(int expert, int token) const {
    u32 count = token % 32 ? count_bits(bitmaps[expert][token / 32] << (32 - token % 32)) : 0;
    ROLLED
    for (int word = 0; word < token / 32; ++word) count += count_bits(bitmaps[expert][word]);
    return count;
  }

  DEVICE void mark(const Routes& routes, int rank_begin, int tile_begin, int tile_size) {
    u32 lower = 0;
    ROLLED
    for (int choice = thread(); choice < routes.tokens * TOP_K; choice += THREADS) {
      const u64 id = routes.id(choice);
      const u32 token = u32(choice) / TOP_K;
      lower += id < u64(rank_begin);
      if (id - tile_begin < u64(tile_size)) {
        shared_or(&bitmaps[id - tile_begin][token / 32], 1u << token % 32);
      }
    }
    lower = wave_sum(lower);
    if (!MASKING && lane() == 0 && lower > 0) shared_add(&earlier, lower);
    sync_block();
  }

  DEVICE void count(const Routes& routes, int tile_size, u32 total) {
    if (wave() == 0) {
      running_totals<TILE>(starts, tile_size, total,
                           [&](int expert) { return tokens_before(expert, routes.tokens); });
    }
    sync_block();
  }

  // Writes the manifest for `peer` to locate(), if that is not null, and each choice's address to
  // the plan. Returns the number of entries. The sorter must be clear, and is not left so.
  template <class Locate>
  DEVICE u32 write_manifest(const Routes& routes, int peer, u8* plan, Locate locate) {
    const int begin = first_expert(peer), experts = first_expert(peer + 1) - begin;
    u32 total = 0;
    for (int first = 0; first < LOCAL_EXPERTS; first += TILE) {
      if (first > 0) sync_block(), clear();
      const int size = greater(0, lesser(TILE, experts - first));
      mark(routes, begin, begin + first, size);
      count(routes, size, total);
      u8* out = locate();
      ROLLED
      for (int choice = thread(); choice < routes.tokens * TOP_K; choice += THREADS) {
        const u64 expert = u64(routes.id(choice)) - (begin + first);
        if (expert >= u64(size)) continue;
        const int token = u32(choice) / TOP_K;
        const u32 index = starts[expert] + tokens_before(expert, token);
        *at<Address>(plan, plan::ADDRESSES, choice) = address_of(peer, earlier + index);
        if (out) *at<u32>(out, manifest::ENTRIES, index) = entry_of(first + expert, token);
      }
      for (int i = thread(); out && i <= size; i += THREADS) {
        *at<u32>(out, manifest::STARTS, first + i) = starts[i];
      }
      if (out && thread() == 0) *at<u32>(out, manifest::FIRST_PLACE) = earlier;
      total = starts[size];
    }
    return total;
  }
};

}  // namespace ll_ep
