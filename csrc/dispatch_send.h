// Dispatch, first half. The first blocks each write a peer's manifest while the others read every
// token once and store it once per destination rank.
#pragma once

namespace ll_ep {

// What all ranks of a dispatch must agree on.
struct Signature {
  u8 format;
  u8 by_rank;  // the result has a row for each token, not for each token and expert
  u8 slot;     // 0, or 1 + the slot in which the rows are read in place
  u8 unused;

  DEVICE u32 bits() const { return format | by_rank << 8 | slot << 16; }
};

// Where in each heap rows are read in place, if they are: data and scales, each [CAPACITY, ...].
struct InPlace {
  u64 data, scales;  // offsets, or zeros
};

struct DispatchSend {
  Rank me;
  u8* plan;
  Routes routes;
  const u8* x;
  const u8* scales;  // not null if x is quantized already
  const float* global_scale;
  InPlace in_place;
  Signature signature;
  u32 note;  // for the hosts of all ranks
};

// Saves the weights, marks the choices that no manifest will list, and reports the first bad id.
DEVICE void record_choices(const DispatchSend& p) {
  SHARED u32 first_bad;
  if (thread() == 0) first_bad = ~0u;
  if (p.routes.weights && thread() < p.routes.choices())
    prefetch((const u8*)(p.routes.weights + thread()));
  if (thread() == 0 && p.global_scale) *at<float>(p.plan, plan::GLOBAL_SCALE) = *p.global_scale;
  sync_block();
  ROLLED
  for (u32 choice = thread(); choice < p.routes.choices(); choice += threads()) {
    const u32 expert = p.routes.expert(choice);
    *at<float>(p.plan, plan::WEIGHTS, choice) = p.routes.weight(choice);
    if (DEEP_EP) *at<u32>(p.plan, plan::EXPERTS, choice) = expert;
    if (expert < EXPERTS) continue;
    for (int listing = BY_ENTRY; listing <= BY_TOKEN; ++listing) {
      *at<Address>(p.plan, plan::ADDRESSES, listing, choice) =
          expert == EXPERTS ? MISROUTED : UNROUTED;
    }
    if (expert == EXPERTS) shared_min(&first_bad, choice);
  }
  sync_block();
  u64* reported = at<u64>(p.me.status, status::BAD_TOKEN);
  if (thread() != 0 || first_bad == ~0u || load_flag(reported) != 0) return;
  store_flag(at<u64>(p.me.status, status::BAD_ID), u64(p.routes.given_id(first_bad)));
  release_fence();
  store_flag(reported, u64(first_bad / TOP_K + 1));
  alert_host(p.me);
}

DEVICE void send_manifest(const DispatchSend& p, int peer, const SendState& send, Sorter& sorter) {
  const auto locate = [&]() -> u8* {
    if (HAS_PUT_PEERS && send.staged[peer]) return staging(p.me, heap::STAGED_MANIFESTS, peer);
    if (!send.heaps[peer]) return nullptr;
    return at(send.heaps[peer], heap::MANIFESTS, send.epoch % 2, p.me.index);
  };
  const u32 tag = sorter.write_manifest(p.routes, peer, p.signature.bits(), p.note, p.plan, locate);
  if (thread() != threads() / 4) return;
  if (HAS_PUT_PEERS) *at<u32>(p.me.heap, heap::STAGED_TAGS, peer) = tag;
  if (send.heaps[peer]) set_tag(send.heaps[peer], p.me, DISPATCH, send.epoch, tag);
}

// One piece of one token, on its way through a wave.
template <Format FORMAT, bool QUANTIZING>
struct TokenPiece {
  static constexpr RowLayout ROW = row_layout(FORMAT);
  using Mover = Choose<QUANTIZING, RowQuantizer<FORMAT>, ScaledCopy<FORMAT, 2>>;
  static constexpr u32 PIECES = Mover::PIECES;
  Mover mover;
  WaveArray<i64, TOP_K> ids;
  WaveArray<float, TOP_K> weights;

  DEVICE void load(const DispatchSend& p, u32 item) {
    const u64 token = item / PIECES;
    if constexpr (QUANTIZING) {
      mover.load(p.x + token * ROW_BYTES, item % PIECES);
    } else {
      mover.load(p.x + token * ROW.data_bytes, p.scales + token * ROW.scale_bytes, item % PIECES);
    }
    ids.each([&](int k, i64& id) {
      id = p.routes.given_id(token * TOP_K + k);
      weights.mine[k / WAVE] = p.routes.weight(token * TOP_K + k);
    });
  }

  // Which of the 32 ranks from `first` on hold one of the token's experts.
  static DEVICE u32 destinations(WaveArray<u32, TOP_K>& experts, int first) {
    u32 ranks = 0;
    experts.each([&](int, u32 expert) {
      const u32 bit = rank_of(expert) - first;
      if (expert < EXPERTS && bit < 32) ranks |= 1u << bit;
    });
    return wave_or(ranks);
  }

  DEVICE void store_routes(u8* row, WaveArray<u32, TOP_K>& experts, int peer) const {
    experts.each([&](int k, u32 expert) {
      const u32 local = expert - first_expert(peer);
      const bool there = local < experts_on(peer);
      ((Route*)(row + ROW.routes_at))[k] =
          there ? Route{int(local), weights.mine[k / WAVE]} : Route{-1, 0};
    });
  }

  // An unmapped peer's rows are packed, to travel in one message.
  static DEVICE u8* staged_row(const Rank& me, int peer, int token) {
    const u32 index = at<TokenBitmap>(me.heap, heap::STAGED_BOUND, peer, token / 32)->index(token);
    return staging(me, heap::STAGED_TOKENS, peer) + u64(index) * ROW.token_stride;
  }

  DEVICE void store(const DispatchSend& p, const SendState& send, u32 item) {
    const int token = item / PIECES, piece = item % PIECES;
    const u64 inbox =
        offset_in(heap::DISPATCH_INBOX, send.epoch % 2, p.me.index) + u64(token) * ROW.token_stride;
    u64 data = inbox, scales = inbox + ROW.scales_at;
    if (IN_PLACE && p.in_place.data) {
      const u64 row = p.me.index * MAX_TOKENS + token;
      data = p.in_place.data + row * ROW.scales_at;
      scales = p.in_place.scales + row * 4 * ROW.scale_words();
    }
    mover.encode(FORMAT == NVFP4 && p.global_scale ? *p.global_scale : 1.0f);
    WaveArray<u32, TOP_K> experts;
    ids.each([&](int k, i64 id) { experts.mine[k / WAVE] = p.routes.expert_for(id, token); });
    for (int first = 0; first < WORLD; first += 32) {
      ROLLED
      for (u32 ranks = destinations(experts, first); ranks; ranks &= ranks - 1) {
        const int peer = first + lowest_bit(ranks);
        if (u8* peer_heap = send.heaps[peer]) {
          mover.store(peer_heap + data, peer_heap + scales, piece);
          if (piece == 0) store_routes(peer_heap + inbox, experts, peer);
        } else if (HAS_PUT_PEERS && send.staged[peer]) {
          u8* row = staged_row(p.me, peer, token);
          mover.store(row, row + ROW.scales_at, piece);
          if (piece == 0) store_routes(row, experts, peer);
        }
      }
    }
  }
};

template <class Piece>
DEVICE void send_tokens(const DispatchSend& p, const SendState& send, int first_copy_block) {
  const u32 copy_blocks = blocks() - first_copy_block, items = p.routes.tokens * Piece::PIECES;
  u32 item = wave() * copy_blocks + block() - first_copy_block;
  Piece piece;
  if (item < items) piece.load(p, item);
  sync_block();  // the outlets are open
  while (item < items) {
    piece.store(p, send, item);
    item += waves() * copy_blocks;
    if (item < items) piece.load(p, item);
  }
}

DEVICE void dispatch_send(const DispatchSend& p) {
  SHARED SendState send;
  SHARED Sorter sorter;
  // Clerks sort or record, and carriers move rows. In a small grid every block does both.
  constexpr int ROUTING_BLOCKS = WORLD + 1;
  const int enough_copy_blocks =
      lesser(ceil_div(p.routes.tokens * ROW_BYTES, 4096), 3 * ROUTING_BLOCKS);
  const int first_copy_block = blocks() >= ROUTING_BLOCKS + enough_copy_blocks ? ROUTING_BLOCKS : 0;
  if (block() < WORLD) sorter.clear();
  wait_for_earlier_kernels();

  if (block() < ROUTING_BLOCKS && thread() < p.routes.choices())
    prefetch(p.routes.ids + thread() * p.routes.id_bytes);
  wait_for_credit(p.me, DISPATCH, send, [](int, u32) {});
  for (int job = block(); job < ROUTING_BLOCKS; job += blocks()) {
    if (job == WORLD) {
      record_choices(p);
    } else {
      if (job != block()) sync_block(), sorter.clear();
      send_manifest(p, job, send, sorter);
    }
  }
  if (block() >= first_copy_block) {
    with_format(p.signature.format, [&](auto tag) {
      constexpr Format FORMAT = decltype(tag)::VALUE;
      if constexpr (FORMAT != PLAIN) {
        if (!p.scales) return send_tokens<TokenPiece<FORMAT, true>>(p, send, first_copy_block);
      }
      send_tokens<TokenPiece<FORMAT, false>>(p, send, first_copy_block);
    });
  }
  signal_arrival(p.me, DISPATCH, send, blocks());
}

}  // namespace ll_ep
