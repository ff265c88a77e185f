// The relay's part of a combine, which runs just before its own receive. Its node's ranks have
// stored their outputs for other nodes here. It waits for them, sums each token's if the call asks
// for that, and leaves a message for each source in the outbox.
#pragma once

#include "heap.h"
#include "platform/grid.h"
#include "routing/combine_mode.h"
#include "routing/nodes.h"
#include "routing/placement.h"
#include "rows/tree.h"
#include "sync/arrivals.h"
#include "sync/handover.h"

namespace ll_ep {

// One piece of a node's subtree for one token, whose terms are the sums of its ranks.
struct NodeSum {
  using NodeTree = Tree<lesser(TOP_K, NODE_RANKS)>;
  static constexpr int WORDS_IN_FLIGHT = 16;  // few sums have more than four terms
  const int bits;
  const OctetPieces cut;
  WaveArray<NodeTerm, TOP_K> terms = {};

  DEVICE void look_up(const Rank& me, u8* plan, u32 listed) {
    const u32 first = TOP_K * lesser(listed, RELAYED_SOURCES * me.max_tokens - 1);
    terms.each([&](int k, NodeTerm& term) { term = *at(plan, me.plan.node_terms, first + k); });
  }

  DEVICE void stage(const Rank& me, u32 epoch, u32 listed, int piece) {
    const u64 stride = block_stride(bits);
    WaveArray<const u8*, TOP_K> rows;
    WaveArray<u32, TOP_K> keys;
    terms.each([&](int k, NodeTerm term) {
      const u8* outputs = relay_outputs(me, me.heap, rank_in(term.address), epoch);
      rows.mine[k / WAVE] = term.address < 0 ? nullptr : outputs + place_in(term.address) * stride;
      keys.mine[k / WAVE] = term.rank;
    });
    const NodeTree tree = NodeTree::of<bits_for(NODE_RANKS)>(rows, {}, keys);
    u8* row = staging(me, me.regions.staged_outputs, epoch) + listed * stride;
    if (bits == NARROW_BITS) {
      tree.store_sum<Block<NARROW_BITS>, WORDS_IN_FLIGHT, NARROW_BITS>(row, cut, piece);
    } else {
      tree.store_sum<Block<WIDE_BITS>, WORDS_IN_FLIGHT, WIDE_BITS>(row, cut, piece);
    }
  }
};

// The tag for the whole node. If one rank withholds its outputs or disagrees, none are sent.
DEVICE u32 node_tag(const Rank& me, const RecvState& recv) {
  using namespace combine_tag;
  const u32 own = recv.tags[me.index] & ~(INPUT.mask() | WITHHELD.mask());
  u32 withheld = NOT_WITHHELD, conflict = NO_FIELD;
  ROLLED
  for (int i = 0; i < ranks_in(node_of(me.index)); ++i) {
    const u32 tag = recv.tags[first_rank(node_of(me.index)) + i];
    withheld = greater(withheld, WITHHELD.in(tag));
    conflict = greater<u32>(conflict, differing_field(tag, own));
  }
  return own | WITHHELD.pack(withheld) | CONFLICT.pack(conflict);
}

DEVICE void describe_relayed(const Rank& me, const CombineRelay& args, const RecvState& recv,
                             int served) {
  const CombineMode& mode = args.mode;
  const RelayedSource& source = *at<RelayedSource>(args.plan, plan::RELAYED, served);
  const u64 stride = stride_of(mode), first_sum = *at<u32>(args.plan, plan::SUM_STARTS, served);
  const u32 gathered = mode.listing == BY_TOKEN ? source.by_token : source.by_entry;
  const u32 rows = mode.by_node ? source.by_node : gathered, tag = node_tag(me, recv);
  const bool delivers = !(tag & (combine_tag::WITHHELD.mask() | combine_tag::CONFLICT.mask()));
  const u8* inbox = combine_inbox(me, me.heap, me.index, recv.epoch);
  const u8* sums = staging(me, me.regions.staged_outputs, recv.epoch) + first_sum * stride;
  const u8* from = mode.by_node ? sums : relay_outputs(me, me.heap, served, recv.epoch);
  outbox(me, COMBINE, served) = {u64(inbox - me.heap) + source.node_place * stride,
                                 u64(from - me.heap), delivers * rows * stride, tag};
}

DEVICE void relay_outputs_in(const Rank& me, const CombineRelay& args, RecvState& recv) {
  const u32 sums = args.mode.by_node ? *at<u32>(args.plan, plan::SUM_STARTS, RELAYED_SOURCES) : 0;
  NodeSum sum = {args.mode.bits, OctetPieces::for_rows(sums)};
  PieceCursor cursor(sum.cut.count());
  sum.look_up(me, args.plan, cursor.row);  // in flight during the wait
  wait_for_arrivals<RELAY>(me, COMBINE, recv, [](int, u32, u32) {}, [](int, u32) {});
  sync_block();
  if (!stays_after_wait()) return;
  for (int served = spare_thread(); served < RELAYED_SOURCES; served += grid_threads()) {
    describe_relayed(me, args, recv, served);
  }
  while (cursor.row < sums) {
    sum.stage(me, recv.epoch, cursor.row, cursor.piece);
    cursor.advance();
    sum.look_up(me, args.plan, cursor.row);
  }
  if (thread() == 0) add_to_flag(progress_counter(me.heap, COMBINE, RELAY), share_of(blocks()));
}

DEVICE void combine_relay(const Rank& me, const CombineRelay& args) {
  SHARED RecvState recv;
  wait_for_earlier_kernels();
  relay_outputs_in(me, args, recv);
}

}  // namespace ll_ep
