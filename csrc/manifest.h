// A manifest tells one destination which of this rank's tokens its experts get. The sender sorts,
// because it has the fewest ids to look at and can do so while its rows are on their way.
#pragma once

namespace ll_ep {

// An expert's answers come one for each entry, or one for each token if they are summed first.
enum Listing { BY_ENTRY, BY_TOKEN };

enum SignatureWord { OF_CALL, OF_SHAPE };

DEVICE u32 entry_of(int local_expert, int token) { return local_expert << 16 | token; }
DEVICE int expert_in(u32 entry) { return entry >> 16; }
DEVICE int token_in(u32 entry) { return entry & 0xffff; }

// Which of 32 tokens are bound for a destination, and how many earlier ones are.
struct alignas(8) TokenBitmap {
  u32 bits, earlier;

  DEVICE bool has(u32 token) const { return bits >> token % 32 & 1; }
  DEVICE u32 index(u32 token) const { return earlier + count_bits(bits & low_bits(token % 32)); }
};

// The tag of a dispatch.
DEVICE u32 sizes_tag(u32 entries, u32 tokens) { return tokens << 18 | entries; }
DEVICE u32 size_in(u32 tag, int listing) {
  return tag == ABSENT ? 0 : listing == BY_TOKEN ? tag >> 18 : tag & 0x3ffff;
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
    ROLLED
    for (int i = thread(); i < TILE * PITCH; i += threads()) bitmaps[i / PITCH][i % PITCH] = 0;
    ROLLED
    for (int i = thread(); i < WORDS; i += threads()) bound[i] = 0;
    if (thread() == 0) first_place = 0;
    sync_block();
  }

  DEVICE u32 tokens_before(u32 expert, u32 token) const {
    const auto below = [&](int word) {
      return count_bits(bitmaps[expert][word] & low_bits(greater<int>(token - 32 * word, 0)));
    };
    u32 count = 0;
    if constexpr (WORDS <= 8) {
      UNROLLED
      for (int word = 0; word < WORDS; ++word) count += below(word);
    } else {
      ROLLED
      for (int word = 0; word < ceil_div(token, 32); ++word) count += below(word);
    }
    return count;
  }

  DEVICE TokenBitmap bound_word(int word) const { return {bound[word], bound_starts[word]}; }

  DEVICE void write_bound_tokens(TokenBitmap* out) const {
    ROLLED
    for (int word = threads() - 1 - thread(); word < WORDS; word += threads())
      out[word] = bound_word(word);
  }

  // Counts for `size` of a peer's experts from `first` on. The sorter must be clear.
  DEVICE void count(const Routes& routes, int peer, u32 first, u32 size, u32 earlier_entries) {
    const u32 begin = first_expert(peer), experts = experts_on(peer);
    u32 lower = 0;
    ROLLED
    for (u32 choice = thread(); choice < routes.choices(); choice += threads()) {
      const u32 id = routes.expert(choice), expert = id - begin;
      const u32 token = choice / TOP_K, bit = 1u << token % 32;
      lower += id < begin;
      if (expert >= experts) continue;
      shared_or(&bound[token / 32], bit);
      if (expert - first < size) shared_or(&bitmaps[expert - first][token / 32], bit);
    }
    lower = wave_sum(lower);
    if (!MASKING && lane() == 0 && lower > 0) shared_add(&first_place, lower);
    sync_block();
    if (wave() == 0) {
      running_totals<TILE>(starts, size, earlier_entries, [&](int expert) {
        return tokens_before(expert, WORDS <= 8 ? 32 * WORDS : routes.tokens);
      });
    }
    if (wave() == lesser(1, waves() - 1)) {
      running_totals<WORDS>(bound_starts, WORDS, 0, [&](int i) { return count_bits(bound[i]); });
    }
    sync_block();
  }

  // Lists the choices of the counted tile in the manifest, if any, and their addresses in the plan.
  DEVICE void list(const Routes& routes, int peer, u32 first, u32 size, u8* plan, u8* out) const {
    const u32 begin = first_expert(peer) + first;
    ROLLED
    for (u32 choice = thread(); choice < routes.choices(); choice += threads()) {
      const u32 expert = routes.expert(choice) - begin, token = choice / TOP_K;
      if (expert >= size) continue;
      const u32 entry = starts[expert] + tokens_before(expert, token);
      const Address lowest = address_of(peer, first_place);
      *at<Address>(plan, plan::ADDRESSES, BY_ENTRY, choice) = lowest + entry;
      *at<Address>(plan, plan::ADDRESSES, BY_TOKEN, choice) =
          lowest + bound_word(token / 32).index(token);
      if (out) *at<u32>(out, manifest::ENTRIES, entry) = entry_of(first + expert, token);
    }
    ROLLED
    for (u32 i = threads() - 1 - thread(); out && i <= size; i += threads()) {
      *at<u32>(out, manifest::STARTS, first + i) = starts[i];
    }
  }

  // Writes the manifest for `peer` to locate(), which may be null, and returns its tag.
  template <class Locate>
  DEVICE u32 write_manifest(const Routes& routes, int peer, u32 signature, u32 note, u8* plan,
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
      write_bound_tokens(at<TokenBitmap>(out, manifest::BOUND));
      if (thread() == threads() / 2) {
        *at<u32>(out, manifest::FIRST_PLACE) = first_place;
        *at<u32>(out, manifest::SIGNATURE, OF_CALL) = signature;
        *at<u32>(out, manifest::NOTE) = note;
        if (DEEP_EP) *at<u32>(out, manifest::SIGNATURE, OF_SHAPE) = SHAPE_DIGEST;
      }
    }
    return sizes_tag(entries, bound_starts[WORDS]);
  }
};

}  // namespace ll_ep
