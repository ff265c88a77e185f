// What a relay records in the plan about the sources that it serves, so that a combine can gather
// its node's outputs for them. It reads their messages, which last until it returns its credit.
#pragma once

#include "heap.h"
#include "platform/grid.h"
#include "routing/manifest.h"
#include "routing/nodes.h"
#include "routing/placement.h"
#include "routing/received.h"
#include "sync/arrivals.h"

namespace ll_ep {

// The manifests of one source for all ranks of this node.
struct RelayedMessage {
  const Rank& me;
  int served;
  u8* manifests;  // null if there is no such source, or nothing of this shape has arrived from it

  static DEVICE RelayedMessage of(const Rank& me, const RecvState& recv, int served) {
    const int source = served_source(me.index, served);
    u8* manifests = me.heap + message_offset(me, served, recv.epoch);
    const bool arrived = source != NOBODY && recv.tags[source] != ABSENT;
    return {me, served, arrived && !has_other_shape(me, manifests) ? manifests : nullptr};
  }

  DEVICE u32 tokens() const { return manifests ? node_header_of(manifests)->node_tokens : 0; }

  DEVICE void record_sizes(u8* plan, u32 first_sum) const {
    RelayedSource& sizes = *at<RelayedSource>(plan, plan::RELAYED, served);
    *at<u32>(plan, plan::SUM_STARTS, served) = first_sum;
    if (served == RELAYED_SOURCES - 1) {
      *at<u32>(plan, plan::SUM_STARTS, RELAYED_SOURCES) = first_sum + tokens();
    }
    if (!manifests) {
      sizes = {};
      return;
    }
    sizes = {node_header_of(manifests)->node_place, tokens()};
  }

  // Lists the ranks' sums for a token, each by its place among that rank's for the source.
  DEVICE void record_terms(u8* plan, u32 first_sum, int token) const {
    const TokenBitmap for_node = bitmap_in(manifests, token)[FOR_NODE];
    if (!has_token(for_node, token)) return;
    NodeTerm* term = at(plan, me.plan.node_terms, TOP_K * (first_sum + index_of(for_node, token)));
    NodeTerm* const end = term + TOP_K;
    constexpr int TOGETHER = lesser(NODE_RANKS, 8);  // loads in flight
    const int ranks = ranks_in(node_of(me.index));
    ROLLED
    for (int first = 0; first < ranks; first += TOGETHER) {
      TokenBitmap bitmaps[TOGETHER];
      UNROLLED
      for (int i = 0; i < TOGETHER; ++i) {
        bitmaps[i] =
            *bitmap_in(head_in_message(me, manifests, lesser(first + i, ranks - 1)), token);
      }
      UNROLLED
      for (int i = 0; i < TOGETHER; ++i) {
        if (first + i >= ranks || !has_token(bitmaps[i], token)) continue;
        *term++ = {address_of(served, index_of(bitmaps[i], token)), u32(first + i)};
      }
    }
    ROLLED
    while (term < end) *term++ = {UNROUTED, 0};
  }
};

// A wave takes some tokens of one source. The first spare waves count the experts' rows instead.
DEVICE void record_relayed(const Rank& me, u8* plan, const RecvState& recv) {
  if constexpr (RELAYED_SOURCES == 0) return;
  const u32 grid_waves = grid_threads() / WAVE;
  const u32 first_job = (spare_thread() / WAVE + grid_waves - LOCAL_EXPERTS % grid_waves);
  const u32 jobs = RELAYED_SOURCES * ceil_div(me.max_tokens, WAVE);
  ROLLED
  for (u32 job = first_job % grid_waves; job < jobs; job += grid_waves) {
    const int served = job % greater(RELAYED_SOURCES, 1);
    const int token = job / greater(RELAYED_SOURCES, 1) * WAVE + lane();
    u32 earlier = 0;
    for (int i = lane(); i < served; i += WAVE) earlier += RelayedMessage::of(me, recv, i).tokens();
    earlier = wave_sum(earlier);
    const RelayedMessage message = RelayedMessage::of(me, recv, served);
    if (token == 0) message.record_sizes(plan, earlier);
    if (message.manifests && token < me.max_tokens) message.record_terms(plan, earlier, token);
  }
}

}  // namespace ll_ep
