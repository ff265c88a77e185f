// Dispatch, second half. A wave takes a piece of one row and finds its place from the manifests
// alone, so blocks never wait for each other.
#pragma once

namespace ll_ep {

enum ResultLayout { EXPERT_LAYOUT, PACKED_LAYOUT, RANK_LAYOUT };

struct DispatchReceive {
  Rank me;
  u8* plan;
  u8* x;
  u32* scales;
  int* ids;        // packed: each row's expert. By rank: [CAPACITY, TOP_K]
  float* weights;  // by rank: [CAPACITY, TOP_K]
  int layout;
  u32 rows;  // of each expert, or of all if they are packed
  u32 alignment;
  Signature signature;
  int wait_for_readers;
};

// Scales lie as GEMMs read them: 32-bit ones in columns, 8-bit ones in tiles of 128 rows by 4.
template <Format FORMAT>
DEVICE u64 scale_word_index(u64 plane, u64 rows, u64 row, u32 word) {
  constexpr u64 WORDS = row_layout(FORMAT).scale_words();
  if constexpr (FORMAT != MXFP8 && FORMAT != NVFP4) return (plane * WORDS + word) * rows + row;
  const u64 tile = plane * ceil_div(rows, 128) + row / 128;
  return (tile * WORDS + word) * 128 + row % 32 * 4 + row % 128 / 32;
}

// Enters a token in the plan's list of tokens, and returns its place there.
DEVICE u32 record_token(const DispatchReceive& p, const Manifests& manifests, int source, int token,
                        TokenBitmap bound) {
  const u32 index = bound.index(token), listed = manifests.starts[BY_TOKEN][source] + index;
  *at<PlannedRow>(p.plan, plan::TOKENS, listed) = {u32(source * MAX_TOKENS + token),
                                                   address_of(source, index)};
  return listed;
}

// A token that names an expert several times counts its row as often, hence the mean.
DEVICE float mean_weight(WaveArray<Route, TOP_K>& routes, int expert) {
  WaveArray<float, TOP_K> weights = {};
  u32 choices = 0;
  routes.each([&](int k, Route route) {
    weights.mine[k / WAVE] = route.weight;
    if (route.target == expert) choices |= 1u << k;
  });
  choices = wave_or(choices);
  float sum = 0;
  ROLLED
  for (u32 rest = choices; rest; rest &= rest - 1) sum = add(sum, weights[lowest_bit(rest)]);
  if ((choices & (choices - 1)) == 0) return sum;
  // Dividing floats is a call, around which registers would be spilled.
  return multiply(sum, multiply((1u << 31) / count_bits(choices), 0x1p-31f));
}

// `firsts` holds each expert's first row if the result is packed.
template <Format FORMAT>
DEVICE void unpack_by_expert(const DispatchReceive& p, const Manifests& manifests,
                             const u32* firsts) {
  constexpr RowLayout ROW = row_layout(FORMAT);
  ScaledCopy<FORMAT, 8> mover;
  const Rank& me = p.me;
  each_piece<mover.PIECES>(manifests.starts[BY_ENTRY][WORLD], [&](u32 listed, int piece) {
    const int source = manifests.source_of(listed);
    const u32 index = listed - manifests.starts[BY_ENTRY][source];
    const u32 entry = *at<u32>(manifests.manifest_of(me, source), manifest::ENTRIES, index);
    const int expert = expert_in(entry), token = token_in(entry);
    const u8* from = manifests.inbox_row(me, source, token, ROW.token_stride);
    mover.load(from, from + ROW.scales_at, piece);
    WaveArray<Route, TOP_K> routes = {};
    TokenBitmap bound = {};
    if (piece == 0) {
      routes.each([&](int k, Route& route) { route = ((const Route*)(from + ROW.routes_at))[k]; });
      bound = manifests.bound(me, source, token);
    }

    const u32 first_entry = manifests.first_entry(me, source, expert);
    const u32 place = manifests.rows_before(me, source, expert) + index - first_entry;
    const u32 plane = firsts ? 0 : expert, row = firsts ? firsts[expert] + place : place;
    const u32 result_row = plane * p.rows + row;
    mover.data.store(p.x + u64(result_row) * ROW.data_bytes, nullptr, piece);
    mover.each_word(piece, [&](int word, u32 bits) {
      p.scales[scale_word_index<FORMAT>(plane, p.rows, row, word)] = bits;
    });
    if (piece != 0) return;
    // For a combine that sums here first, each row enters itself among its token's terms.
    const u32 listed_token = record_token(p, manifests, source, token, bound);
    routes.each([&](int k, Route route) {
      if (route.target >= 0 && route.target != expert) return;
      *at<Route>(p.plan, plan::TERMS, listed_token, k) = {route.target < 0 ? -1 : int(result_row),
                                                          route.weight};
    });
    const float weight = mean_weight(routes, expert);
    if (lane() != 0) return;
    *at<float>(p.plan, plan::ROW_WEIGHTS, result_row) = weight;
    *at<int>(p.plan, plan::SRC_RANK, result_row) = source;
    *at<int>(p.plan, plan::SRC_TOKEN, result_row) = token;
    *at<PlannedRow>(p.plan, plan::ROWS, listed) = {result_row, address_of(source, index)};
  });
}

// Copies the rows that their senders could not store in place.
template <Format FORMAT>
DEVICE void unpack_by_rank(const DispatchReceive& p, const Manifests& manifests) {
  constexpr RowLayout ROW = row_layout(FORMAT);
  ScaledCopy<FORMAT, 4> mover;
  each_piece<mover.PIECES>(CAPACITY, [&](u64 row, int piece) {
    const int source = row / MAX_TOKENS, token = row % MAX_TOKENS;
    if (p.signature.slot && is_mapped(manifests.recv.peers[source])) return;
    if (!manifests.bound(p.me, source, token).has(token)) return;
    const u8* from = manifests.inbox_row(p.me, source, token, ROW.token_stride);
    mover.load(from, from + ROW.scales_at, piece);
    mover.store(p.x + row * ROW.scales_at, (u8*)(p.scales + row * ROW.scale_words()), piece);
  });
}

// Every block works out for itself where each expert begins. Includes barriers.
DEVICE void pack_experts(const DispatchReceive& p, const Manifests& manifests, u32* firsts) {
  const int experts = experts_on(p.me.index);
  for (int expert = wave(); expert < experts; expert += waves()) {
    const u32 rows = manifests.rows_before(p.me, WORLD, expert);
    if (lane() == 0) firsts[expert + 1] = (rows + p.alignment - 1) & -p.alignment;
  }
  sync_block();
  if (wave() == 0) {
    running_totals<LOCAL_EXPERTS>(firsts, experts, 0, [&](int i) { return firsts[i + 1]; });
  }
  sync_block();
  for (u32 row = firsts[experts] + spare_thread(); row < p.rows; row += grid_threads())
    p.ids[row] = -1;
}

// DeepEP's handle says where each source's rows begin, and how many there are.
DEVICE void record_ranges(const DispatchReceive& p, const Manifests& manifests, int expert) {
  u32 earlier = 0;
  for (int first = 0; first < WORLD; first += WAVE) {
    const int source = first + lane();
    const u32 rows = source < WORLD ? manifests.rows_for(p.me, source, expert) : 0;
    const u64 begin = earlier + sum_up_to_lane<WORLD>(rows) - rows;
    if (source < WORLD) *at<u64>(p.plan, plan::RANGES, expert, source) = begin << 32 | rows;
    if (WORLD > WAVE) earlier += wave_sum(rows);
  }
}

DEVICE void count_rows(const DispatchReceive& p, const Manifests& manifests, const u32* firsts) {
  for (int expert = spare_thread() / WAVE; expert < experts_on(p.me.index);
       expert += grid_threads() / WAVE) {
    const u32 rows = manifests.rows_before(p.me, WORLD, expert);
    if (lane() == 0) {
      *at<u32>(p.plan, plan::COUNTS, expert) = rows;
      add_to_flag(at<u64>(p.me.heap, heap::EXPERT_TOKENS, expert), u64(rows));
      if (firsts) *at<u32>(p.plan, plan::OFFSETS, expert) = firsts[expert + 1];
    }
    if (DEEP_EP) record_ranges(p, manifests, expert);
    if (!firsts) continue;
    ROLLED
    for (u32 row = firsts[expert] + lane(); row < firsts[expert + 1]; row += WAVE) {
      p.ids[row] = row < firsts[expert] + rows ? expert : -1;
    }
  }
}

// Fills in the ids and the weights of a result by rank.
template <Format FORMAT>
DEVICE void unpack_routes(const DispatchReceive& p, const Manifests& manifests) {
  constexpr RowLayout ROW = row_layout(FORMAT);
  ROLLED
  for (u32 choice = wave() * blocks() * WAVE + block() * WAVE + lane(); choice < CAPACITY * TOP_K;
       choice += grid_threads()) {
    const int source = choice / TOP_K / MAX_TOKENS, token = choice / TOP_K % MAX_TOKENS;
    const TokenBitmap bound = manifests.bound(p.me, source, token);
    // Loaded before it is known to be wanted, so that both loads are in flight together.
    const u8* row = manifests.inbox_row(p.me, source, token, ROW.token_stride);
    const Route route = ((const Route*)(row + ROW.routes_at))[choice % TOP_K];
    const bool here = bound.has(token) & (u32(route.target) < experts_on(p.me.index));
    p.ids[choice] = here ? route.target : -1;
    p.weights[choice] = here ? route.weight : 0;
    if (choice % TOP_K == 0 && bound.has(token)) record_token(p, manifests, source, token, bound);
  }
}

// Rows that were sent another way make no sense here, so then nothing is answered and all is NaN.
DEVICE void record_call(const DispatchReceive& p, const Manifests& manifests) {
  u32 poisoned = 0;
  for (int peer = lane(); peer < WORLD; peer += WAVE) {
    u8* manifest = manifests.manifest_of(p.me, peer);
    u32* note = at<u32>(p.plan, plan::NOTES, peer);
    if (manifests.recv.tags[peer] == ABSENT) {
      *note = 0;
      continue;
    }
    const u32 noted = *at<u32>(manifest, manifest::NOTE);
    const bool other_shape = has_other_shape(manifest);
    const u32 difference = *at<u32>(manifest, manifest::SIGNATURE, OF_CALL) ^ p.signature.bits();
    *at<u32>(p.plan, plan::FIRST_PLACES, peer) = *at<u32>(manifest, manifest::FIRST_PLACE);
    *note = noted;
    if (!other_shape && !difference) continue;
    report_mismatch(p.me, other_shape ? SHAPE : difference & 0xff ? DISPATCH_QUANT : LAYOUT, peer);
    poisoned = 1;
  }
  poisoned = wave_or(poisoned);
  for (int peer = lane(); peer <= WORLD; peer += WAVE) {
    for (int listing = BY_ENTRY; listing <= BY_TOKEN; ++listing) {
      *at<u32>(p.plan, plan::STARTS, listing, peer) =
          poisoned ? 0 : manifests.starts[listing][peer];
    }
  }
  if (lane() != 0) return;
  *at<u32>(p.plan, plan::POISONED) = poisoned;
  // The other serial warns any peer that has not seen the mismatch for itself.
  *at<u32>(p.plan, plan::SERIAL) = poisoned ? ~manifests.recv.epoch : manifests.recv.epoch;
}

DEVICE void dispatch_receive(const DispatchReceive& p) {
  SHARED Manifests manifests;
  SHARED u32 packed_firsts[LOCAL_EXPERTS + 1];
  wait_for_earlier_kernels();

  manifests.await(p.me);
  const u32* firsts = p.layout == PACKED_LAYOUT ? packed_firsts : nullptr;
  if (firsts) pack_experts(p, manifests, packed_firsts);
  with_format(p.signature.format, [&](auto tag) {
    constexpr Format FORMAT = decltype(tag)::VALUE;
    if (p.layout != RANK_LAYOUT) return unpack_by_expert<FORMAT>(p, manifests, firsts);
    if (HAS_PUT_PEERS || !p.signature.slot) unpack_by_rank<FORMAT>(p, manifests);
    unpack_routes<FORMAT>(p, manifests);
  });
  count_rows(p, manifests, firsts);
  if (block() == blocks() / 2 && wave() == waves() / 2) record_call(p, manifests);
  if (IN_PLACE && p.wait_for_readers && block() == blocks() / 3) wait_for_readers(p.me);
  return_credit(p.me, DISPATCH, manifests.recv);
}

}  // namespace ll_ep
