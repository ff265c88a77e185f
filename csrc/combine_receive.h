// Combine, second half: the weighted sum of each token's answers, in the order of its choices.
#pragma once

namespace ll_ep {

struct CombineReceive {
  Rank me;
  u8* plan;
  const float* weights;  // null: those that the plan holds
  const i64* ids;        // DeepEP takes them again, and skips those that are now negative
  u8* out;               // [tokens, HIDDEN]
  int tokens;
  CombineMode mode;
};

enum PeerState : u8 {
  DELIVERED,
  MISSING,    // its answers are missing
  UNTRUSTED,  // it may have written over anybody's answers
};

// A lost peer can still write the combines that it had slots for. Until those slots come round
// again it writes only where its own answers belong.
DEVICE PeerState state_of(const Rank& me, int peer, u32 epoch, u32 tag, u32 own_tag) {
  if (tag != ABSENT) {
    const u32 difference = (tag ^ own_tag) & 0x3ffffff;
    if (!difference) return DELIVERED;
    const Field field = difference & 0xffffff ? RECV : difference >> 25 ? COMBINE_QUANT : REDUCE;
    if (block() == 0) report_mismatch(me, field, peer);
    return UNTRUSTED;
  }
  const u64 lost = load_flag(at<u64>(me.heap, heap::LOST, peer));
  return !MASKING && lost != 0 && epoch - u32(lost) >= 2 ? UNTRUSTED : MISSING;
}

// In shared memory.
struct ExpertOutputs {
  RecvState recv;
  PeerState states[WORLD];

  DEVICE bool is_pulled(int peer) const {
    return states[peer] == DELIVERED && input_in(recv.tags[peer]) && is_mapped(recv.peers[peer]);
  }

  DEVICE const u8* row(const CombineReceive& p, Address address, int token) const {
    const int peer = rank_in(address), place = place_in(address);
    if (!is_pulled(peer))
      return combine_inbox_of(p.me.heap, peer, recv.epoch) + place * p.mode.stride();
    const u64 row = p.mode.by_rank ? p.me.index * MAX_TOKENS + token
                                   : input_rows_of(p.me.heap, peer, recv.epoch)[place];
    return at(recv.peers[peer].heap, heap::INPUTS, input_in(recv.tags[peer]) - 1) + row * ROW_BYTES;
  }
};

struct Terms {
  WaveArray<Address, TOP_K> addresses;
  WaveArray<float, TOP_K> weights;

  static DEVICE Address review(const CombineReceive& p, u32 choice, Address address) {
    const i64 id = p.ids[choice], dispatched = *at<u32>(p.plan, plan::EXPERTS, choice);
    return id < 0 ? UNROUTED : id == dispatched ? address : MISROUTED;
  }

  DEVICE void load(const CombineReceive& p, int token) {
    const float* given = p.weights ? p.weights : at<float>(p.plan, plan::WEIGHTS);
    addresses.each([&](int k, Address& address) {
      address = *at<Address>(p.plan, plan::ADDRESSES, p.mode.listing, token * TOP_K + k);
      weights.mine[k / WAVE] = p.mode.listing == BY_TOKEN ? 1.0f : given[token * TOP_K + k];
      if (DEEP_EP) address = review(p, token * TOP_K + k, address);
    });
  }

  // A rank's sum for a token counts once, at the first choice of that rank.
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

  // A term that cannot be had gets a NaN weight, so that the sum cannot pass for right.
  DEVICE auto locate(const CombineReceive& p, const ExpertOutputs& outputs, int token,
                     bool poisoned) {
    if (p.mode.listing == BY_TOKEN) drop_repeats();
    WaveArray<const u8*, TOP_K> rows;
    addresses.each([&](int k, Address address) {
      const bool silent = address >= 0 && outputs.states[rank_in(address)] == MISSING;
      if (poisoned || address == MISROUTED || (silent && !MASKING)) {
        rows.mine[k / WAVE] = at(p.me.heap, heap::COMBINE_INBOX, outputs.recv.epoch % 2);
        weights.mine[k / WAVE] = float_of(MAGNITUDE);
      } else {
        rows.mine[k / WAVE] =
            address == UNROUTED || silent ? nullptr : outputs.row(p, address, token);
      }
    });
    return rows;
  }
};

// A lane has all of a token's answers in flight at once.
constexpr int SUM_BATCH = TOP_K <= 16 ? TOP_K : ceil_div(TOP_K, 2);

// `terms` holds those of the wave's first piece.
template <Format FORMAT, class Mover>
DEVICE void sum_outputs(const CombineReceive& p, const ExpertOutputs& outputs, Terms& terms,
                        bool poisoned) {
  for (PieceCursor<Mover::PIECES> cursor; cursor.row < p.tokens;) {
    const int token = cursor.row, piece = cursor.piece;
    const auto rows = terms.locate(p, outputs, token, poisoned);
    const auto weights = terms.weights;
    cursor.advance();
    if (cursor.row < p.tokens) terms.load(p, cursor.row);
    Mover mover;
    load_sum<FORMAT, SUM_BATCH>(mover, piece, rows, weights);
    mover.store(p.out + u64(token) * ROW_BYTES, nullptr, piece);
  }
}

// A rank that stalled may have read inputs that its peers had given up on it and refilled.
struct Lease {
  u64 ends_ns[WORLD];  // in shared memory

  // The middle of the block does this, while its end waits for the peers. A barrier must follow.
  DEVICE void take(const Rank& me) {
    for (int peer = thread() ^ threads() / 2; peer < WORLD; peer += threads()) {
      const u64 start_ns = now_ns();
      ends_ns[peer] = is_evicted(me, peer) ? 0 : start_ns + LEASE_NS;
    }
  }

  // Asked by the whole block once it has read.
  DEVICE bool was_broken(const Rank& me, const ExpertOutputs& outputs) const {
    bool broken = false;
    sync_block();
    each_watched_peer([&](int peer) {
      if (now_ns() < ends_ns[peer]) return;
      acquire_fence();
      if (!outputs.is_pulled(peer) || !is_evicted(me, peer)) return;
      if (!is_lost(me, peer)) give_up_on(me, COMBINE, peer, outputs.recv.epoch);
      broken = true;
    });
    return sync_block_or(broken);
  }
};

// A lane sums WIDTH bytes. Fewer spread a small batch over more waves, and leave registers for more
// answers.
template <Format FORMAT, int WIDTH>
DEVICE void combine_receive(const CombineReceive& p) {
  using Mover = RowCopy<ROW_BYTES, 1, true, TOP_K <= 8 ? WIDTH : lesser(WIDTH, 8)>;
  SHARED ExpertOutputs outputs;
  wait_for_earlier_kernels();

  constexpr bool MAY_PULL = IN_PLACE && FORMAT == PLAIN;
  SHARED Lease lease;
  Terms terms = {};
  if (const PieceCursor<Mover::PIECES> first; first.row < p.tokens) terms.load(p, first.row);
  const u32 serial = *at<u32>(p.plan, plan::SERIAL), badly_sent = *at<u32>(p.plan, plan::POISONED);
  if (MAY_PULL) lease.take(p.me);
  bool poisoned = false;
  wait_for_arrivals(p.me, COMBINE, outputs.recv, [&](int peer, u32 epoch, u32 tag) {
    outputs.states[peer] = state_of(p.me, peer, epoch, tag, p.mode.tag(serial));
    poisoned |= badly_sent || outputs.states[peer] == UNTRUSTED;
  });
  poisoned = sync_block_or(poisoned);

  // A second pass takes back what the first one stored.
  ROLLED
  do {
    sum_outputs<FORMAT, Mover>(p, outputs, terms, poisoned);
  } while (MAY_PULL && !poisoned && (poisoned = lease.was_broken(p.me, outputs)));
  return_credit(p.me, COMBINE, outputs.recv);
}

}  // namespace ll_ep
