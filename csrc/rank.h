// What every kernel knows: who it is, where its peers are, and where the experts live.
#pragma once

namespace ll_ep {

enum Kind { DISPATCH, COMBINE };
// What ranks may differ on.
enum Field { DISPATCH_QUANT = 1, LAYOUT, RECV, REDUCE, COMBINE_QUANT, SHAPE };

struct Peer {
  u8* heap;    // its address here, where it has one
  int pe;      // its number in the SHMEM library
  int mapped;  // reached by stores and atomics, not by puts and signals
};

struct Rank {
  u8* heap;
  const Peer* peers;
  u8* status;  // in host memory, so that the host reads it without synchronising
  int index;
};

DEVICE bool is_mapped(const Peer& peer) { return !HAS_PUT_PEERS || peer.mapped; }

// Experts lie in consecutive runs, and the first ranks hold one more than the rest.
constexpr int SHORT_RUN = EXPERTS / WORLD, LONG_RUNS = EXPERTS % WORLD;

DEVICE int first_expert(int rank) { return rank * SHORT_RUN + lesser(rank, LONG_RUNS); }
DEVICE int experts_on(int rank) { return SHORT_RUN + (rank < LONG_RUNS); }

DEVICE int rank_of(u32 expert) {
  if (expert < LONG_RUNS * (SHORT_RUN + 1)) return expert / (SHORT_RUN + 1);
  return (expert - LONG_RUNS) / greater(SHORT_RUN, 1);
}

// Where an expert's answer to a token goes: the other rank, and a place in `returns`.
using Address = int;
constexpr Address UNROUTED = -1, MISROUTED = -2;

DEVICE Address address_of(int rank, u32 place) { return rank << 20 | place; }
DEVICE int rank_in(Address address) { return address >> 20; }
DEVICE int place_in(Address address) { return address & 0xfffff; }

// With masking, each writer has return rows of its own.
DEVICE int inbox_part(int writer) { return MASKING ? writer : 0; }

// A rank stages nothing for itself.
DEVICE u8* staging(const Rank& me, Region region, int peer) {
  return at(me.heap, region, peer - (peer > me.index));
}

// Tells the host to look at the fields of the status that were just written.
DEVICE void alert_host(const Rank& me) {
  release_fence();
  store_flag(at<u64>(me.status, status::ALERT), 1ull);
}

}  // namespace ll_ep
