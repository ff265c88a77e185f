// Keeps a waiting kernel from starving others.
//
// A block that polls holds its multiprocessor, and a whole grid holds the GPU. What it waits for
// may depend on a kernel in another stream of this GPU: a GEMM before a send, or another library's
// collective. So in a long wait most blocks leave. The first of every GROUP blocks stays, and does
// the others' work after its own. A short wait costs nothing.
#pragma once

#include "platform/grid.h"

namespace ll_ep {

constexpr int GROUP = 16;

// Each block has a word in the heap. The block that stays sets it to OFFERED, the block itself from
// that to LEFT, and the one that stays back to zero. Only one of the last two can find it OFFERED.
enum HandoverStep : u32 { OFFERED = 1, LEFT = 2 };

// The steps that this block has taken.
SHARED_GLOBAL u32 handover_steps;

DEVICE u64* handover_word(const Rank& me, Kind kind, int block) {
  return at<u64>(me.heap, heap::HANDOVERS, kind, first_block_of_half + block);
}

DEVICE bool continues_group(int block) { return block % GROUP != 0 && block < blocks(); }

// Called now and then by each waiting thread. Returns whether its block leaves.
RARE bool hand_over(const Rank& me, Kind kind, u64 waited_ns) {
  wait_for_earlier_kernels();  // a send that this kernel overlaps may still be using the words
  if (block() % GROUP != 0) {
    const bool leaves = replace_flag(handover_word(me, kind, block()), OFFERED, LEFT);
    return leaves | bool(shared_or(&handover_steps, leaves ? LEFT : 0) & LEFT);
  }
  if (waited_ns < me.handover_ns || shared_or(&handover_steps, OFFERED)) return false;
  ROLLED
  for (int other = block() + 1; continues_group(other); ++other) {
    store_flag(handover_word(me, kind, other), OFFERED);
  }
  return false;
}

DEVICE bool has_left() { return handover_steps & LEFT; }

// Asked by all threads after the barrier that follows a wait. If the block has left, they return
// at once. Only now may the next kernel start: until then its blocks would hold the GPU instead.
DEVICE bool stays_after_wait() {
  let_next_kernel_start();
  return !has_left();
}

// Withdraws offers until it finds a block that has left, and takes that one's place.
DEVICE bool take_over_next_block(const Rank& me, Kind kind) {
  sync_block();
  if (thread() == 0) {
    int next = block() + 1;
    while (continues_group(next) && replace_flag(handover_word(me, kind, next), OFFERED, 0)) ++next;
    if (continues_group(next)) store_flag(handover_word(me, kind, next), 0);
    acting_block = next;
  }
  sync_block();
  return continues_group(block());
}

// The first step of every kernel that asks for its block.
DEVICE void begin_kernel(int first = 0, int end = launched_blocks()) {
  if (thread() == 0) {
    first_block_of_half = first, blocks_of_half = end - first;
    acting_block = launched_block() - first, handover_steps = 0;
  }
  sync_block();
}

// Runs one half of a call for this block, and for those that have left their work to it. The half
// has the kernel's blocks from `first` up to `end`.
template <Kind KIND, auto HALF, class Args>
DEVICE void run_half(const Rank& me, const Args& args, int first = 0, int end = launched_blocks()) {
  if (thread() == 0) prefetch_argument(me), prefetch_argument(args);
  begin_kernel(first, end);
  ROLLED
  do {
    HALF(me, args);
  } while (__builtin_expect(handover_steps & OFFERED, 0) && take_over_next_block(me, KIND));
}

}  // namespace ll_ep
