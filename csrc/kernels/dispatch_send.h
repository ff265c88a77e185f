// Dispatch, first half. Routing blocks each write one peer's manifest. Meanwhile copy blocks read
// every token once, and store it once for each rank that it goes to.
#pragma once

#include "heap.h"
#include "platform/data.h"
#include "platform/grid.h"
#include "routing/manifest.h"
#include "routing/meanings.h"
#include "routing/nodes.h"
#include "routing/packer.h"
#include "routing/pairing.h"
#include "routing/placement.h"
#include "routing/polled_manifests.h"
#include "routing/routes.h"
#include "routing/sorter.h"
#include "routing/turns.h"
#include "rows/formats.h"
#include "rows/movers.h"
#include "rows/scaled_copy.h"
#include "sync/credits.h"
#include "sync/failures.h"
#include "sync/handover.h"
#include "sync/passes.h"
#include "testing/mirror.h"

namespace ll_ep {

DEVICE void report_bad_id(const Rank& me, const DispatchSend& args, u32 choice) {
  u64* token = at<u64>(me.status, status::BAD_TOKEN);
  if (load_flag(token) != 0) return;
  store_flag(at<u64>(me.status, status::BAD_ID), given_id(args.routes, choice));
  release_fence();  // a host that sees the token must see the id
  store_flag(token, args.first_token + choice / TOP_K + 1);
  alert_host(me);
}

// Saves each choice in the plan, marks those that no manifest will list, and reports the first id
// that names no expert.
DEVICE void record_choices(const Rank& me, const DispatchSend& args) {
  SHARED u32 first_bad;
  const Routes& routes = args.routes;
  if (routes.weights && thread() < choices_in(routes)) prefetch((u8*)(routes.weights + thread()));
  if (thread() == 0) {
    first_bad = ~0u;
    *at<float>(args.plan, plan::GLOBAL_SCALE) = global_scale_of(args);
  }
  sync_block();
  if (!stays_after_wait()) return;
  ROLLED
  for (u32 choice = thread(); choice < choices_in(routes); choice += threads()) {
    const u32 expert = chosen_expert(routes, choice);
    *at(args.plan, me.plan.choices, choice) = {int(expert), weight_of(routes, choice)};
    if (expert < EXPERTS) continue;
    const Address none = expert == EXPERTS ? MISROUTED : UNROUTED;
    *at(args.plan, me.plan.addresses, choice) = {none, none};
    if (RELAYS) *at(args.plan, me.plan.node_addresses, choice) = none;
    if (expert == EXPERTS) shared_min(&first_bad, choice);
  }
  sync_block();
  if (thread() == 0 && first_bad != ~0u) report_bad_id(me, args, first_bad);
}

// A block's view of where a dispatch goes, in shared memory.
struct DispatchTargets {
  SendState send;
  Packer packer;          // used only if there are puts
  PolledManifest polled;  // and this only if the call is polled

  template <class Way>
  DEVICE u32 shift() const {
    return Way::MAY_POLL ? send.shift : 0;
  }
};

template <class Way>
DEVICE void write_manifest(const Rank& me, const DispatchSend& args, int peer,
                           DispatchTargets& targets, Sorter& sorter) {
  const SendState& send = targets.send;
  CallIdentity identity = {};
  if (is_bookkeeping_thread()) identity = CallIdentity::load(me, args);  // in flight in the sort
  ManifestTarget manifest = {};
  const auto locate = [&] {
    if (!stays_after_wait()) return manifest;
    send.if_open(me, peer, [&](auto path) {
      manifest = targets.shift<Way>()
                     ? targets.polled.target(me)
                     : path.manifest_target(targets.packer, send.epoch, sorter.entries_before());
    });
    return manifest;
  };
  const u32 tag = sorter.sort(me, args.routes, peer, args.plan, locate);
  if (REPLICAS > 0 && manifest.head) write_meanings(args.routes, peer, manifest.head);
  if (!is_bookkeeping_thread()) return;
  *at<u32>(args.plan, plan::SENT_TAGS, peer) = tag;
  if (!manifest.head) return;
  const u32 node_tokens = sorter.node_tokens(args.routes);
  send.if_open(me, peer, [&](auto path) {
    if (targets.shift<Way>()) return;
    path.describe_dispatch(send.epoch, tag, manifest,
                           {node_tokens, args.row.token_stride, args.streams});
  });
  *header_of(manifest.head) = identity.header(me, args, sorter.first_place);
  if (POLLS) {
    const u32 bytes = me.entries.offset + 4 * size_in(tag, BY_ENTRY);
    *small_header_of(manifest.head) = {args.small_lines, u32(args.routes.tokens), tag, bytes};
  }
  RemotePath::describe_node(manifest.head,
                            {tag, node_tokens, sorter.node_place(), sorter.token_place()});
}

DEVICE void send_polled_manifest(const Rank& me, int peer, DispatchTargets& targets) {
  const SendState& send = targets.send;
  sync_block();
  if (has_left() || !send.shift || send.peers[peer].path == NO_PATH) return;
  const u64 inbox = dispatch_inbox_offset(me, index_at(me, peer), send.epoch);
  targets.polled.send(send.peers[peer].heap + inbox, send.shift);
}

// This block's part of the routing: a job for each peer's manifest, and one for the plan.
// The sorter must be clear.
template <class Way>
DEVICE void send_routing(const Rank& me, const DispatchSend& args, DispatchTargets& targets,
                         Sorter& sorter) {
  for (int job = block(); job < ROUTING_BLOCKS; job += blocks()) {
    if (job == WORLD) {
      record_choices(me, args);
    } else {
      if (job != block()) sync_block(), sorter.clear(args.routes);
      write_manifest<Way>(me, args, job, targets, sorter);
      if (Way::MAY_POLL) send_polled_manifest(me, job, targets);
    }
  }
}

// One piece of one token, on its way through a wave's registers.
template <class Way, bool QUANTIZING>
struct TokenPiece {
  static constexpr int DEPTH = Way::MAY_POLL ? 1
                               : WAVE > 32   ? 2
                                             : 4;  // more would spill on AMD's wider waves
  Choose<QUANTIZING, RowQuantizer, ScaledCopy<DEPTH>> mover;
  WaveArray<i64, TOP_K> ids = {};
  WaveArray<float, TOP_K> weights = {};

  DEVICE void load(const DispatchSend& args, u64 token, int piece) {
    if constexpr (QUANTIZING) {
      mover.load(args.x + token * ROW_BYTES, piece);
    } else {
      mover.load(args.x + token * args.row.data_bytes, args.scales + token * args.row.scale_bytes,
                 piece);
    }
    ids.each([&](int k, i64& id) {
      id = given_id(args.routes, token * TOP_K + k);
      weights.mine[k / WAVE] = weight_of(args.routes, token * TOP_K + k);
    });
  }

  DEVICE int largest() {
    int most = mover.largest();
    weights.each([&](int, float weight) { most = greater(most, int(bits_of(weight))); });
    return most;
  }

  // The rank that gets a copy of the token for a choice, or NOBODY.
  static DEVICE int destination(const Rank& me, const SendState& send, u32 expert) {
    if (expert >= EXPERTS) return NOBODY;
    const int rank = RemotePath::holder_of_token(me, rank_of(expert));
    return send.peers[rank].path == NO_PATH ? NOBODY : rank;
  }

  // A row goes to the dispatch inbox, unless the result is read in place.
  static DEVICE TokenOffsets offsets_of(const Rank& me, const DispatchSend& args,
                                        const DispatchTargets& targets, int sender, int token) {
    const u32 manifest = targets.shift<Way>() ? SMALL_MANIFEST_BYTES : 0;
    const u64 first = dispatch_inbox_offset(me, sender, targets.send.epoch) + manifest;
    const u64 inbox = first + u64(token) * args.row.token_stride;
    if (!IN_PLACE || !args.data_in_place)
      return {inbox, inbox + args.row.scales_at, inbox + args.row.routes_at};
    const u64 row = sender * me.max_tokens + token;
    return {args.data_in_place + row * args.row.scales_at,
            args.scales_in_place + row * 4 * args.row.scale_words, inbox + args.row.routes_at};
  }

  // The loop over the peers runs in one wave, step by step. So all that can be is settled before.
  DEVICE void store(const Rank& me, const DispatchSend& args, const DispatchTargets& targets,
                    int token, int piece) {
    mover.encode(is_format(args.row.format, NVFP4) ? global_scale_of(args) : 1.0f);
    const SendState& send = targets.send;
    const TokenOffsets offsets = offsets_of(me, args, targets, me.index, token);
    const RankOrder order(me, token);
    WaveArray<u32, TOP_K> turns;
    WaveArray<Route, TOP_K> routes;
    ids.each([&](int k, i64 id) {
      const u32 expert = expert_for(args.routes, id, token);
      const int rank = destination(me, send, expert);
      turns.mine[k / WAVE] = rank == NOBODY ? ~0u : order.turn_of(rank);
      routes.mine[k / WAVE] = {RemotePath::expert_to_send(expert, rank), weights.mine[k / WAVE]};
    });

    const auto store_for = [&](u32 turn, auto path, Way way) {
      const TokenOffsets there =
          PEERS == REAL_PEERS ? offsets : offsets_of(me, args, targets, path.peer, token);
      const TokenTarget target =
          path.token_target(targets.packer, send.epoch, there, token, args.row);
      const bool stays = !QUANTIZING && args.keeps_own_rows && path.peer == me.index;
      if (!stays) mover.store(target.data, target.scales, piece, way);
      if (crosses_wire(path.peer))
        mover.store(across_wire(me, target.data), across_wire(me, target.scales), piece, way);
      routes.each([&](int k, Route route) {
        const Route sent = RemotePath::route_to_send(route, turns.mine[k / WAVE] == turn);
        if (piece == 0) way.store(target.routes + k * sizeof sent, packet_of(sent));
      });
    };
    const auto store_for_all = [&](Way way) {
      for (u32 first = 0; first < WORLD; first += 32) {
        u32 due = 0;
        turns.each([&](int, u32 turn) { due |= turn - first < 32 ? 1u << (turn - first) : 0; });
        ROLLED
        for (due = wave_or(due); due; due &= due - 1) {
          const u32 turn = first + lowest_bit(due);
          const int peer = order.rank_at(turn);
          with_path(me, peer, send.peers[peer], [&](auto path) { store_for(turn, path, way); });
        }
      }
    };
    Way(send.shift).send([&] { return largest(); }, store_for_all);
  }
};

template <class Way, bool QUANTIZING>
DEVICE void send_pieces(const Rank& me, const DispatchSend& args, DispatchTargets& targets) {
  const u32 tokens = args.routes.tokens;
  TokenPiece<Way, QUANTIZING> piece = {{args.row}};
  PieceCursor at(piece.mover.pieces(args.row), args.first_copy_block);
  if (at.row < tokens) piece.load(args, at.row, at.piece);  // in flight while the wait ends
  sync_block();
  if (!stays_after_wait()) return;
  for (u32 tile_end = Packer::TILE;; tile_end += Packer::TILE) {
    const u32 end = HAS_PUT_PEERS ? lesser(tokens, tile_end) : tokens;
    while (at.row < end) {
      piece.store(me, args, targets, at.row, at.piece);
      at.advance();
      if (at.row < tokens) piece.load(args, at.row, at.piece);
    }
    if (end == tokens) return;
    targets.packer.advance(args.routes, tile_end);
  }
}

// This block's part of the rows. It does not depend on the manifests.
template <class Way>
DEVICE void send_tokens(const Rank& me, const DispatchSend& args, DispatchTargets& targets) {
  if constexpr (QUANTIZES) {
    if (args.row.format != PLAIN && !args.scales) return send_pieces<Way, true>(me, args, targets);
  }
  send_pieces<Way, false>(me, args, targets);
}

// A dispatch has the same for every peer.
struct DispatchSize {
  u32 lines;

  DEVICE u32 small_lines() const { return lines; }
};

template <class Way>
DEVICE void dispatch_send(const Rank& me, const DispatchSend& args) {
  SHARED DispatchTargets targets;
  SHARED Sorter sorter;
  if (Way::MAY_POLL && block() < WORLD) targets.polled.clear();
  if (block() < WORLD) sorter.clear(args.routes);
  if (HAS_PUT_PEERS) targets.packer.clear(args);
  wait_for_earlier_kernels();

  if (block() < ROUTING_BLOCKS && thread() < choices_in(args.routes)) {
    prefetch(args.routes.ids + thread() * args.routes.id_bytes);
  }
  if (HAS_PUT_PEERS) targets.packer.begin(args.routes);
  const auto opened = [&](int, auto path, u32 epoch, bool is_polled, DispatchSize) {
    if (is_polled && block() == 0) path.describe_dispatch(epoch, POLLED_DISPATCH, {}, {});
  };
  wait_for_credit<Way>(
      me, DISPATCH, targets.send, [&](int) { return DispatchSize{args.small_lines}; }, opened);
  send_routing<Way>(me, args, targets, sorter);
  if (block() >= args.first_copy_block) send_tokens<Way>(me, args, targets);
  if (has_left()) return;
  end_pass(me, DISPATCH, LAST_PASS);
  signal_arrival<Way>(me, DISPATCH, targets.send, blocks());
}

}  // namespace ll_ep
