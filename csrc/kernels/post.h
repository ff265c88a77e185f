// The last blocks of a send by puts. They wait for the others to stage its messages, and then hand
// those to the transport. Nothing waits for them to arrive, so the GPU is free while the bytes fly.
//
// Blocks start in their order, so these need no other to be resident beside them. They are at most
// half of a grid, and in a long wait most leave; see sync/handover.h.
#pragma once

#include "heap.h"
#include "paths/path.h"
#include "platform/grid.h"
#include "routing/nodes.h"
#include "rows/bytes.h"
#include "sync/failures.h"
#include "sync/handover.h"
#include "sync/optional_rounds.h"
#include "sync/passes.h"
#include "sync/signals.h"
#include "transport/transport.h"

namespace ll_ep {

// A chunk of a message, and its signal. A whole wave or block holds the same one.
struct Put {
  const Rank& me;
  int recipient;
  u8 *target, *source;
  u64 bytes;
  transport::Signal signal;

  DEVICE void post_by_wave(bool with_bytes) const {
    transport::put_with_signal(me, me.peers[recipient], target, source, with_bytes ? bytes : 0,
                               signal);
  }

  // A put to a peer that has an address here is really a copy, which needs more than one wave.
  DEVICE void copy_by_block(u8* heap) const {
    copy_bytes(heap + (target - me.heap), source, bytes, thread(), threads());
    sync_block();
    if (thread() != 0) return;
    release_fence();  // covers the stores of the whole block, by way of the barrier
    MappedPath{me, recipient, heap}.notify(signal.word, signal.sum);
  }
};

// One message of the outbox, ready to go. A whole wave or block holds the same one.
template <Kind KIND>
struct Delivery {
  static constexpr int MESSAGES = KIND == DISPATCH ? NODES : WORLD;
  const Rank& me;
  int recipient;
  bool is_due;
  const Message& message;
  u64 source;        // that of the message, unless it has been staged anew
  u64 sent;          // what the signals to the peer have added up to
  u64 announcement;  // and what they will, once all chunks have gone

  static DEVICE Delivery of(const Rank& me, int index) {
    const int peer = KIND == DISPATCH ? relay_for(me.index, index) : index;
    const Message& message = outbox(me, KIND, index);
    const u64 sent = SlotPair(sent_signal_word(me, KIND, peer, 0)).of(message.epoch);
    // A kernel on another stream may have lost a peer since the staging. Losing is final, so if the
    // send has skipped anything that this message needs, the message is skipped too.
    const bool is_cut_off = RELAYS ? has_lost_any(me) : is_lost(me, peer);
    const bool is_due = (me.peers[peer].path == PUT_PATH) & !is_cut_off & (message.tag != ABSENT);
    const u64 announcement = RemotePath{PutPath{me, peer}}.next_signal(KIND, message, sent);
    return {me, peer, is_due, message, message.source, sent, announcement};
  }

  // Posts a chunk, if this is the pass that has staged it. Returns whether another one follows. With
  // `as_block` the whole block calls.
  DEVICE bool post(u32 chunk, int pass, int posting, bool as_block) const {
    if (as_block ? sync_block_or(!is_due) : wave_or(!is_due)) return false;
    const bool has_more = chunk + 1 < CHUNKS && has_chunk(chunk + 1);
    const bool is_head = KIND == COMBINE && chunk == 0 && message.has_head;
    if (is_head != (pass == HEAD_PASS)) return has_more && pass == LAST_PASS;
    const Put put = put_of(chunk);
    u8* const heap = posting == BY_BLOCK ? me.peers[recipient].heap : nullptr;
    if ((as_block ? thread() : lane()) == 0) record(put);
    if (heap) {
      put.copy_by_block(heap);
    } else if (!as_block || wave() == 0) {
      put.post_by_wave(posting != SIGNAL_ONLY);
    }
    sync_wave();  // all its lanes read the record for the next chunk
    return has_more && !is_head;
  }

 private:
  // The first chunk is the highest part of a message, and each later one lies below the one before.
  DEVICE u64 begin_of(u32 chunk) const {
    return message.later_bytes - lesser(message.later_bytes, chunk * message.chunk_bytes);
  }
  DEVICE u64 end_of(u32 chunk) const { return chunk == 0 ? message.bytes : begin_of(chunk - 1); }
  DEVICE bool has_chunk(u32 chunk) const { return chunk == 0 || end_of(chunk) > 0; }

  DEVICE Put put_of(u32 chunk) const {
    u64 sum = chunk == 0 ? announcement : sent;
    UNROLLED
    for (u32 later = 1; later < CHUNKS; ++later) {
      sum = with_missing(sum, later, later > chunk && has_chunk(later));
    }
    const u64 begin = begin_of(chunk);
    u64* word = RemotePath{PutPath{me, recipient}}.word_to_signal(KIND, message.epoch);
    return {me,
            recipient,
            me.heap + message.target + begin,
            me.heap + source + begin,
            end_of(chunk) - begin,
            {word, sum, sum - sent}};
  }

  DEVICE void record(const Put& put) const {
    store_flag(sent_signal_word(me, KIND, recipient, message.epoch), put.signal.sum);
    if (put.bytes > 0) count_put(me, put.bytes);
    count_word(me);
  }
};

// Each rank begins with the node after its own, so that not all aim at one receiver together.
template <Kind KIND>
DEVICE void post_pass(Rank me, int pass, int posting) {
  forget(me.heap), forget(me.peers), forget(me.index), forget(pass), forget(posting);
  constexpr int MESSAGES = Delivery<KIND>::MESSAGES;
  const int own = KIND == DISPATCH ? node_of(me.index) : me.index;
  const bool by_block = posting == BY_BLOCK;
  const int first = by_block ? block() : block() * waves() + wave();
  ROLLED
  for (int turn = first; turn < MESSAGES; turn += by_block ? blocks() : blocks() * waves()) {
    // Each chunk looks its message up again, since holding it through a put would spill registers.
    const int index = (own + 1 + turn) % MESSAGES;
    ROLLED
    for (u32 chunk = 0; Delivery<KIND>::of(me, index).post(chunk, pass, posting, by_block);) ++chunk;
  }
}

// Waits for each pass, and posts it if that is `wanted`. Returns false if the block has stopped.
template <Kind KIND>
DEVICE bool post_passes(const Rank& me, int posting, bool has_head, bool wanted = true) {
  const int first = has_head ? HEAD_PASS : LAST_PASS;
  ROLLED
  for (int pass = first; pass <= LAST_PASS; ++pass) {
    if (!wait_for_pass(me, KIND, pass, /*may_leave=*/pass == first)) return false;
    if (wanted) post_pass<KIND>(me, pass, posting);
    note_posted(me, KIND, pass);
  }
  return true;
}

// It is the staging blocks that hold the next kernel back, until their wait for peers is over.
DEVICE void begin_posting() {
  let_next_kernel_start();
  wait_for_earlier_kernels();
}

template <class Args>
DEVICE void dispatch_post(const Rank& me, const Args& args) {
  begin_posting();
  post_passes<DISPATCH>(me, args.posters.posting, /*has_head=*/false);
}

// A kernel that sends. If it has only one block, that does both jobs.
template <Kind KIND, auto STAGE, auto POST, class Args>
DEVICE void stage_and_post(const Rank& me, const Args& args) {
  if (is_skipped(me, args)) return;
  if constexpr (!HAS_PUT_PEERS) {
    run_half<KIND, STAGE>(me, args);
  } else {
    const int first_poster = args.posters.first_block, staging_blocks = greater(first_poster, 1);
    if (launched_block() < staging_blocks) run_half<KIND, STAGE>(me, args, 0, staging_blocks);
    if (launched_block() < first_poster) return;
    sync_block();
    run_half<KIND, POST>(me, args, first_poster);
  }
}

}  // namespace ll_ep
