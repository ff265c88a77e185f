// The counters by which ranks keep in step. They only grow, so nothing is cleaned between calls.
#pragma once

#include "heap.h"
#include "platform/grid.h"

namespace ll_ep {

// Each block of a kernel adds its share to a counter, and the shares of any grid add up to
// EPOCH_TICKS. So a receiver need not know the sender's grid. Shares are even, to leave room for
// the CLOSED bit.
static_assert(2 * MAX_BLOCKS <= EPOCH_TICKS, "every block needs a share");
DEVICE u32 share_of(int blocks) { return block() == 0 ? EPOCH_TICKS - 2 * (blocks - 1) : 2; }

DEVICE u64* progress_counter(u8* heap, Kind kind, Half half) {
  return at<u64>(heap, heap::PROGRESS, kind, half);
}

// How many such halves this rank has completed, which numbers the running one. A block reads it
// before it adds its own share, so it never sees the next number.
DEVICE u32 epoch_of(const Rank& me, Kind kind, Half half) {
  return load_flag(progress_counter(me.heap, kind, half)) / EPOCH_TICKS;
}

// An arrival counter has the count in its upper half, where it wraps around harmlessly. The lower
// half is a tag that describes the call, so one load fetches both.
constexpr u64 TAG_BITS = ~0u;

constexpr u64 arrival_word(u32 count, u32 tag = 0) { return u64(count) << 32 | tag; }
constexpr u32 count_in(u64 word) { return word >> 32; }
constexpr u32 tag_in(u64 word) { return word; }

// Set by a receiver that has given up on the sender. The count can then never be complete.
constexpr u64 CLOSED = arrival_word(1);
// Set before that, if the sender is reached by puts and so never adds to the count; see put.h.
constexpr u64 DOUBTED = arrival_word(2);

DEVICE u64* arrival_counter(u8* heap, Kind kind, int source, u32 epoch) {
  return at<u64>(heap, heap::ARRIVALS, kind, source, slot_of(epoch));
}

// The count of a slot once the call with this epoch has arrived in it.
DEVICE u32 count_after(u32 epoch) { return (epoch / SLOTS + 1) * EPOCH_TICKS; }

// A word for each slot. Loading both lets the loads start before the epoch is known.
struct SlotPair {
  u64 even = 0, odd = 0;

  SlotPair() = default;
  DEVICE SlotPair(const u64* words) : even(load_flag(words)), odd(load_flag(words + 1)) {}
  DEVICE u64 of(u32 epoch) const { return slot_of(epoch) ? odd : even; }
};

// Compares numbers of calls, also after they have wrapped around.
DEVICE bool has_reached(u32 calls, u32 wanted) { return int(calls - wanted) >= 0; }

// The credit that a peer has given: how many calls of a kind it has received.
DEVICE u64* credit_words(u8* heap, Kind kind, int giver) {
  return at<u64>(heap, heap::CREDITS, kind, giver);
}

struct CreditWords {
  u64 given;
  u64 answer;  // if a peer that is reached by puts had to be asked

  DEVICE CreditWords(const u64* words)
      : given(load_flag(words)), answer(HAS_PUT_PEERS ? load_flag(words + 1) : 0) {}
};

}  // namespace ll_ep
