// Dispatch, first half. The first blocks each write a peer's manifest while the others read every
// token once and store it once per destination rank.
#pragma once

namespace ll_ep {

struct DispatchSend {
  Rank me;
  u8* plan;
  const u8* x;
  const float* weights;  // may be null
  Routes routes;
};

template <Format FORMAT>
struct Wire {
  using Encoder = RowCopy<ROW_BYTES>;
  static constexpr u64 STRIDE = ROW_STRIDE;
};

template <>
struct Wire<FP8> {
  using Encoder = RowQuantizer;
  static constexpr u64 STRIDE = FP8_STRIDE;
};

DEVICE u32 dispatch_tag(Format format, u32 entries) { return format << 24 | entries; }
DEVICE u32 format_in(u32 tag) { return tag >> 24; }
DEVICE u32 entries_in(u32 tag) { return tag & 0xffffff; }

// Saves the weights, marks the choices that no manifest will list, and reports the first bad id.
DEVICE void record_choices(const DispatchSend& p) {
  SHARED u32 first_bad;
  if (thread() == 0) first_bad = ~0u;
  sync_block();
  ROLLED
  for (int choice = thread(); choice < p.routes.tokens * TOP_K; choice += THREADS) {
    const i64 id = p.routes.id(choice);
    *at<float>(p.plan, plan::WEIGHTS, choice) = p.weights ? p.weights[choice] : 1.0f;
    if (u64(id) < EXPERTS) continue;
    *at<Address>(p.plan, plan::ADDRESSES, choice) = id < 0 ? UNROUTED : MISROUTED;
    if (id > 0) shared_min(&first_bad, choice);
  }
  sync_block();
  u64* reported = at<u64>(p.me.status, status::BAD_TOKEN);
  if (thread() != 0 || first_bad == ~0u || load_flag(reported) != 0) return;
  store_flag(at<u64>(p.me.status, status::BAD_ID), u64(p.routes.id(first_bad)));
  release_fence();
  store_flag(reported, u64(first_bad / TOP_K + 1));
  alert_host(p.me);
}

DEVICE void send_manifest(const DispatchSend& p, Format format, int peer, const Outlets& outlets,
                          Sorter& sorter) {
  const u32 entries = sorter.write_manifest(p.routes, peer, p.plan, [&]() -> u8* {
    if (STAGED && outlets.staged[peer]) return at(p.me.heap, heap::STAGED_MANIFESTS, peer);
    if (!outlets.heaps[peer]) return nullptr;
    return at(outlets.heaps[peer], heap::MANIFESTS, outlets.epoch % 2, p.me.index);
  });
  if (thread() != 0) return;
  const u32 tag = dispatch_tag(format, entries);
  if (STAGED) *at<u32>(p.me.heap, heap::STAGED_TAGS, peer) = tag;
  if (outlets.heaps[peer]) {
    store_flag(&arrival_at(outlets.heaps[peer], p.me, DISPATCH, outlets.epoch)->tag, tag);
  }
}

// One piece of one token, on its way through a wave.
template <Format FORMAT>
struct OutgoingPiece {
  using Encoder = typename Wire<FORMAT>::Encoder;
  static constexpr u32 PIECES = Encoder::PIECES;
  Encoder encoder;
  WaveArray<i64, TOP_K> ids;

  DEVICE void load(const DispatchSend& p, u32 item) {
    const int token = item / PIECES;
    encoder.load(p.x + u64(token) * ROW_BYTES, item % PIECES);
    ids.each([&](int k, i64& id) { id = p.routes.id(token * TOP_K + k); });
  }

  // Which of the 32 ranks from `first` on hold one of the token's experts.
  DEVICE u32 destinations(int first) {
    u32 ranks = 0;
    ids.each([&](int, i64 id) {
      if (u64(id) < EXPERTS && u32(rank_of(id) - first) < 32) ranks |= 1u << (rank_of(id) - first);
    });
    return wave_or(ranks);
  }

  DEVICE void store(const Rank& me, const Outlets& outlets, u32 item) {
    const u64 offset = item / PIECES * Wire<FORMAT>::STRIDE;
    const int slot = outlets.epoch % 2, piece = item % PIECES;
    bool staged = false;
    encoder.encode();
    for (int first = 0; first < WORLD; first += 32) {
      for (u32 ranks = destinations(first); ranks; ranks &= ranks - 1) {
        const int peer = first + lowest_bit(ranks);
        u8* peer_heap = outlets.heaps[peer];
        if (peer_heap) encoder.store(at(peer_heap, heap::INBOX, slot, me.index) + offset, piece);
        staged |= STAGED && outlets.staged[peer];
      }
    }
    if (staged) encoder.store(at(me.heap, heap::STAGED_TOKENS) + offset, piece);
  }
};

template <Format FORMAT>
DEVICE void dispatch_send(const DispatchSend& p) {
  SHARED Outlets outlets;
  SHARED Sorter sorter;
  // Clerks sort or record, and carriers move rows. In a small grid every block does both.
  constexpr int CLERKS = WORLD + 1;
  const int first_carrier = blocks() >= CLERKS + greater(p.routes.tokens / 4, 1) ? CLERKS : 0;
  const u32 carriers = blocks() - first_carrier;
  const u32 items = block() < first_carrier ? 0 : p.routes.tokens * OutgoingPiece<FORMAT>::PIECES;
  u32 item = wave() * carriers + block() - first_carrier;
  if (block() < WORLD) sorter.clear();
  await_earlier_kernels();

  OutgoingPiece<FORMAT> piece;
  if (item < items) piece.load(p, item);
  open_outlets(p.me, DISPATCH, outlets, [](int, u32) {});
  if (block() >= WORLD) sync_block();  // the others meet a barrier while sorting
  for (int job = block(); job < CLERKS; job += blocks()) {
    if (job == WORLD) {
      record_choices(p);
    } else {
      if (job != block()) sync_block(), sorter.clear();
      send_manifest(p, FORMAT, job, outlets, sorter);
    }
  }
  while (item < items) {
    piece.store(p.me, outlets, item);
    item += WAVES * carriers;
    if (item < items) piece.load(p, item);
  }
  announce(p.me, DISPATCH, outlets, blocks());
}

}  // namespace ll_ep
