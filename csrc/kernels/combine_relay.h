// The relay's part of a combine that sums by node, which follows its send and posts for it. Each
// rank has staged its own sums, and left messages for them in the outbox. If the node agrees to
// join them, this reads those for the sources that it serves, sums each token's, and replaces the
// messages.
#pragma once

#include "heap.h"
#include "paths/relay.h"
#include "platform/grid.h"
#include "routing/combine_mode.h"
#include "routing/nodes.h"
#include "routing/placement.h"
#include "rows/tree.h"
#include "sync/handover.h"
#include "sync/joining.h"
#include "sync/passes.h"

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

  // Among the sums for the same source.
  DEVICE u32 place(u8* plan, u32 listed) const {
    const Address address = from_lane(terms.mine[0].address, 0);
    return listed - *at<u32>(plan, plan::SUM_STARTS, rank_in(address));
  }

  DEVICE void stage(const Rank& me, u32 epoch, u32 listed, int piece) {
    const u64 stride = block_stride(bits);
    WaveArray<const u8*, TOP_K> rows;
    WaveArray<u32, TOP_K> keys;
    terms.each([&](int k, NodeTerm term) {
      keys.mine[k / WAVE] = term.rank;
      if (term.address < 0) return;
      const u8* outputs = offered_outputs(me, rank_in(term.address), term.rank, epoch);
      rows.mine[k / WAVE] = outputs + place_in(term.address) * stride;
    });
    const NodeTree tree = NodeTree::of<bits_for(NODE_RANKS)>(rows, {}, keys);
    u8* row = staging(me, me.regions.staged_sums, epoch) + listed * stride;
    if (bits == NARROW_BITS) {
      tree.store_sum<Block<NARROW_BITS>, WORDS_IN_FLIGHT, NARROW_BITS>(row, cut, piece);
    } else {
      tree.store_sum<Block<WIDE_BITS>, WORDS_IN_FLIGHT, WIDE_BITS>(row, cut, piece);
    }
  }
};

// One message stands for the whole node, so a peer whose relay is another rank gets none from here.
DEVICE void describe_sums(const Rank& me, const CombineRelay& args, u32 epoch, u32 tag, int peer) {
  const int node = node_of(me.index);
  if (node_of(peer) == node) return;
  if (relay_for(peer, node) != me.index) {
    outbox(me, COMBINE, peer).tag = ABSENT;
    return;
  }
  const int served = served_index(peer, node);
  const RelayedSource& source = *at<RelayedSource>(args.plan, plan::RELAYED, served);
  const u32 begin = *at<u32>(args.plan, plan::SUM_STARTS, served), end = begin + source.by_node;
  const OutputRange range = {source.node_place, begin, end, stride_of(args.mode)};
  outbox(me, COMBINE, peer) = message_of(me, combine_inbox(me, me.heap, me.index, epoch),
                                         staging(me, me.regions.staged_sums, epoch), range,
                                         args.head_rows, tag | combine_tag::JOINT.mask(), epoch);
}

// Sums that are not wanted do no harm. So once the node's outputs are there, only one wave waits
// for the verdict, which takes a trip across the link.
DEVICE void sum_for_node(const Rank& me, const CombineRelay& args, Joining joining) {
  const u32 sums = *at<u32>(args.plan, plan::SUM_STARTS, RELAYED_SOURCES);
  const u32 tag = tag_of(args.mode, *at<u32>(args.plan, plan::SERIAL), NOT_WITHHELD);
  NodeSum sum = {args.mode.bits, OctetPieces::for_rows(sums)};
  const PieceCursor first(sum.cut.count());
  sum.look_up(me, args.plan, first.row);  // in flight during the wait
  const bool is_last_wave = wave() == waves() - 1;
  const bool may_join = sync_block_or(is_last_wave && joining.wait(tag, args.patience_ns));
  let_next_kernel_start();
  if (may_join && is_last_wave && block() == blocks() - 1 && joining.propose(true)) {
    ROLLED
    for (int peer = lane(); peer < WORLD; peer += WAVE) {
      describe_sums(me, args, joining.epoch(), tag, peer);
    }
  }
  ROLLED
  for (Pass pass = args.head_rows ? HEAD_PASS : LAST_PASS;; pass = LAST_PASS) {
    for (PieceCursor cursor = first; may_join && cursor.row < sums;) {
      const bool is_head = args.head_rows && sum.place(args.plan, cursor.row) < args.head_rows;
      if (is_head == (pass == HEAD_PASS)) sum.stage(me, joining.epoch(), cursor.row, cursor.piece);
      cursor.advance();
      sum.look_up(me, args.plan, cursor.row);
    }
    if (pass == LAST_PASS) break;
    sum.look_up(me, args.plan, first.row);
    end_head_pass(me);
  }
  end_pass(me, COMBINE, LAST_PASS);
}

DEVICE void combine_relay(const Rank& me, const CombineRelay& args) {
  // In flight while the send ends. A late rank learns here that its node has gone on without it.
  const SlotPair verdicts = wave() == waves() - 1 ? SlotPair(Joining::verdicts(me)) : SlotPair();
  wait_for_earlier_kernels();
  sum_for_node(me, args, Joining::of(me, verdicts));
}

}  // namespace ll_ep
