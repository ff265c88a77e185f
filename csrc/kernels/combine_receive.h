// Combine, second half: the weighted sum of each token's outputs.
#pragma once

#include "heap.h"
#include "paths/path.h"
#include "platform/grid.h"
#include "routing/combine_mode.h"
#include "routing/manifest.h"
#include "routing/own_outputs.h"
#include "routing/placement.h"
#include "rows/movers.h"
#include "rows/tree.h"
#include "sync/arrivals.h"
#include "sync/failures.h"
#include "sync/handover.h"
#include "sync/overlap.h"
#include "sync/readers.h"
#include "testing/mirror.h"

namespace ll_ep {

enum PeerState : u8 {
  DELIVERED,
  MASKED,     // its experts contribute nothing
  MISSING,    // tokens that chose its experts are NaN
  UNTRUSTED,  // it may have written over anybody's outputs, so all tokens are NaN
};

// A lost peer can still write the combines that it had credit for. Until those slots come round
// again, it writes only where its own outputs belong.
DEVICE PeerState state_of_lost(const Rank& me, int peer, u32 epoch) {
  const u64 lost = load_flag(at<u64>(me.heap, heap::LOST, peer));
  if (MASKING) return lost & LEFT_BEHIND ? UNTRUSTED : MASKED;
  return lost != 0 && epoch - u32(lost) >= SLOTS ? UNTRUSTED : MISSING;
}

DEVICE PeerState state_of_arrived(u32 tag, u32 own_tag) {
  if (are_unlike(tag, own_tag)) return UNTRUSTED;
  return combine_tag::WITHHELD.in(tag) == NOT_WITHHELD ? DELIVERED : MISSING;
}

DEVICE u32 own_tag_of(const CombineReceive& args) {
  return tag_of(args.mode, *at<u32>(args.plan, plan::SERIAL), NOT_WITHHELD);
}

// Tells the host why a peer whose combine has arrived did not deliver.
DEVICE void report_undelivered(const Rank& me, const CombineReceive& args, int peer, u32 tag) {
  const Field field = differing_field(tag, own_tag_of(args));
  const bool differs = field != NO_FIELD;
  const bool was_needed = size_in(*at<u32>(args.plan, plan::SENT_TAGS, peer), BY_TOKEN) > 0;
  if (!differs && (!was_needed || peer == me.index)) return;
  report(me, differs ? status::MISMATCHED : status::WITHHELD, peer,
         differs ? field : combine_tag::WITHHELD.in(tag));
}

// Where the outputs from each peer are, in shared memory.
struct ExpertOutputs {
  RecvState recv;
  PeerState states[WORLD];

  // Returns whether all tokens are to be NaN. Includes a barrier.
  DEVICE bool wait(const Rank& me, const CombineReceive& args, bool awaits_own_send) {
    const u32 own_tag = own_tag_of(args), plan_is_poisoned = *at<u32>(args.plan, plan::POISONED);
    const bool has_own_rows = *at<u32>(args.plan, plan::FIRST_PLACES, 0, me.index) != ABSENT;
    const u32 withheld = combine_tag::WITHHELD.pack(has_own_rows ? NOT_WITHHELD : DISPATCH_MISSED);
    bool poisoned = false;
    const auto note = [&](int peer, PeerState state) {
      states[peer] = state;
      poisoned |= plan_is_poisoned || state == UNTRUSTED;
    };
    wait_for_arrivals(
        me, COMBINE, recv,
        [&](int peer, u32, u32 tag) { note(peer, state_of_arrived(tag, own_tag)); },
        [&](int peer, u32 epoch) { note(peer, state_of_lost(me, peer, epoch)); },
        awaits_own_send ? ABSENT : own_tag | withheld);
    return sync_block_or(poisoned);
  }

  DEVICE void report_faults(const Rank& me, const CombineReceive& args) const {
    each_watched_peer([&](int peer) {
      const u32 tag = recv.tags[peer];
      if (states[peer] != DELIVERED && tag != ABSENT) report_undelivered(me, args, peer, tag);
    });
  }

  DEVICE bool is_in_place(const Rank& me, int peer) const {
    return states[peer] == DELIVERED && input_in(recv.tags[peer]) &&
           shares_memory(me, peer, recv.peers[peer]);
  }

  template <class Sum>
  DEVICE const u8* row(const Rank& me, const CombineMode& mode, Address address, int token) const {
    const int peer = rank_in(address), place = place_in(address);
    if (!is_in_place(me, peer)) {
      return combine_inbox(me, me.heap, peer, recv.epoch) + place * Sum::stride_in(mode);
    }
    const u64 row = mode.by_rank ? index_at(me, peer) * me.max_tokens + token
                                 : input_row_numbers(me, me.heap, peer, recv.epoch)[place];
    const u64 input = offset_in(me.regions.inputs, input_in(recv.tags[peer]) - 1);
    return recv.peers[peer].heap + input + row * ROW_BYTES;
  }
};

// The terms of one token's sum.
template <class Sum, OwnOutputs OWN>
struct Terms {
  static constexpr bool MAY_BE_JOINT = RELAYS && Sum::TAKES_SUMS;
  WaveArray<Address, TOP_K> addresses, node_addresses;
  WaveArray<float, TOP_K> weights;
  WaveArray<u32, TOP_K> keys;  // in the tree
  bool were_revised_too_late;

  // Choices that are given again may be dropped or weighted anew, unless their outputs are part of
  // a sum already. They cannot name another expert.
  DEVICE Address revise(Address address, i64 id, float weight, Route dispatched) {
    const bool is_same = id == dispatched.target;
    const bool has_same_weight = bits_of(weight) == bits_of(dispatched.weight);
    if (Sum::TAKES_SUMS && address >= 0 && !(is_same & has_same_weight)) {
      were_revised_too_late = true;
      return MISROUTED;
    }
    return id < 0 ? UNROUTED : is_same ? address : MISROUTED;
  }

  DEVICE void load(const Rank& me, const CombineReceive& args, int token) {
    addresses.each([&](int k, Address& address) {
      const u32 choice = token * TOP_K + k;
      const Addresses* both = at(args.plan, me.plan.addresses, choice);
      const Route* dispatched = at(args.plan, me.plan.choices, choice);
      const float* weight = args.weights ? args.weights + choice : &dispatched->weight;
      const bool summed = args.mode.listing == BY_TOKEN;
      const Address* listed = summed ? &both->by_token : &both->by_entry;
      address = *listed;
      if (MAY_BE_JOINT)
        node_addresses.mine[k / WAVE] = *at(args.plan, me.plan.node_addresses, choice);
      if (Sum::IS_TREE) {
        const bool is_ranks = Sum::TAKES_SUMS || summed;
        keys.mine[k / WAVE] = is_ranks ? rank_in(address) : key_of_choice(dispatched->target, k);
      }
      weights.mine[k / WAVE] = summed ? 1.0f : *weight;
      if (REVISES_IDS) address = revise(address, args.ids[choice], *weight, *dispatched);
      if (OWN == OWN_IN_Y) prefetch((const u8*)at(args.plan, me.plan.own_rows, choice));
    });
  }

  // Only its arrival tells whether another node has sent one sum for a token, or each rank's.
  DEVICE void take_node_sums(const ExpertOutputs& outputs) {
    addresses.each([&](int k, Address& address) {
      if (address < 0 || outputs.states[rank_in(address)] != DELIVERED) return;
      if (!is_joint(outputs.recv.tags[rank_in(address)])) return;
      address = node_addresses.mine[k / WAVE];
      keys.mine[k / WAVE] = rank_in(address);
    });
  }

  // A rank's or a node's sum for a token counts once, at its first choice there.
  DEVICE void drop_repeats() {
    const WaveArray<Address, TOP_K> all = addresses;
    UNROLLED
    for (int earlier = 0; earlier < TOP_K - 1; ++earlier) {
      const Address taken = all[earlier];
      addresses.each([&](int k, Address& address) {
        if (k > earlier && address == taken && taken >= 0) address = UNROUTED;
      });
    }
  }

  // The row of each term, or null for none. A term that cannot be had gets any row and a NaN
  // weight, so that the sum cannot pass for right.
  DEVICE auto locate(const Rank& me, const CombineReceive& args, const ExpertOutputs& outputs,
                     int token, bool poisoned) {
    if (MAY_BE_JOINT) take_node_sums(outputs);
    if (args.mode.listing == BY_TOKEN) drop_repeats();
    WaveArray<const u8*, TOP_K> rows;
    addresses.each([&](int k, Address address) {
      const PeerState state = address >= 0 ? outputs.states[rank_in(address)] : MASKED;
      if (poisoned || address == MISROUTED || state == MISSING) {
        rows.mine[k / WAVE] = combine_inbox(me, me.heap, 0, outputs.recv.epoch);
        weights.mine[k / WAVE] = float_of(MAGNITUDE);
      } else if (state != MASKED) {
        rows.mine[k / WAVE] = OWN != OWN_SENT && rank_in(address) == me.index
                                  ? own_output(me, args, token, k)
                                  : outputs.row<Sum>(me, args.mode, address, token);
      }
    });
    return rows;
  }
};

// Adds a token's outputs in the order of its choices. A lane takes WIDTH bytes of a row.
template <Format FORMAT, int WIDTH>
struct ExactSum {
  using Mover = RowCopy<ROW_BYTES, 1, true, WIDTH>;
  static constexpr bool IS_TREE = false, TAKES_SUMS = false, TAKES_Y = FORMAT == PLAIN;
  // A lane has all of a token's outputs in flight at once, if its registers allow.
  static constexpr int BATCH = TOP_K <= 16 ? TOP_K : ceil_div(TOP_K, 2);

  static DEVICE u64 stride_in(const CombineMode& mode) { return row_stride_of(mode); }
  static DEVICE u32 pieces(const CombineReceive&) { return Mover::PIECES; }

  static DEVICE void store(const CombineReceive& args, int token, int piece,
                           const WaveArray<const u8*, TOP_K>& rows,
                           const WaveArray<float, TOP_K>& weights, const WaveArray<u32, TOP_K>&) {
    Mover mover;
    load_sum<FORMAT, BATCH>(mover, piece, rows, weights);
    mover.store(args.out + u64(token) * ROW_BYTES, nullptr, piece);
  }
};

// Finishes a token's tree. Its terms are the sums of ranks or nodes in blocks of BITS, or if that
// is 0 the leaves, as rows of a format. Whole ranks are subtrees in the order of their numbers.
template <int BITS, Format FORMAT = PLAIN>
struct TreeSum {
  static constexpr bool IS_TREE = true, TAKES_SUMS = BITS > 0, TAKES_Y = false;
  static constexpr int MOST = TAKES_SUMS ? lesser(TOP_K, WORLD) : TOP_K;
  static constexpr int KEY_BITS =
      greater(bits_for(WORLD), TAKES_SUMS ? 0 : choice_key_bits(EXPERTS));
  static constexpr int WORDS_IN_FLIGHT = 32;
  using Term = Choose<TAKES_SUMS, Block<TAKES_SUMS ? BITS : WIDE_BITS>, RowOctet<FORMAT>>;

  static DEVICE u64 stride_in(const CombineMode&) {
    return TAKES_SUMS ? block_stride(BITS) : row_layout(FORMAT).stride;
  }
  static DEVICE u32 pieces(const CombineReceive& args) {
    return OctetPieces::for_rows(args.tokens).count();
  }

  static DEVICE void store(const CombineReceive& args, int token, int piece,
                           WaveArray<const u8*, TOP_K> rows, WaveArray<float, TOP_K> weights,
                           const WaveArray<u32, TOP_K>& keys) {
    // A NaN weight spoils the whole token. Terms that cannot be had have one, and no key.
    weights.each([&](int k, float& weight) { weight = rows.mine[k / WAVE] ? weight : 0; });
    const bool is_spoilt = weights.where([](float weight) { return weight != weight; });
    if (is_spoilt) rows = {};
    const auto tree = Tree<MOST>::template of<KEY_BITS>(rows, weights, keys);
    const auto finish = [&](int index, Octet sum) {
      UNROLLED
      for (float& value : sum.at) value = is_spoilt ? float_of(MAGNITUDE) : value;
      RowOctet<PLAIN>::store(args.out + u64(token) * ROW_BYTES, index, sum);
    };
    tree.template sum<Term, WORDS_IN_FLIGHT>(OctetPieces::for_rows(args.tokens), piece,
                                             TAKES_SUMS ? BITS : args.mode.bits, finish);
  }
};

// `terms` holds those of the wave's first piece.
template <class Sum, OwnOutputs OWN>
DEVICE void sum_outputs(const Rank& me, const CombineReceive& args, const ExpertOutputs& outputs,
                        Terms<Sum, OWN>& terms, bool poisoned) {
  for (PieceCursor cursor(Sum::pieces(args)); cursor.row < args.tokens;) {
    const int token = cursor.row, piece = cursor.piece;
    const auto rows = terms.locate(me, args, outputs, token, poisoned);
    const auto weights = terms.weights;
    const auto keys = terms.keys;
    cursor.advance();
    if (cursor.row < args.tokens) terms.load(me, args, cursor.row);
    Sum::store(args, token, piece, rows, weights, keys);
  }
}

template <class Sum, OwnOutputs OWN = OWN_SENT, bool IS_ROUND = false>
DEVICE void combine_receive(const Rank& me, const CombineReceive& args) {
  constexpr bool MAY_READ_IN_PLACE = IN_PLACE && Sum::TAKES_Y && !IS_ROUND;
  SHARED ExpertOutputs outputs;
  SHARED Leases leases;
  begin_overlap(IS_ROUND && args.overlaps);

  // These loads are in flight during the wait.
  prefetch_arrivals(me, COMBINE);
  Terms<Sum, OWN> terms = {};
  if (const PieceCursor first(Sum::pieces(args)); first.row < args.tokens)
    terms.load(me, args, first.row);
  if (MAY_READ_IN_PLACE) leases.take(me);
  bool poisoned = outputs.wait(me, args, /*awaits_own_send=*/OWN == OWN_SENT || IS_ROUND);
  if (!stays_after_wait()) return;

  // If an input was refilled while it was read, a second pass overwrites the sums with NaN.
  const auto was_read = [&](int peer) { return outputs.is_in_place(me, peer); };
  ROLLED
  do {
    sum_outputs(me, args, outputs, terms, poisoned);
  } while (MAY_READ_IN_PLACE && !poisoned && (poisoned = leases.were_broken(me, was_read)));
  if (terms.were_revised_too_late) halt(me, me.index, CHOICES_CHANGED);
  if (block() == 0) outputs.report_faults(me, args);
  return_credit(me, COMBINE);
  end_overlap(IS_ROUND && args.overlaps);
}

template <Format FORMAT, int WIDTH>
DEVICE void combine_exact_receive(const Rank& me, const CombineReceive& args) {
  combine_receive<ExactSum<FORMAT, WIDTH>>(me, args);
}

DEVICE void combine_round_receive(const Rank& me, const CombineReceive& args) {
  combine_receive<ExactSum<PLAIN, SUM_WIDTH>, OWN_IN_Y, /*IS_ROUND=*/true>(me, args);
}

// A tree's receive serves a batch's rounds too.
template <int BITS, Format FORMAT = PLAIN>
DEVICE void combine_tree_receive(const Rank& me, const CombineReceive& args) {
  combine_receive<TreeSum<BITS, FORMAT>, OWN_SENT, /*IS_ROUND=*/true>(me, args);
}

}  // namespace ll_ep
