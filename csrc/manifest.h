// A manifest tells one destination which of this rank's tokens its experts get. The sender sorts,
// because it has the fewest ids to look at and can do so while its rows are on their way.
//
// It lists them twice: as entries, sorted by expert and then token, and as the routes of each token
// that is bound for the destination. The entries follow the last route.
#pragma once

namespace ll_ep {

// An expert's answers come one for each entry, or one for each token if they are summed first.
enum Listing { BY_ENTRY, BY_TOKEN };

DEVICE u32 entry_of(int local_expert, int token) { return local_expert << 16 | token; }
DEVICE int expert_in(u32 entry) { return entry >> 16; }
DEVICE int token_in(u32 entry) { return entry & 0xffff; }

// A choice as its destination sees it.
struct alignas(8) Route {
  int target;  // negative if the expert is elsewhere
  float weight;

  static DEVICE Route to(int expert, u32 entry, float weight) {
    return {int(expert << 18 | entry), weight};
  }
  DEVICE int local_expert() const { return target >> 18; }
  DEVICE int entry() const { return target & 0x3ffff; }
};

// Which of 32 tokens are bound for a destination, and how many earlier ones are.
struct alignas(8) BoundTokens {
  u32 bits, earlier;

  DEVICE bool has(int token) const { return bits >> token % 32 & 1; }
  DEVICE u32 index(int token) const {
    return earlier + count_bits(bits & ((1u << token % 32) - 1));
  }
};

// The tag of a dispatch.
DEVICE u32 sizes_tag(u32 entries, u32 tokens) { return tokens << 18 | entries; }
DEVICE u32 size_in(u32 tag, int listing) {
  return tag == ABSENT ? 0 : listing == BY_TOKEN ? tag >> 18 : tag & 0x3ffff;
}

DEVICE u32* entries_of(u8* manifest, u32 tokens) {
  return at<u32>(manifest, manifest::ROUTES, tokens);
}

// Sorts with one bitmap of tokens per expert: a token's place is the number of bits before it.
// Experts are taken a tile at a time, as many as shared memory has room for.
struct Sorter {
  static constexpr int WORDS = ceil_div(MAX_TOKENS, 32);
  static constexpr int PITCH = WORDS | 1;  // odd, against bank conflicts
  static constexpr int TILE = lesser(LOCAL_EXPERTS, 4096 / PITCH);
  u32 bitmaps[TILE][PITCH], starts[TILE + 1];
  u32 bound[WORDS], bound_starts[WORDS + 1];
  u32 first_place;  // answers from lower ranks come first in `returns`

  DEVICE void clear() {
    for (int i = thread(); i < TILE * PITCH; i += threads()) bitmaps[i / PITCH][i % PITCH] = 0;
    for (int i = thread(); i < WORDS; i += threads()) bound[i] = 0;
    if (thread() == 0) first_place = 0;
    sync_block();
  }

  DEVICE u32 tokens_before(int expert, int token) const {
    u32 count = token % 32 ? count_bits(bitmaps[expert][token / 32] << (32 - token % 32)) : 0;
    ROLLED
    for (int word = 0; word < token / 32; ++word) count += count_bits(bitmaps[expert][word]);
    return count;
  }

  DEVICE BoundTokens bound_word(int word) const { return {bound[word], bound_starts[word]}; }

  DEVICE void write_bound_tokens(BoundTokens* out) const {
    for (int word = thread(); word < WORDS; word += threads()) out[word] = bound_word(word);
  }

  // Counts for `size` of a peer's experts from `first` on. The sorter must be clear.
  DEVICE void count(const Routes& routes, int peer, int first, int size, u32 earlier_entries) {
    const int begin = first_expert(peer);
    u32 lower = 0;
    ROLLED
    for (int choice = thread(); choice < routes.tokens * TOP_K; choice += threads()) {
      if (routes.weights) prefetch(routes.weights + choice);
      const u64 id = routes.id(choice), expert = id - begin;
      const u32 token = u32(choice) / TOP_K, bit = 1u << token % 32;
      lower += id < u64(begin);
      if (expert < u64(experts_on(peer))) shared_or(&bound[token / 32], bit);
      if (expert - first < u64(size)) shared_or(&bitmaps[expert - first][token / 32], bit);
    }
    lower = wave_sum(lower);
    if (!MASKING && lane() == 0 && lower > 0) shared_add(&first_place, lower);
    sync_block();
    if (wave() == 0) {
      running_totals<TILE>(starts, size, earlier_entries,
                           [&](int expert) { return tokens_before(expert, routes.tokens); });
    }
    if (wave() == lesser(1, waves() - 1)) {
      running_totals<WORDS>(bound_starts, WORDS, 0, [&](int i) { return count_bits(bound[i]); });
    }
    sync_block();
  }

  // Lists the choices of the counted tile in the manifest, if any, and their addresses in the plan.
  DEVICE void list(const Routes& routes, int peer, int first, int size, u8* plan, u8* out) const {
    ROLLED
    for (int choice = thread(); choice < routes.tokens * TOP_K; choice += threads()) {
      const int token = u32(choice) / TOP_K;
      const BoundTokens word = bound_word(token / 32);
      if (!word.has(token)) continue;
      const u64 expert = u64(routes.id(choice)) - first_expert(peer);
      Route route{-1, 0};
      if (expert - first < u64(size)) {
        const u32 entry = starts[expert - first] + tokens_before(expert - first, token);
        *at<Address>(plan, plan::ADDRESSES, BY_ENTRY, choice) =
            address_of(peer, first_place + entry);
        *at<Address>(plan, plan::ADDRESSES, BY_TOKEN, choice) =
            address_of(peer, first_place + word.index(token));
        if (out) entries_of(out, bound_starts[WORDS])[entry] = entry_of(expert, token);
        route = Route::to(expert, entry, routes.weight(choice));
      } else if (expert < u64(experts_on(peer))) {
        continue;  // it is in another tile
      }
      if (out) *at<Route>(out, manifest::ROUTES, word.index(token), u32(choice) % TOP_K) = route;
    }
    for (int i = threads() - 1 - thread(); out && i <= size; i += threads()) {
      *at<u32>(out, manifest::STARTS, first + i) = starts[i];
    }
  }

  // Writes the manifest for `peer` to locate(), which may be null, and returns its tag.
  template <class Locate>
  DEVICE u32 write_manifest(const Routes& routes, int peer, u32 signature, u8* plan,
                            Locate locate) {
    u32 entries = 0;
    for (int first = 0; first < LOCAL_EXPERTS; first += TILE) {
      if (first > 0) sync_block(), clear();
      const int size = greater(0, lesser(TILE, experts_on(peer) - first));
      count(routes, peer, first, size, entries);
      list(routes, peer, first, size, plan, locate());
      entries = starts[size];
    }
    if (u8* out = locate()) {
      write_bound_tokens(at<BoundTokens>(out, manifest::BOUND));
      if (thread() == 0) *at<u32>(out, manifest::FIRST_PLACE) = first_place;
      if (thread() == 0) *at<u32>(out, manifest::SIGNATURE) = signature;
    }
    return sizes_tag(entries, bound_starts[WORDS]);
  }
};

}  // namespace ll_ep
