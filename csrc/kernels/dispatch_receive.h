// Dispatch, second half. A wave takes a piece of one row and finds its place in the result from the
// manifests alone, so blocks never wait for each other.
#pragma once

#include "heap.h"
#include "paths/path.h"
#include "platform/grid.h"
#include "routing/manifest.h"
#include "routing/placement.h"
#include "routing/plan.h"
#include "routing/planned_rows.h"
#include "routing/received.h"
#include "routing/relayed.h"
#include "rows/formats.h"
#include "rows/scaled_copy.h"
#include "sync/arrivals.h"
#include "sync/handover.h"
#include "sync/held_slots.h"
#include "sync/landing.h"
#include "sync/late_rows.h"
#include "sync/readers.h"

namespace ll_ep {

DEVICE bool is_packed(const DispatchReceive& args) { return args.layout == PACKED_LAYOUT; }

DEVICE bool lands_with(const Rank& me, const Manifests& manifests, int source, int token,
                       Chunks chunks) {
  return chunks.are_all() || chunks.include(manifests.chunk_of(me, source, token));
}

// A piece of a row in the inbox. It is in flight from its making until complete(). Few rows are cut
// into more pieces, which also keeps the code that polls them short.
template <class Way, int DEPTH>
struct InboxPiece : ScaledCopy<Way::MAY_POLL ? 2 : DEPTH> {
  const u8* const row;
  const int piece;

  DEVICE InboxPiece(const RowLayout& layout, const u8* row, int piece)
      : InboxPiece::ScaledCopy{layout}, row(row), piece(piece) {
    if constexpr (Way::MAY_POLL) {
      Polls::begin(this->packets(row, piece));
    } else {
      this->load(row, row + layout.scales_at, piece);
    }
  }

  DEVICE void complete(u32 shift, Polls& polls) {
    if constexpr (Way::MAY_POLL) polls.complete(shift, this->packets(row, piece));
  }
};

// One entry of the manifests, which becomes one row of the result. All lanes of a wave ask
// together.
struct ReceivedRow {
  const Rank& me;
  const DispatchReceive& args;
  const Manifests& manifests;
  const u32 listed;  // among all entries
  const Entry entry = manifests.entry_at(me, manifests.source_of(listed), listed);
  const u8* const sent = manifests.inbox_row(me, entry.source, entry.token, args.row.token_stride);

  // Where the row goes. `firsts` holds each expert's first row if the result is packed.
  DEVICE int plane() const { return is_packed(args) ? 0 : entry.expert; }
  DEVICE u32 row_in_plane(const u32* firsts) const {
    const u32 in_source = manifests.place_of(me, entry);
    const u32 place = manifests.rows_before(me, entry.source, entry.expert) + in_source;
    return is_packed(args) ? firsts[entry.expert] + place : place;
  }

  // Notes all that combine and the caller need to know of the row. Done by one wave.
  template <class Way>
  DEVICE void record(const u32* firsts, Polls& polls) const {
    WaveArray<Route, TOP_K> routes;
    WaveArray<Packet<8>, TOP_K> packets;
    const auto each = packets_of(packets, sent + args.row.routes_at);
    if (Way::MAY_POLL) Polls::begin(each);
    if (!Way::MAY_POLL) routes = received_routes(me, sent + args.row.routes_at);
    const TokenBitmap bitmap = manifests.bitmap(me, entry.source, entry.token);
    const u32 row = plane() * args.rows + row_in_plane(firsts);
    if (Way::MAY_POLL) {
      const bool is_late = wave_or(!polls.complete(manifests.shift(entry.source), each));
      if (is_late && !polls.is_last) return;  // other blocks share the token's terms
      routes.each([&](int k, Route& route) {
        route = is_late ? Route{-1, 0} : route_in(packets.mine[k / WAVE]);
      });
    }
    const float weight = record_entry(me, args.plan, manifests, entry, bitmap, routes, row);
    if (lane() != 0) return;
    *at(args.plan, me.plan.row_weights, row) = weight;
    *at(args.plan, me.plan.src_rank, row) = entry.source;
    *at(args.plan, me.plan.src_token, row) = entry.token;
  }
};

template <class Way>
DEVICE void unpack_by_expert(const Rank& me, const DispatchReceive& args,
                             const Manifests& manifests, const u32* firsts, Chunks chunks,
                             Polls& polls) {
  using Mover = InboxPiece<Way, 8>;
  const u32 rows = manifests.starts[BY_ENTRY][WORLD];
  each_piece(rows, Mover::pieces(args.row), [&](u32 listed, int piece) {
    const ReceivedRow received = {me, args, manifests, listed};
    if (!lands_with(me, manifests, received.entry.source, received.entry.token, chunks)) return;
    Mover mover(args.row, received.sent, piece);
    const u32 plane = received.plane(), row = received.row_in_plane(firsts);
    mover.complete(manifests.shift(received.entry.source), polls);
    mover.store_data(args.x + u64(plane * args.rows + row) * args.row.data_bytes, piece);
    const ScaleWords words = scales_for_gemms(args.row, plane, args.rows, row);
    mover.each_word(piece, [&](int word, u32 bits) { args.scales[words[word]] = bits; });
  });
}

// Copies the rows of a result by rank that their senders have not stored in place.
template <class Way>
DEVICE void unpack_by_rank(const Rank& me, const DispatchReceive& args, const Manifests& manifests,
                           Chunks chunks, Polls& polls) {
  const bool in_place = signature::SLOT.in(args.signature);
  if (in_place && !HAS_PUT_PEERS) return;
  using Mover = InboxPiece<Way, 4>;
  const u32 rows = manifests.starts[BY_TOKEN][WORLD];
  each_piece(rows, Mover::pieces(args.row), [&](u32 listed, int piece) {
    const int source = manifests.source_of(listed, BY_TOKEN);
    if (in_place && shares_memory(me, source, manifests.recv.peers[source])) return;
    const int token = manifests.token_at(me, source, listed - manifests.starts[BY_TOKEN][source]);
    if (!lands_with(me, manifests, source, token, chunks)) return;
    const u32 row = source * me.max_tokens + token;
    const u8* from = manifests.inbox_row(me, source, token, args.row.token_stride);
    Mover mover(args.row, from, piece);
    mover.complete(manifests.shift(source), polls);
    mover.store(args.x + u64(row) * args.row.scales_at,
                (u8*)(args.scales + u64(row) * args.row.scale_words), piece);
  });
}

// Fills in the ids and the weights of a result by rank.
template <class Way>
DEVICE void unpack_routes(const Rank& me, const DispatchReceive& args, const Manifests& manifests,
                          Polls& polls) {
  constexpr int LIKELY_TOKENS = 256;
  const u32 first = (wave() * blocks() + block()) * WAVE + lane();
  ROLLED
  for (u32 choice = first; choice < capacity(me) * TOP_K; choice += grid_threads()) {
    const int source = choice / TOP_K / me.max_tokens, token = choice / TOP_K % me.max_tokens;
    const TokenBitmap bitmap = manifests.bitmap(me, source, token);
    const u8* routes =
        manifests.inbox_row(me, source, token, args.row.token_stride) + args.row.routes_at;
    // A likely token's route is loaded before it is known to be wanted, so that both loads are in
    // flight together.
    Route route = {};
    const bool is_likely = token < LIKELY_TOKENS && !Way::MAY_POLL;
    if (is_likely) route = received_route(me, routes, choice % TOP_K);
    const bool sent = has_token(bitmap, token);
    if (sent && !is_likely && !Way::MAY_POLL) route = received_route(me, routes, choice % TOP_K);
    if (sent && Way::MAY_POLL) {
      Packet<8> packet;  // a blank names no expert
      polls.load(packet, routes + choice % TOP_K * sizeof(Route), manifests.shift(source));
      route = route_in(packet);
    }
    const bool here = sent & (u32(route.target) < experts_on(me.index));
    args.ids[choice] = here ? route.target : -1;
    args.weights[choice] = here ? route.weight : 0;
    if (source == me.index) {
      *at(args.plan, me.plan.own_rows, token * TOP_K + choice % TOP_K) = choice / TOP_K;
    }
    if (sent && choice % TOP_K == 0) record_token(me, args.plan, manifests, source, token, bitmap);
  }
}

// Works out where each expert of a packed result begins. Every block does so for itself, which
// spares a barrier over the grid. Includes barriers.
DEVICE void find_expert_starts(const Rank& me, const Manifests& manifests, const u32& alignment,
                               u32* firsts) {
  const int experts = experts_on(me.index);
  for (int expert = wave(); expert < experts; expert += waves()) {
    const u32 rows = manifests.rows_before(me, WORLD, expert);
    if (lane() == 0) firsts[expert + 1] = (rows + alignment - 1) & -alignment;
  }
  sync_block();
  if (wave() == 0) {
    running_totals<LOCAL_EXPERTS>(firsts, experts, 0, [&](int i) { return firsts[i + 1]; });
  }
  sync_block();
}

DEVICE void pack_experts(const Rank& me, const DispatchReceive& args, const Manifests& manifests,
                         u32* firsts) {
  const int experts = experts_on(me.index);
  find_expert_starts(me, manifests, args.expert_alignment, firsts);
  for (u32 row = firsts[experts] + spare_thread(); row < args.rows; row += grid_threads()) {
    args.ids[row] = -1;
  }
}

// Writes an expert's count, and in a packed result its offset and the ids of its rows. Done by one
// wave.
DEVICE void record_expert(const Rank& me, const DispatchReceive& args, const Manifests& manifests,
                          const u32* firsts, int expert) {
  const u32 rows = manifests.rows_before(me, WORLD, expert);
  if (lane() == 0) {
    *at<u32>(args.plan, plan::COUNTS, expert) = rows;
    add_to_flag(at<u64>(me.heap, heap::EXPERT_TOKENS, args.first_load + expert), rows);
    if (is_packed(args)) *at<u32>(args.plan, plan::OFFSETS, expert) = firsts[expert + 1];
  }
  if (args.records_ranges) record_ranges(me, args.plan, manifests, expert);
  if (!is_packed(args)) return;
  ROLLED
  for (u32 row = firsts[expert] + lane(); row < firsts[expert + 1]; row += WAVE) {
    args.ids[row] = row < firsts[expert] + rows ? expert : -1;
  }
}

// Other waves do this than those that copy the rows, as far as there are enough. An expert needs
// only the manifests, but a row's record needs the routes that travel with it.
template <class Way>
DEVICE void record_experts_and_rows(const Rank& me, const DispatchReceive& args,
                                    const Manifests& manifests, const u32* firsts, Chunks chunks,
                                    Polls& polls) {
  const u32 experts = experts_on(me.index);
  const bool has_rows = chunks.are_last() && args.layout != RANK_LAYOUT;
  const u32 rows = has_rows ? manifests.starts[BY_ENTRY][WORLD] : 0;
  ROLLED
  for (u32 job = spare_thread() / WAVE; job < experts + rows; job += grid_threads() / WAVE) {
    if (job < experts) {
      if (chunks.are_first() && polls.is_first) record_expert(me, args, manifests, firsts, job);
    } else {
      ReceivedRow{me, args, manifests, job - experts}.record<Way>(firsts, polls);
    }
  }
}

// With few tokens only the first blocks have rows, so side jobs go to later ones.
DEVICE bool is_recording_block() { return block() == blocks() / 2; }
DEVICE bool is_recording_wave() { return is_recording_block() && is_bookkeeping_wave(); }
DEVICE bool is_readers_block() { return block() == blocks() / 3; }

// The layouts that a kernel has code for.
enum Layouts { ANY_LAYOUT, BY_EXPERT_ONLY, BY_RANK_ONLY };

// This block's part of all that the chunks bring. If they are cut short, some rows and their routes
// are stale, so the plan is poisoned after all.
template <Layouts LAYOUTS, class Way>
DEVICE void unpack(const Rank& me, const DispatchReceive& args, const Manifests& manifests,
                   const u32* firsts, Chunks chunks, Polls& polls) {
  if (is_recording_wave() && polls.is_first && (chunks.are_first() || chunks.are_cut_short())) {
    record_call(me, args.plan, manifests, chunks.are_cut_short());
    if (IN_PLACE && lane() == 0) mark_rows(me, signature::SLOT.in(args.signature));
  }
  record_experts_and_rows<Way>(me, args, manifests, firsts, chunks, polls);
  if (LAYOUTS == ANY_LAYOUT ? args.layout != RANK_LAYOUT : LAYOUTS == BY_EXPERT_ONLY) {
    unpack_by_expert<Way>(me, args, manifests, firsts, chunks, polls);
  } else {
    unpack_by_rank<Way>(me, args, manifests, chunks, polls);
    if (chunks.are_last()) unpack_routes<Way>(me, args, manifests, polls);
  }
  if (chunks.are_first()) record_relayed(me, args.plan, manifests.recv);
}

// A receive that may meet polled sources. `firsts` gets the first row of each expert, if packed.
template <Layouts LAYOUTS>
DEVICE void receive_polled(const Rank& me, const DispatchReceive& args, ArrivedManifests& arrived,
                           u32* firsts) {
  SHARED Sources sources;
  Manifests manifests(arrived, sources);
  manifests.wait_for_polled(me, args.signature);
  if (!stays_after_wait()) return;
  if (LAYOUTS != BY_RANK_ONLY && is_packed(args)) pack_experts(me, args, manifests, firsts);
  sources.blank_for_next_calls(me, manifests.recv);
  Polls polls;
  ROLLED
  do {
    unpack<LAYOUTS, Polled>(me, args, manifests, firsts, Chunks{}, polls);
  } while (tries_again(me, DISPATCH, manifests.recv, polls));
  return_credit(me, DISPATCH);
}

// A kernel for counted calls meets them only as this rank's calls cease to be small.
template <Layouts LAYOUTS>
RARE void rarely_receive_polled(const Rank& me, const DispatchReceive& args,
                                ArrivedManifests& arrived, u32* firsts) {
  receive_polled<LAYOUTS>(me, args, arrived, firsts);
}

// One that streams is a kernel of its own: its loop would cost the other registers, and 1 us.
template <Layouts LAYOUTS, class Way, bool STREAMS = false>
DEVICE void dispatch_receive(const Rank& me, const DispatchReceive& args) {
  SHARED ArrivedManifests arrived;
  SHARED Landing landing;
  SHARED u32 firsts[LOCAL_EXPERTS + 1];
  wait_for_earlier_kernels();

  if (IN_PLACE && args.waits_for_readers && is_readers_block()) wait_for_readers(me);
  if constexpr (Way::MAY_POLL) return receive_polled<LAYOUTS>(me, args, arrived, firsts);
  Manifests manifests(arrived);
  const bool has_polled = manifests.wait(me, STREAMS ? 1 : CHUNKS);
  if (!stays_after_wait()) return;
  if constexpr (POLLS) {
    if (__builtin_expect(has_polled, 0))
      return rarely_receive_polled<LAYOUTS>(me, args, arrived, firsts);
  }
  if (LAYOUTS != BY_RANK_ONLY && is_packed(args)) pack_experts(me, args, manifests, firsts);
  Polls none;
  ROLLED
  for (Chunks chunks = STREAMS ? landing.first(me, manifests.recv) : Chunks{};;
       chunks = landing.after(me, manifests.recv, chunks)) {
    unpack<LAYOUTS, Counted>(me, args, manifests, firsts, chunks, none);
    if (!STREAMS || chunks.are_last()) break;
  }
  return_credit(me, DISPATCH);
}

}  // namespace ll_ep
