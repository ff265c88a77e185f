// Keeps memory blank for the polled rows of small calls; see rows/polled.h.
//
// A call is small if it fits in a third of its slot. Its ordinary places are in the first third.
// If it is polled it goes to one of the other two, in turns, and its receive blanks the other one
// for the next call in that slot. So no message is needed: a sender knows from its own last call in
// the slot how much is blank, and its credit says that the blanking is done. If that is too little,
// as after a large call or in a heap of zeros, it sends a counted call.
#pragma once

#include "heap.h"
#include "platform/grid.h"
#include "routing/combine_mode.h"
#include "rows/polled.h"

namespace ll_ep {

// From a row's ordinary place to where a polled call has it.
DEVICE u32 polled_shift(const Rank& me, Kind kind, u32 epoch) {
  const u32 third = kind == DISPATCH ? me.dispatch_third : me.combine_third;
  return third << epoch / SLOTS % 2;
}

// How many lines all peers have blanked. One word has a field for each of four epochs, so one load
// needs no epoch, and a call can write its successor's field while its own blocks still read
// theirs.
struct BlankLines {
  static constexpr int FIELD_BITS = 16;
  static constexpr u64 FIELD = (1 << FIELD_BITS) - 1;
  static_assert(MAX_SMALL_LINES <= FIELD && 2 * SLOTS * FIELD_BITS == 64);
  u64 word;

  static DEVICE BlankLines load(const Rank& me, Kind kind) { return {load_flag(place(me, kind))}; }

  // That of a call which covers so many lines if it is small. 0 if it cannot be polled.
  DEVICE u32 shift_for(const Rank& me, Kind kind, u32 epoch, u32 lines) const {
    const bool is_blank = lines > 0 && lines <= (word >> first_bit(epoch) & FIELD);
    return is_blank ? polled_shift(me, kind, epoch) : 0;
  }

  // Each call does this once, for the next one in its slot.
  static DEVICE void promise(const Rank& me, Kind kind, u32 epoch, u32 lines) {
    keep_flag_bits(place(me, kind), ~(FIELD << first_bit(epoch + SLOTS)));
    if (lines) set_flag_bits(place(me, kind), u64(lines) << first_bit(epoch + SLOTS));
  }

 private:
  static DEVICE u64* place(const Rank& me, Kind kind) {
    return at<u64>(me.heap, heap::BLANK_LINES, kind);
  }
  static DEVICE int first_bit(u32 epoch) { return epoch % (2 * SLOTS) * FIELD_BITS; }
};

// A quarter of a block's waves blank, and those which are the least likely to have other work.
DEVICE u32 blanking_waves() { return greater(waves() / 4, 1); }
DEVICE u32 place_among_blankers() { return wave() - lesser(waves() / 2 + 1, waves() - 1); }
DEVICE bool is_blanking_wave() { return place_among_blankers() < blanking_waves(); }

// Blanks area(i) up to lines(i), for each of COUNT areas. finish_blanking() must follow.
template <int COUNT, class Area, class Lines>
DEVICE void blank_areas(Area area, Lines lines) {
  if (!is_blanking_wave()) return;
  const u32 blankers = blanking_waves() * blocks(), jobs = greater<u32>(blankers, COUNT);
  ROLLED
  for (u32 job = place_among_blankers() * blocks() + block(); job < jobs; job += blankers) {
    const u32 i = job % COUNT, sharers = (jobs - i + COUNT - 1) / COUNT;
    u8* const first = area(i);
    const u32 bytes = lines(i) * LINE_BYTES, step = sharers * WAVE * 16;
    ROLLED
    for (u32 offset = (job / COUNT * WAVE + lane()) * 16; offset < bytes; offset += step) {
      Packet<16>{BLANK, BLANK, BLANK, BLANK}.store<true>(first + offset);
    }
  }
}

// No blank may land on what a peer stores once it has credit. Those stores end in this GPU's own
// memory, so its scope is enough, and such a fence is over before the other waves are done. A
// barrier must come before the credit.
DEVICE void finish_blanking() {
  if (is_blanking_wave()) device_release_fence();
}

// What a combine covers of any rank's inbox, given the plan's SMALL_TOKENS. 0 unless it is small.
DEVICE u32 small_combine_lines(const CombineMode& mode, u32 tokens) {
  return is_small_combine(mode.tag) ? tokens * TOP_K * (row_layout(PLAIN).stride / LINE_BYTES) : 0;
}

}  // namespace ll_ep
