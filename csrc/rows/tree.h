// Sums a token's terms along a fixed binary tree, so that any subtree can be summed where its terms
// are: on the experts' rank, at their node's relay, or at home. reference.py states the same.
//
// A term's key is its way from the root, with the first turn in the highest bit.
#pragma once

#include "platform/grid.h"
#include "rows/blocks.h"

namespace ll_ep {

// The experts are halved for as long as their number is even, which leaves runs of this many. So if
// the ranks are a power of two that divides the experts, each holds one subtree.
constexpr int ODD_RUN = EXPERTS / (EXPERTS & -EXPERTS);

// Choices that name the same expert are told apart by their number.
DEVICE u32 key_of_choice(u32 expert, int k) {
  const u32 leaf = expert / ODD_RUN << bits_for(ODD_RUN) | expert % ODD_RUN;
  return leaf << bits_for(TOP_K) | k;
}

// Of those keys, for the first so many experts.
constexpr int choice_key_bits(int experts) {
  return bits_for(ceil_div(experts, ODD_RUN)) + bits_for(ODD_RUN) + bits_for(TOP_K);
}

// A wave takes `depth` neighbouring octets of a row for each lane. One has the least latency, but
// with more it arranges fewer trees.
struct OctetPieces {
  static constexpr int ROUNDS = ceil_div(OCTETS, WAVE);
  static constexpr int MOST_DEPTH = WAVE == 1 ? ROUNDS : 4;
  u32 depth = MOST_DEPTH;

  // For a grid that has about so many rows to do.
  static DEVICE OctetPieces for_rows(u32 rows) {
    if (WAVE == 1) return {};
    const u32 rounds_of_a_wave = ceil_div(rows * ROUNDS, grid_threads() / WAVE);
    return {greater(1u, lesser<u32>(rounds_of_a_wave, MOST_DEPTH))};
  }

  DEVICE u32 count() const { return (ROUNDS + depth - 1) / depth; }
  DEVICE int first_octet(int piece) const { return piece * depth * WAVE; }
  DEVICE int end_octet(int piece) const { return lesser(first_octet(piece + 1), OCTETS); }
};

// At most MOST terms, in the order of summing. Of two subtrees the larger comes first, so few sums
// wait for their sibling at any time, and they fit in registers. All lanes of a wave act together.
template <int MOST>
struct Tree {
  int count = 0;
  WaveArray<const u8*, TOP_K> rows;
  WaveArray<float, TOP_K> weights;
  WaveArray<int, TOP_K> merges;  // that follow a term

  // Null rows are left out. The others' keys must differ, in their lowest KEY_BITS.
  template <int KEY_BITS>
  static DEVICE Tree of(const WaveArray<const u8*, TOP_K>& rows,
                        const WaveArray<float, TOP_K>& weights, const WaveArray<u32, TOP_K>& keys) {
    const u32 present = rows.where([](const u8* row) { return row != nullptr; });
    WaveArray<u32, TOP_K> subtrees;  // for each term, the terms that are still with it
    WaveArray<int, TOP_K> places, merges;
    subtrees.each([&](int, u32& subtree) { subtree = present; });
    if (count_bits(present) <= 2) {  // a pair's order makes no difference
      places.each([&](int k, int& place) { place = count_bits(present & low_bits(k)); });
    } else {
      UNROLLED
      for (int bit = KEY_BITS - 1; bit >= 0; --bit) {
        const u32 right = keys.where([&](u32 key) { return key >> bit & 1; });
        subtrees.each([&](int k, u32& subtree) {
          descend(subtree, right, right >> k & 1, places.mine[k / WAVE], merges.mine[k / WAVE]);
        });
      }
    }
    const WaveArray<int, TOP_K> order = in_order(present, places);
    return {count_bits(present), rows.at(order), weights.at(order), merges.at(order)};
  }

  // Calls store(index, sum) for each octet of a piece. Up to WORDS registers hold loads in flight.
  template <class Term, int WORDS, class Store>
  DEVICE void sum(const OctetPieces& pieces, int piece, int bits, Store store) const {
    constexpr int BATCH = greater(1, lesser<int>(MOST, 4 * WORDS / sizeof(Term)));
    ROLLED
    for (int first = pieces.first_octet(piece); first < pieces.end_octet(piece); first += WAVE) {
      // Lanes beyond the row repeat its last octet, since the others need them for their shuffles.
      const int index = first + lane();
      const Octet total = sum_of_octet<Term, BATCH>(lesser(index, OCTETS - 1), bits);
      if (OCTETS % WAVE == 0 || index < OCTETS) store(index, total);
    }
  }

  // Stores a piece of the sum in a row of blocks.
  template <class Term, int WORDS, int BITS>
  DEVICE void store_sum(u8* row, const OctetPieces& pieces, int piece) const {
    sum<Term, WORDS>(pieces, piece, BITS, [&](int index, const Octet& total) {
      Block<BITS>::of(total).store(row, index);
    });
  }

  // The same for one term or a pair, which is what most of a rank's sums have. No sum waits, so
  // there are registers to load each octet while the one before is summed. On 14 SMs of an H200
  // that takes 7% off a round trip of 128 tokens by node, though on all it gains little.
  template <class Term, int BITS>
  DEVICE void store_short_sum(u8* row, const OctetPieces& pieces, int piece) const {
    constexpr int SECOND = lesser(1, TOP_K - 1);
    const u8 *const first_row = rows[0], *const second_row = rows[SECOND];
    const float first_weight = weights[0], second_weight = weights[SECOND];
    const int end = pieces.end_octet(piece);
    Term first, second;
    const auto load = [&](int index) {
      first = second = Term{};  // a row may end within its last octet
      if (index < end) first.load(first_row, index);
      if (index < end && count > 1) second.load(second_row, index);
    };
    load(pieces.first_octet(piece) + lane());
    ROLLED
    for (int index = pieces.first_octet(piece) + lane(); index < end; index += WAVE) {
      const Term one = first, other = second;
      load(index + WAVE);
      Octet sum = one.weighted(first_weight);  // a block rounds what it is given
      if (count > 1) sum = added(rounded(sum, BITS), other.term(second_weight, BITS));
      Block<BITS>::of(sum).store(row, index);
    }
  }

 private:
  static constexpr int WAITING = greater(1, bits_for(MOST + 1) - 1);

  // One turn on a term's way down. The last term of a subtree that comes second merges the two.
  static DEVICE void descend(u32& subtree, u32 right, bool is_right, int& place, int& merges) {
    const u32 own = subtree & (is_right ? right : ~right);
    const int others = count_bits(subtree ^ own);
    const bool is_second = others + is_right > count_bits(own);
    if (is_second) place += others;
    if (others > 0) merges = is_second ? merges + 1 : 0;
    subtree = own;
  }

  // Which term has each place.
  static DEVICE WaveArray<int, TOP_K> in_order(u32 present, const WaveArray<int, TOP_K>& places) {
    WaveArray<u32, TOP_K> candidates;
    candidates.each([&](int, u32& terms) { terms = present; });
    UNROLLED
    for (int bit = 0; bit < bits_for(MOST); ++bit) {
      const u32 set = places.where([&](int place) { return place >> bit & 1; });
      candidates.each([&](int place, u32& terms) { terms &= place >> bit & 1 ? set : ~set; });
    }
    WaveArray<int, TOP_K> order;
    candidates.each(
        [&](int i, u32 terms) { order.mine[i / WAVE] = greater(lowest_bit(terms), 0); });
    return order;
  }

  static DEVICE Octet added(Octet sum, const Octet& other) {
    UNROLLED
    for (int c = 0; c < BLOCK_CHANNELS; ++c) sum.at[c] = add(sum.at[c], other.at[c]);
    return sum;
  }

  static DEVICE Octet merged(const Octet& sum, const Octet& other, int bits) {
    return rounded(added(sum, other), bits);
  }

  // `sums` is a stack, whose top is the first. Indexing it by a variable would put it in memory.
  static DEVICE void take_in(Octet (&sums)[WAITING], const Octet& term, int merges, int bits) {
    if (merges == 0) {
      UNROLLED
      for (int i = WAITING - 1; i > 0; --i) sums[i] = sums[i - 1];
      sums[0] = term;
      return;
    }
    sums[0] = merged(sums[0], term, bits);
    if constexpr (WAITING > 1) {
      ROLLED
      while (--merges > 0) {
        sums[0] = merged(sums[0], sums[1], bits);
        UNROLLED
        for (int i = 1; i < WAITING - 1; ++i) sums[i] = sums[i + 1];
      }
    }
  }

  template <class Term, int BATCH>
  DEVICE Octet sum_of_octet(int index, int bits) const {
    Octet sums[WAITING];
    int first = 0;
    ROLLED
    do {
      // All shuffles come first. With one between two loads, ptxas waits for the earlier load.
      const u8* row[BATCH];
      float weight[BATCH];
      int merge_count[BATCH];
      UNROLLED
      for (int b = 0; b < BATCH; ++b) {
        const int place = lesser(first + b, TOP_K - 1);
        row[b] = rows[place];
        weight[b] = Term::IS_LEAF ? weights[place] : 1;
        merge_count[b] = place < 2 ? place : merges[place];  // every tree begins with a pair
      }
      Term terms[BATCH];
      UNROLLED
      for (int b = 0; b < BATCH; ++b) {
        if (first + b < count) terms[b].load(row[b], index);
      }
      UNROLLED
      for (int b = 0; b < BATCH; ++b) {
        if (first + b >= count) break;
        take_in(sums, terms[b].term(weight[b], bits), merge_count[b], bits);
      }
    } while (BATCH < MOST && (first += BATCH) < count);
    return sums[0];
  }
};

}  // namespace ll_ep
