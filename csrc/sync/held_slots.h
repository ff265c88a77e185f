// Notices a graph that is replayed while a result is held in place.
//
// The host chooses slots, and does not see a replay. So a kernel marks each slot as it is taken,
// and the combine that gives it back clears the mark. If a replay has used the slot in between, the
// mark is gone.
#pragma once

#include "sync/failures.h"

namespace ll_ep {

// It has a bit for each slot of rows, and above those one for each combine input.
DEVICE u64* held_slots(const Rank& me) { return at<u64>(me.heap, heap::HELD_SLOTS); }

// `slot` is that of a signature: 0 stands for none.
DEVICE void mark_rows(const Rank& me, int slot) {
  if (slot) set_flag_bits(held_slots(me), 1 << (slot - 1));
}

DEVICE void mark_input(const Rank& me, int slot) {
  set_flag_bits(held_slots(me), 1 << (SLOTS + slot));
}

DEVICE bool have_been_used(const Rank& me, u64 marked) {
  return (load_flag(held_slots(me)) & marked) != marked;
}

DEVICE void clear_marks(const Rank& me, u64 slots) { keep_flag_bits(held_slots(me), ~slots); }

}  // namespace ll_ep
