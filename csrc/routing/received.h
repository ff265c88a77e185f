// The manifests that a dispatch has received. End to end, they list every row of the result.
#pragma once

#include "heap.h"
#include "paths/path.h"
#include "platform/wave.h"
#include "routing/manifest.h"
#include "routing/placement.h"
#include "routing/polled_manifests.h"
#include "sync/arrivals.h"

namespace ll_ep {

// Set-up compares the ranks' shapes, unless several take turns in one heap.
DEVICE bool has_other_shape(const Rank& me, u8* manifest) {
  return SHARED_HEAP && header_of(manifest)->shape_digest != me.shape_digest;
}

// One of the choices that travel with a row.
DEVICE Route received_route(const Rank& me, const u8* routes, int k) {
  return RemotePath::route_received(me, ((const Route*)routes)[k]);
}

// All of them. All lanes of a wave ask together.
DEVICE WaveArray<Route, TOP_K> received_routes(const Rank& me, const u8* sent) {
  WaveArray<Route, TOP_K> routes;
  routes.each([&](int k, Route& route) { route = received_route(me, sent, k); });
  return routes;
}

// For `Polls`: those of a row that may be polled.
DEVICE auto packets_of(WaveArray<Packet<8>, TOP_K>& packets, const u8* sent) {
  return [&packets, sent](auto visit) {
    packets.each([&](int k, Packet<8>& packet) { visit(sent + k * sizeof(Route), packet); });
  };
}

// One line of a manifest, which becomes one row of the result.
struct Entry {
  int source, token, expert;
  u32 index;  // among those of its source
};

// In shared memory.
struct ArrivedManifests {
  RecvState recv;
  u32 starts[2][WORLD + 1];  // by listing: where each source begins among all entries, or tokens
};

// A view of them. Whether any may be polled is known at compile time, so counted calls pay nothing.
struct Manifests {
  RecvState& recv;
  u32 (&starts)[2][WORLD + 1];
  const bool may_poll;
  Sources* const sources;  // if so

  DEVICE Manifests(ArrivedManifests& arrived)
      : recv(arrived.recv), starts(arrived.starts), may_poll(false), sources(nullptr) {}
  DEVICE Manifests(ArrivedManifests& arrived, Sources& sources)
      : recv(arrived.recv), starts(arrived.starts), may_poll(true), sources(&sources) {}

  // The manifests come with the first of the `chunks`. Returns whether any source is polled, and
  // then this view is of no use. Includes a barrier.
  DEVICE bool wait(const Rank& me, u32 chunks = CHUNKS) {
    bool is_polled = false;
    const auto arrived = [&](int, u32, u32 tag) { is_polled |= POLLS && tag == POLLED_DISPATCH; };
    wait_for_arrivals(me, DISPATCH, recv, arrived, [](int, u32) {}, ABSENT, chunks);
    if (SHARED_HEAP) sync_watchers();
    each_watched_peer([&](int peer) {
      if (SHARED_HEAP && !has_left() && recv.tags[peer] != POLLED_DISPATCH)
        ignore_other_shape(me, peer);
    });
    sync_watchers();
    add_up_sizes(/*by_watchers=*/WORLD <= WAVE);
    return POLLS ? sync_block_or(is_polled) : (sync_block(), false);
  }

  // The same for a view with sources. Includes barriers.
  DEVICE void wait_for_polled(const Rank& me, u32 signature) {
    wait_for_arrivals(
        me, DISPATCH, recv,
        [&](int peer, u32 epoch, u32 tag) {
          sources->note(me, peer, epoch, tag == POLLED_DISPATCH);
        },
        [&](int peer, u32 epoch) { sources->note(me, peer, epoch, false); });
    sync_block();
    if (has_left()) return;
    sources->fetch(me, recv);
    each_watched_peer([&](int peer) {
      ignore_other_shape(me, peer);
      // Rows of another format would be awaited in vain. The plan is poisoned then.
      if (shift(peer) && header_of(of(me, peer))->signature != signature) sources->shifts[peer] = 0;
    });
    if (SHARED_HEAP) sync_block();
    add_up_sizes(/*by_watchers=*/false);
    sync_block();
  }

  DEVICE void ignore_other_shape(const Rank& me, int peer) {
    if (!SHARED_HEAP || recv.tags[peer] == ABSENT || !has_other_shape(me, of(me, peer))) return;
    recv.tags[peer] = sizes_tag(0, 0);  // its entries could point anywhere
  }

  // Done by two waves, unless only the watchers' knows the tags yet. A barrier must follow.
  DEVICE void add_up_sizes(bool by_watchers) {
    UNROLLED
    for (int listing = BY_ENTRY; listing <= BY_TOKEN; ++listing) {
      if (wave() != greater(waves() - 1 - (by_watchers ? 0 : listing), 0)) continue;
      running_totals<WORLD>(starts[listing], WORLD, 0, [&](int i) { return size(i, listing); });
    }
  }

  DEVICE u32 size(int source, int listing) const { return size_in(recv.tags[source], listing); }

  DEVICE u8* of(const Rank& me, int source) const {
    return may_poll ? sources->manifests[source] : manifest_from(me, me.heap, source, recv.epoch);
  }

  // From the ordinary places of its rows. 0 unless they are polled.
  DEVICE u32 shift(int source) const { return may_poll ? sources->shifts[source] : 0; }

  DEVICE TokenBitmap bitmap(const Rank& me, int source, int token) const {
    if (size(source, BY_TOKEN) == 0) return {};
    return *bitmap_in(of(me, source), token);
  }

  DEVICE const u8* inbox_row(const Rank& me, int source, int token, u64 stride) const {
    if (may_poll) return sources->rows[source] + token * stride;
    return with_path(me, source, recv.peers[source], [&](auto path) {
      const bool is_empty = size(source, BY_TOKEN) == 0;
      const TokenBitmap* bitmaps = is_empty ? nullptr : bitmap_in(of(me, source), token);
      return path.received_row(recv.peers, recv.epoch, bitmaps, token, stride);
    });
  }

  // For a token that the source has sent.
  DEVICE u32 chunk_of(const Rank& me, int source, int token) const {
    return with_path(me, source, recv.peers[source], [&](auto path) {
      return path.chunk_of(of(me, source), recv.tags[source], token);
    });
  }

  DEVICE u32 first_entry(const Rank& me, int source, int expert) const {
    return *at<u32>(of(me, source), manifest::STARTS, expert);
  }

  DEVICE Entry entry_at(const Rank& me, int source, u32 listed) const {
    const u32 index = listed - starts[BY_ENTRY][source];
    const u32 word = *at(of(me, source), me.entries, index);
    return {source, int(entry::TOKEN.in(word)), int(entry::EXPERT.in(word)), index};
  }

  // Among its source's rows for the same expert.
  DEVICE u32 place_of(const Rank& me, const Entry& entry) const {
    return entry.index - first_entry(me, entry.source, entry.expert);
  }

  // With many ranks a lane asks this of several sources. So that their loads can be in flight
  // together, it has no branch: in place of a manifest that may not have come, it reads its own.
  DEVICE u32 rows_for(const Rank& me, int source, int expert) const {
    const bool has_rows = size(source, BY_ENTRY) > 0;
    if (WORLD <= WAVE && !has_rows) return 0;
    const int read = has_rows ? source : me.index;
    const u32 rows = first_entry(me, read, expert + 1) - first_entry(me, read, expert);
    return has_rows ? rows : 0;
  }

  // The rank that an entry or a token of the whole list came from. All lanes of a wave ask
  // together.
  DEVICE int source_of(u32 listed, Listing listing = BY_ENTRY) const {
    u32 passed = 0;
    for (int first = 0; first < WORLD; first += WAVE) {
      passed += first + lane() < WORLD && starts[listing][first + lane() + 1] <= listed;
    }
    return wave_sum(passed);
  }

  // The inverse of index_of(), for an index that exists. All lanes of a wave ask together, and each
  // looks at some of the bitmaps.
  DEVICE int token_at(const Rank& me, int source, u32 index) const {
    u32 found = 0;  // 1 + the token
    ROLLED
    for (u32 first = 0; !found && first < me.max_tokens; first += 32 * WAVE) {
      const u32 token = first + 32 * lane();
      const TokenBitmap own =
          token < me.max_tokens ? *bitmap_in(of(me, source), token) : TokenBitmap{};
      if (index - own.earlier < u32(count_bits(own.bits))) {
        found = 1 + token + nth_bit(own.bits, index - own.earlier);
      }
      found = wave_or(found);
    }
    return greater(found, 1u) - 1;
  }

  // An expert's rows from the ranks below `source`. All lanes of a wave ask together.
  DEVICE u32 rows_before(const Rank& me, int source, int expert) const {
    u32 rows = 0;
    for (int first = 0; first < WORLD; first += WAVE) {
      const int lower = first + lane();
      if (WORLD <= WAVE && lower >= source) continue;
      const u32 theirs = rows_for(me, lesser(lower, WORLD - 1), expert);
      rows += lower < source ? theirs : 0;
    }
    return wave_sum(rows);
  }
};

// A polled source is in another call than a batch's step, so all that counts is the header that
// says so. Each block copies that to where a counted one would be. Includes barriers.
RARE void take_polled_headers(const Rank& me, ArrivedManifests& arrived) {
  Manifests manifests(arrived);
  each_watched_peer([&](int peer) {
    if (manifests.recv.tags[peer] != POLLED_DISPATCH) return;
    const bool has_come = copy_polled_header(me, peer, manifests.recv.epoch);
    manifests.recv.tags[peer] = has_come ? sizes_tag(0, 0) : ABSENT;
  });
  sync_block();
  manifests.add_up_sizes(/*by_watchers=*/false);
  sync_block();
}

// Begins the receive of a batch's step. Returns false if the block has left. Includes a barrier.
DEVICE bool wait_for_step(const Rank& me, ArrivedManifests& arrived) {
  const bool has_polled = Manifests(arrived).wait(me);
  if (!stays_after_wait()) return false;
  if (POLLS && __builtin_expect(has_polled, 0)) take_polled_headers(me, arrived);
  return true;
}

}  // namespace ll_ep
