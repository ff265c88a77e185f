// Sorts a rank's choices into a manifest for one peer. The sender sorts because it has the fewest
// ids to look at, and can do so while its rows are on their way.
#pragma once

#include "platform/wave.h"
#include "routing/manifest.h"
#include "routing/placement.h"
#include "routing/routes.h"

namespace ll_ep {

// Each expert has a bitmap of tokens, and a token's place is the number of bits before its own.
// Experts are taken a tile at a time, as many as there is room for. It lives in shared memory.
struct Sorter {
  static constexpr int MOST_WORDS = ceil_div(limit::MAX_TOKENS, 32);
  static constexpr int ROOM = lesser(LOCAL_EXPERTS, 32) * (MOST_WORDS | 1);
  static constexpr int WORDS_AT_ONCE = 4;  // read together, even if that passes a bitmap's end
  static constexpr int MOST_EXPERTS = lesser(LOCAL_EXPERTS, 1024);  // in a tile
  u32 bitmaps[ROOM + WORDS_AT_ONCE];
  u32 starts[MOST_EXPERTS + 1];                       // of each expert's entries
  u32 sent[MOST_WORDS], sent_before[MOST_WORDS + 1];  // the tokens that go to the peer at all
  u32 first_place;  // in this rank's combine inbox, where outputs from lower ranks come first

  static DEVICE int words(const Routes& routes) { return ceil_div(routes.tokens, 32); }

  // Words from one bitmap to the next. An odd number avoids bank conflicts.
  static DEVICE int pitch(const Routes& routes) { return words(routes) | 1; }

  static DEVICE int tile(const Routes& routes) {
    return MOST_EXPERTS * pitch(routes) <= ROOM ? MOST_EXPERTS : ROOM / pitch(routes);
  }

  DEVICE void clear(const Routes& routes) {
    ROLLED
    for (int i = thread(); i < tile(routes) * pitch(routes); i += threads()) bitmaps[i] = 0;
    ROLLED
    for (int i = thread(); i < words(routes); i += threads()) sent[i] = 0;
    if (thread() == 0) first_place = 0;
    sync_block();
  }

  DEVICE u32 tokens_before(const Routes& routes, u32 expert, int token) const {
    const u32* bitmap = bitmaps + expert * pitch(routes);
    u32 count = 0;
    ROLLED
    do {
      UNROLLED
      for (int i = 0; i < WORDS_AT_ONCE; ++i) {
        count += count_bits(bitmap[i] & low_bits(greater(token - 32 * i, 0)));
      }
      bitmap += WORDS_AT_ONCE, token -= 32 * WORDS_AT_ONCE;
    } while (token > 0);
    return count;
  }

  DEVICE TokenBitmap sent_bitmap(int word) const { return {sent[word], sent_before[word]}; }

  // A receiver may ask about any token below the cap, so the bitmaps reach that far.
  DEVICE void write_bitmaps(const Rank& me, const Routes& routes, TokenBitmap* out) const {
    ROLLED
    for (int word = threads() - 1 - thread(); 32 * word < me.max_tokens; word += threads()) {
      out[word] = word < words(routes) ? sent_bitmap(word) : TokenBitmap{};
    }
  }

  // Counts the tokens of `size` of the peer's experts, from `first` on. The sorter must be clear.
  DEVICE void count(const Routes& routes, int peer, u32 first, u32 size, u32 earlier_entries) {
    const u32 begin = first_expert(peer), experts = experts_on(peer);
    u32 lower = 0;
    ROLLED
    for (u32 choice = thread(); choice < choices_in(routes); choice += threads()) {
      const u32 id = chosen_expert(routes, choice), expert = id - begin;
      const u32 word = choice / TOP_K / 32, bit = 1u << choice / TOP_K % 32;
      lower += id < begin;
      if (expert >= experts) continue;
      shared_or(&sent[word], bit);
      if (expert - first < size) shared_or(&bitmaps[(expert - first) * pitch(routes) + word], bit);
    }
    lower = wave_sum(lower);
    if (!MASKING && lane() == 0 && lower > 0) shared_add(&first_place, lower);
    sync_block();
    if (wave() == 0) {
      running_totals<MOST_EXPERTS>(starts, size, earlier_entries, [&](int expert) {
        return tokens_before(routes, expert, routes.tokens);
      });
    }
    if (wave() == lesser(1, waves() - 1)) {
      running_totals<MOST_WORDS>(sent_before, words(routes), 0,
                                 [&](int word) { return count_bits(sent[word]); });
    }
    sync_block();
  }

  // Notes in the plan where the output for each counted choice will arrive, and lists the choices
  // in the manifest, unless that is null.
  DEVICE void list(const Rank& me, const Routes& routes, int peer, u32 first, u32 size, u8* plan,
                   u8* manifest) const {
    const u32 begin = first_expert(peer) + first;
    ROLLED
    for (u32 choice = thread(); choice < choices_in(routes); choice += threads()) {
      const u32 expert = chosen_expert(routes, choice) - begin, token = choice / TOP_K;
      if (expert >= size) continue;
      const u32 entry = starts[expert] + tokens_before(routes, expert, token);
      const Address lowest = address_of(peer, first_place);
      *at(plan, me.plan.addresses, choice) = {
          Address(lowest + entry), Address(lowest + index_of(sent_bitmap(token / 32), token))};
      if (manifest) *at(manifest, me.entries, entry) = entry_of(first + expert, token);
    }
    ROLLED
    for (u32 i = threads() - 1 - thread(); manifest && i <= size; i += threads()) {
      *at<u32>(manifest, manifest::STARTS, first + i) = starts[i];
    }
  }

  // Writes all of a manifest but its header, and returns its tag. The sorter must be clear.
  // locate() gives the manifest or null, and is called only after a barrier.
  template <class Locate>
  DEVICE u32 sort(const Rank& me, const Routes& routes, int peer, u8* plan, Locate locate) {
    u32 entries = 0;
    for (int first = 0; first < LOCAL_EXPERTS; first += tile(routes)) {
      if (first > 0) sync_block(), clear(routes);
      const int size = greater(0, lesser(tile(routes), experts_on(peer) - first));
      count(routes, peer, first, size, entries);
      list(me, routes, peer, first, size, plan, locate());
      entries = starts[size];
    }
    if (u8* manifest = locate()) write_bitmaps(me, routes, bitmap_in(manifest, 0));
    return sizes_tag(entries, sent_before[words(routes)]);
  }
};

}  // namespace ll_ep
