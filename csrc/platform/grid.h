// How the blocks of a grid share a kernel's work.
#pragma once

#include "platform/wave.h"

namespace ll_ep {

// The blocks that run one half of a call. They are all of a kernel's, unless it runs both halves or
// posts puts; see kernels/whole_calls.h and kernels/post.h.
SHARED_GLOBAL int first_block_of_half, blocks_of_half;

// The one of those whose work these threads do. That is their own, unless they have taken over from
// a block that left during a long wait; see sync/handover.h.
SHARED_GLOBAL int acting_block;

DEVICE int block() { return acting_block; }
DEVICE int blocks() { return blocks_of_half; }
DEVICE bool is_whole_call() { return !HAS_PUT_PEERS && blocks() < launched_blocks(); }
DEVICE u32 grid_threads() { return threads() * blocks(); }

// Rows are cut into pieces that one wave moves at a time. Consecutive pieces go to different
// blocks, so that even one row spreads over several multiprocessors.
struct PieceCursor {
  const u32 pieces;       // in a row
  const int first_block;  // those before it have other work
  u32 row = 0, piece = 0;

  DEVICE PieceCursor(u32 pieces, int first_block = 0) : pieces(pieces), first_block(first_block) {
    skip(wave() * (blocks() - first_block) + block() - first_block);
  }
  DEVICE void skip(u32 count) { row += (piece + count) / pieces, piece = (piece + count) % pieces; }
  DEVICE void advance() { skip(waves() * (blocks() - first_block)); }
};

template <class Visit>
DEVICE void each_piece(u32 rows, u32 pieces, Visit visit) {
  ROLLED
  for (u32 job = wave() * blocks() + block(); job < rows * pieces; job += waves() * blocks()) {
    visit(job / pieces, job % pieces);
  }
}

// Numbers the grid's threads for side jobs, starting with the waves that get pieces last.
DEVICE u32 spare_thread() {
  return grid_threads() - (wave() * blocks() + block() + 1) * WAVE + lane();
}

// Jobs for one thread go to the middle of a block, which is the most likely to be idle: the first
// waves get rows first, and the last threads watch the peers.
DEVICE int bookkeeping_thread() { return threads() / 2; }
DEVICE bool is_bookkeeping_thread() { return thread() == bookkeeping_thread(); }
DEVICE bool is_bookkeeping_wave() { return wave() == bookkeeping_thread() / WAVE; }

}  // namespace ll_ep
