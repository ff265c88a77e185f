// Sorts a rank's choices into a manifest for one peer. The sender sorts because it has the fewest
// ids to look at, and can do so while its rows are on their way.
#pragma once

#include "paths/targets.h"
#include "platform/wave.h"
#include "routing/manifest.h"
#include "routing/nodes.h"
#include "routing/placement.h"
#include "routing/routes.h"

namespace ll_ep {

// Some of a call's tokens.
struct TokenSet {
  static constexpr int MOST_WORDS = ceil_div(limit::MAX_TOKENS, 32);
  u32 bits[MOST_WORDS], before[MOST_WORDS + 1];

  DEVICE void add(u32 token) { shared_or(&bits[token / 32], 1u << token % 32); }

  // Done by one wave, once all have been added.
  DEVICE void count(int words) {
    running_totals<MOST_WORDS>(before, words, 0, [&](int word) { return count_bits(bits[word]); });
  }

  DEVICE TokenBitmap bitmap(int word) const { return {bits[word], before[word]}; }
  DEVICE u32 index(u32 token) const { return index_of(bitmap(token / 32), token); }
};

// A thread goes over its choices several times. It seldom has more than one, which it keeps.
struct OwnChoices {
  const Routes& routes;
  const u32 first = thread() < choices_in(routes) ? chosen_expert(routes, thread()) : 0;

  // Calls visit(choice, expert).
  template <class Visit>
  DEVICE void each(Visit visit) const {
    ROLLED
    for (u32 choice = thread(), expert = first; choice < choices_in(routes);) {
      visit(choice, expert);
      choice += threads();
      if (choice < choices_in(routes)) expert = chosen_expert(routes, choice);
    }
  }
};

// Each expert has a bitmap of tokens, and a token's place is the number of bits before its own.
// Experts are taken a tile at a time, as many as there is room for. It lives in shared memory.
struct Sorter {
  static constexpr int ROOM = lesser(LOCAL_EXPERTS, 32) * (TokenSet::MOST_WORDS | 1);
  static constexpr int AUDIENCES = 1 + RELAYS, NODE = AUDIENCES - 1;
  static constexpr int GROUP_WORDS = 4;  // read together, even if that passes a bitmap's end
  static constexpr int MOST_EXPERTS = lesser(LOCAL_EXPERTS, 1024);  // in a tile
  u32 bitmaps[ROOM + GROUP_WORDS];
  u16 before_group[ROOM];  // at each group's first word: its expert's tokens in earlier groups
  u32 starts[MOST_EXPERTS + 1];  // of each expert's entries
  TokenSet sent[AUDIENCES];      // the tokens that go to the peer at all, and to its node
  u32 first_place;  // in this rank's combine inbox, where outputs from lower ranks come first
  u32 node_entries, node_rows;  // of the lower ranks in the peer's node: choices, and tokens

  static DEVICE int words(const Routes& routes) { return (u32(routes.tokens) + 31) / 32; }

  // Words from one bitmap to the next. An odd number avoids bank conflicts.
  static DEVICE int pitch(const Routes& routes) { return words(routes) | 1; }

  static DEVICE int tile(const Routes& routes) {
    const bool all_fit = MOST_EXPERTS <= 32 || MOST_EXPERTS * pitch(routes) <= ROOM;
    return all_fit ? MOST_EXPERTS : ROOM / u32(pitch(routes));
  }

  DEVICE void clear(const Routes& routes) {
    ROLLED
    for (int i = thread(); i < tile(routes) * pitch(routes); i += threads()) bitmaps[i] = 0;
    ROLLED
    for (int i = thread(); i < words(routes); i += threads()) {
      for (TokenSet& set : sent) set.bits[i] = 0;
    }
    if (thread() == 0) first_place = 0;
    if (RELAYS && thread() == 0) node_entries = node_rows = 0;
    sync_block();
  }

  // The bits below `limit` in the group that begins at this word.
  DEVICE u32 count_in_group(u32 word, int limit) const {
    u32 count = 0;
    UNROLLED
    for (int i = 0; i < GROUP_WORDS; ++i) {
      count += count_bits(bitmaps[word + i] & low_bits(greater(limit - 32 * i, 0)));
    }
    return count;
  }

  // Returns how many tokens an expert has, and notes how many lie before each of its groups.
  DEVICE u32 count_groups(const Routes& routes, u32 expert) {
    u32 count = 0, word = expert * pitch(routes);
    ROLLED
    for (int left = routes.tokens; left > 0; left -= 32 * GROUP_WORDS, word += GROUP_WORDS) {
      before_group[word] = count;
      count += count_in_group(word, left);
    }
    return count;
  }

  DEVICE u32 tokens_before(const Routes& routes, u32 expert, u32 token) const {
    const u32 word = expert * pitch(routes) + token / (32 * GROUP_WORDS) * GROUP_WORDS;
    return before_group[word] + count_in_group(word, token % (32 * GROUP_WORDS));
  }

  // A relay puts its node's outputs in one stretch, so those of each rank follow without a gap.
  DEVICE u32 entries_before() const { return RELAYS ? node_entries : 0; }
  DEVICE u32 node_place() const { return first_place - entries_before(); }
  DEVICE u32 token_place() const { return RELAYS ? node_place() + node_rows : first_place; }
  DEVICE u32 node_tokens(const Routes& routes) const { return sent[NODE].before[words(routes)]; }

  // A receiver may ask about any token below the cap, so the bitmaps reach that far.
  DEVICE void write_bitmaps(const Rank& me, const Routes& routes, u8* manifest) const {
    ROLLED
    for (int word = threads() - 1 - thread(); 32 * word < me.max_tokens; word += threads()) {
      for (int i = 0; i < AUDIENCES; ++i) {
        bitmap_in(manifest, 32 * word)[i] =
            word < words(routes) ? sent[i].bitmap(word) : TokenBitmap{};
      }
    }
  }

  DEVICE void count_for_node(const Routes& routes, int peer, u32 choice, u32 id) {
    if (id >= EXPERTS || node_of(rank_of(id)) != node_of(peer)) return;
    sent[NODE].add(choice / TOP_K);
    if (rank_of(id) >= peer) return;
    shared_add(&node_entries, 1);
    if (is_first_on_its_rank(routes, choice, rank_of(id))) shared_add(&node_rows, 1);
  }

  // Counts the tokens of `size` of the peer's experts, from `first` on. The sorter must be clear.
  DEVICE void count(const OwnChoices& own, int peer, u32 first, u32 size, u32 earlier_entries) {
    const Routes& routes = own.routes;
    const u32 begin = first_expert(peer), experts = experts_on(peer);
    u32 lower = 0;
    own.each([&](u32 choice, u32 id) {
      const u32 expert = id - begin;
      const u32 word = choice / TOP_K / 32, bit = 1u << choice / TOP_K % 32;
      lower += id < begin;
      if (RELAYS) count_for_node(routes, peer, choice, id);
      if (expert >= experts) return;
      sent[FOR_PEER].add(choice / TOP_K);
      if (expert - first < size) shared_or(&bitmaps[(expert - first) * pitch(routes) + word], bit);
    });
    lower = wave_sum(lower);
    if (!MASKING && lane() == 0 && lower > 0) shared_add(&first_place, lower);
    sync_block();
    if (wave() == 0) {
      running_totals<MOST_EXPERTS>(starts, size, earlier_entries,
                                   [&](int expert) { return count_groups(routes, expert); });
    }
    for (int i = 0; i < AUDIENCES; ++i) {
      if (wave() == lesser(1 + i, waves() - 1)) sent[i].count(words(routes));
    }
    sync_block();
  }

  // Notes in the plan where the output for each counted choice will arrive, and lists the choices
  // in the manifest, if there is one.
  DEVICE void list(const Rank& me, const OwnChoices& own, int peer, u32 first, u32 size, u8* plan,
                   const ManifestTarget& manifest) const {
    const Routes& routes = own.routes;
    const u32 begin = first_expert(peer) + first;
    own.each([&](u32 choice, u32 id) {
      const u32 expert = id - begin, token = choice / TOP_K;
      if (expert >= size) return;
      const u32 entry = starts[expert] + tokens_before(routes, expert, token);
      const Address by_token = address_of(peer, token_place() + sent[FOR_PEER].index(token));
      *at(plan, me.plan.addresses, choice) = {address_of(peer, first_place + entry), by_token};
      if (RELAYS)
        *at(plan, me.plan.node_addresses, choice) = node_address(me, peer, token, by_token);
      if (manifest.head) manifest.entries[entry] = entry_of(first + expert, token);
    });
    ROLLED
    for (u32 i = threads() - 1 - thread(); manifest.head && i <= size; i += threads()) {
      *at<u32>(manifest.head, manifest::STARTS, first + i) = starts[i];
    }
  }

  // Another node returns one sum for a token. The ranks of this one each return their own.
  DEVICE Address node_address(const Rank& me, int peer, u32 token, Address by_token) const {
    if (node_of(peer) == node_of(me.index)) return by_token;
    return address_of(first_rank(node_of(peer)), node_place() + sent[NODE].index(token));
  }

  // Writes all of a manifest but its header, and returns its tag. The sorter must be clear.
  // locate() gives the manifest's target, and is called only after a barrier.
  template <class Locate>
  DEVICE u32 sort(const Rank& me, const Routes& routes, int peer, u8* plan, Locate locate) {
    const OwnChoices own = {routes};
    ManifestTarget manifest = {};
    u32 entries = 0;
    for (int first = 0; first < LOCAL_EXPERTS; first += tile(routes)) {
      if (first > 0) sync_block(), clear(routes);
      const int size = greater(0, lesser(tile(routes), experts_on(peer) - first));
      count(own, peer, first, size, entries);
      manifest = locate();
      list(me, own, peer, first, size, plan, manifest);
      entries = starts[size];
    }
    if (manifest.head) write_bitmaps(me, routes, manifest.head);
    return sizes_tag(entries, sent[FOR_PEER].before[words(routes)]);
  }
};

}  // namespace ll_ep
