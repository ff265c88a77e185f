// How the blocks of a grid share a kernel's work.
#pragma once

#include "platform/wave.h"

namespace ll_ep {

// The block whose work these threads do. That is their own, unless they have taken over from a
// block that left during a long wait; see sync/handover.h.
SHARED_GLOBAL int acting_block;

DEVICE int block() { return acting_block; }
DEVICE u32 grid_threads() { return threads() * blocks(); }

// Rows are cut into pieces that one wave moves at a time. Consecutive pieces go to different
// blocks, so that even one row spreads over several multiprocessors.
template <u32 PIECES>
struct PieceCursor {
  u32 row, piece;

  DEVICE PieceCursor() : row(0), piece(0) { skip(wave() * blocks() + block()); }
  DEVICE void skip(u32 pieces) {
    row += (piece + pieces) / PIECES, piece = (piece + pieces) % PIECES;
  }
  DEVICE void advance() { skip(waves() * blocks()); }
};

template <u32 PIECES, class Visit>
DEVICE void each_piece(u32 rows, Visit visit) {
  for (PieceCursor<PIECES> at; at.row < rows; at.advance()) visit(at.row, at.piece);
}

// Numbers the grid's threads for side jobs, starting with the waves that get pieces last.
DEVICE u32 spare_thread() {
  return grid_threads() - (wave() * blocks() + block() + 1) * WAVE + lane();
}

// Jobs for one thread go to the middle of a block, which is the most likely to be idle: the first
// waves get rows first, and the last threads watch the peers.
DEVICE int bookkeeping_thread() { return threads() / 2; }
DEVICE bool is_bookkeeping_thread() { return thread() == bookkeeping_thread(); }

}  // namespace ll_ep
