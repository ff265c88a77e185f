// The last blocks of a send by puts. They wait for the others to stage its messages, and then hand
// those to the transport. Nothing waits for them to arrive, so the GPU is free while the bytes fly.
//
// Blocks start in their order, so these need no other to be resident beside them. They take at most
// half of a budget, and in a long wait most leave; see sync/handover.h.
#pragma once

#include "heap.h"
#include "paths/path.h"
#include "platform/grid.h"
#include "routing/nodes.h"
#include "rows/bytes.h"
#include "sync/chunks.h"
#include "sync/failures.h"
#include "sync/handover.h"
#include "sync/optional_rounds.h"
#include "sync/passes.h"
#include "sync/signals.h"
#include "transport/transport.h"

namespace ll_ep {

// One message of the outbox, ready to go. A whole wave or block holds the same one.
template <Kind KIND>
struct Delivery {
  static constexpr int MESSAGES = KIND == DISPATCH ? NODES : WORLD;
  const Rank& me;
  int recipient;
  bool is_due;
  Message message;
  u64 sent;          // what the signals to the peer have added up to
  u64 announcement;  // and what they will, once all chunks have gone

  static DEVICE Delivery of(const Rank& me, int index) {
    const int peer = KIND == DISPATCH ? relay_for(me.index, index) : index;
    const Message message = outbox(me, KIND, index);
    const u64 sent = SlotPair(sent_signal_word(me, KIND, peer, 0)).of(message.epoch);
    // A kernel on another stream may have lost a peer since the staging. Losing is final, so if the
    // send has skipped anything that this message needs, the message is skipped too.
    const bool is_cut_off = RELAYS ? has_lost_any(me) : is_lost(me, peer);
    const bool is_due = (me.peers[peer].path == PUT_PATH) & !is_cut_off & (message.tag != ABSENT);
    const u64 announcement = RemotePath{PutPath{me, peer}}.next_signal(KIND, message, sent);
    return {me, peer, is_due, message, sent, announcement};
  }

  // These post one chunk, if it is there, and return whether another follows.
  DEVICE bool post_by_wave(u32 chunk, bool with_bytes) const {
    if (wave_or(!is_due || chunk >= message.chunks)) return false;
    const Put put = put_of(chunk);
    if (lane() == 0) record(put);
    transport::put_with_signal(me, me.peers[recipient], put.target, put.source,
                               with_bytes ? put.bytes : 0, put.signal);
    sync_wave();  // all its lanes read the record for the next chunk
    return chunk + 1 < message.chunks;
  }

  // A put to a peer that has an address here is really a copy, which needs more than one wave.
  DEVICE bool post_by_block(u32 chunk, int posting) const {
    if (sync_block_or(!is_due || chunk >= message.chunks)) return false;
    if (u8* heap = me.peers[recipient].heap; heap && posting == BY_BLOCK) {
      const Put put = put_of(chunk);
      copy_bytes(heap + (put.target - me.heap), put.source, put.bytes, thread(), threads());
      sync_block();
      if (thread() == 0) {
        release_fence();  // covers the stores of the whole block, by way of the barrier
        MappedPath{me, recipient, heap}.notify(put.signal.word, put.signal.sum);
        record(put);
      }
    } else if (wave() == 0) {
      post_by_wave(chunk, posting != SIGNAL_ONLY);
    }
    sync_block();
    return chunk + 1 < message.chunks;
  }

 private:
  struct Put {
    u8 *target, *source;
    u64 bytes;
    transport::Signal signal;
  };

  // A dispatch's chunks follow each other downwards, as its rows do, and a combine's upwards.
  DEVICE Put put_of(u32 chunk) const {
    const u64 reach = message.first_bytes + u64(chunk) * message.chunk_bytes;
    const u64 begin = chunk == 0 ? 0 : reach - message.chunk_bytes;
    const u64 end = chunk + 1 == message.chunks ? message.bytes : reach;
    const u64 offset = KIND == DISPATCH ? message.bytes - end : begin;
    const u64 sum = with_missing(chunk == 0 ? announcement : sent, chunk + 1, message.chunks);
    u64* word = RemotePath{PutPath{me, recipient}}.word_to_signal(KIND, message.epoch);
    return {me.heap + message.target + offset,
            me.heap + message.source + offset,
            end - begin,
            {word, sum, sum - sent}};
  }

  DEVICE void record(const Put& put) const {
    store_flag(sent_signal_word(me, KIND, recipient, message.epoch), put.signal.sum);
    if (put.bytes > 0) count_put(me, put.bytes);
    count_word(me);
  }
};

// Calls post(delivery, chunk) for some chunks of every `step`th message. Each rank begins with the
// node after its own, so that not all aim at one receiver together.
template <Kind KIND, class Post>
DEVICE void each_chunk(const Rank& me, int first, int step, Chunks chunks, Post post) {
  constexpr int MESSAGES = Delivery<KIND>::MESSAGES;
  const int own = KIND == DISPATCH ? node_of(me.index) : me.index;
  ROLLED
  for (int turn = first; turn < MESSAGES; turn += step) {
    // Each chunk looks its message up again, since holding it through a put would spill registers.
    ROLLED
    for (u32 chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      if (!post(Delivery<KIND>::of(me, (own + 1 + turn) % MESSAGES), chunk)) break;
    }
  }
}

template <Kind KIND>
RARE void post_by_blocks(const Rank& me, Chunks chunks) {
  each_chunk<KIND>(me, block(), blocks(), chunks, [](const Delivery<KIND>& delivery, u32 chunk) {
    return delivery.post_by_block(chunk, BY_BLOCK);
  });
}

template <Kind KIND>
DEVICE void post_chunks(const Rank& me, Chunks chunks, int posting) {
  if (__builtin_expect(posting == BY_BLOCK, 0)) return post_by_blocks<KIND>(me, chunks);
  each_chunk<KIND>(me, block() * waves() + wave(), blocks() * waves(), chunks,
                   [&](const Delivery<KIND>& delivery, u32 chunk) {
                     return delivery.post_by_wave(chunk, posting == BY_WAVE);
                   });
}

// Waits for each pass, and posts it if that is `wanted`. Returns false if the block has stopped.
template <Kind KIND>
DEVICE bool post_passes(const Rank& me, int posting, bool has_head, bool wanted = true) {
  const int first = has_head ? HEAD_PASS : LAST_PASS;
  ROLLED
  for (int pass = first; pass <= LAST_PASS; ++pass) {
    if (!wait_for_pass(me, KIND, pass, /*may_leave=*/pass == first)) return false;
    if (wanted)
      post_chunks<KIND>(me, pass == HEAD_PASS ? Chunks{0, 1} : Chunks{has_head, CHUNKS}, posting);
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
