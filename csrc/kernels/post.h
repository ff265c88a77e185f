// The kernels that follow a send, and put what it has left in the outbox. Each peer gets one put
// with a signal. Nothing here waits for it to arrive, so the GPU is free while the bytes fly.
#pragma once

#include "heap.h"
#include "kernels/combine_send.h"
#include "paths/path.h"
#include "platform/grid.h"
#include "routing/nodes.h"
#include "routing/turns.h"
#include "rows/bytes.h"
#include "sync/credits.h"
#include "sync/failures.h"
#include "sync/handover.h"
#include "sync/signals.h"
#include "sync/wait.h"
#include "transport/transport.h"

namespace ll_ep {

// One message of the outbox, ready to go. A whole wave or block holds the same one.
template <Kind KIND>
struct Delivery {
  static constexpr int MESSAGES = KIND == DISPATCH ? NODES : WORLD;
  const Rank& me;
  int recipient;
  bool is_due;
  u8 *target, *source;
  u64 bytes;
  transport::Signal signal;
  u64* sent_signal;

  static DEVICE Delivery of(const Rank& me, int index) {
    const int peer = KIND == DISPATCH ? relay_for(me.index, index) : index;
    const RemotePath path{PutPath{me, peer}};
    const Message& message = outbox(me, KIND, index);
    const u32 epoch = message.epoch;
    const u64 sent_before = SlotPair(sent_signal_word(me, KIND, peer, 0)).of(epoch);
    // A kernel on another stream may have lost a peer since the send. Losing is final, so if the
    // send has skipped anything that this message needs, the message is skipped too.
    const bool is_cut_off = RELAYS ? has_lost_any(me) : is_lost(me, peer);
    const u64 sum = path.next_signal(KIND, message, sent_before);
    return {me,
            peer,
            bool((me.peers[peer].path == PUT_PATH) & !is_cut_off & (message.tag != ABSENT)),
            me.heap + message.target,
            me.heap + message.source,
            message.bytes,
            {path.word_to_signal(KIND, epoch), sum, sum - sent_before},
            sent_signal_word(me, KIND, peer, epoch)};
  }

  DEVICE void post_by_wave(bool with_bytes) const {
    if (wave_or(!is_due)) return;
    const Peer& peer = me.peers[recipient];
    if (with_bytes && bytes > 0) {
      transport::put_with_signal(me, peer, target, source, bytes, signal);
    } else if (lane() == 0) {
      transport::send_signal(me, peer, signal);
    }
    if (lane() == 0) record();
  }

  // A put to a peer that has an address here is really a copy, which needs more than one wave.
  DEVICE void copy_by_block() const {
    u8* heap = me.peers[recipient].heap;
    if (sync_block_or(!is_due)) return;
    copy_bytes(heap + (target - me.heap), source, bytes, thread(), threads());
    sync_block();
    if (thread() != 0) return;
    release_fence();  // covers the stores of the whole block, by way of the barrier
    MappedPath{me, recipient, heap}.notify(signal.word, signal.sum);
    record();
  }

  DEVICE void post_by_block(int posting) const {
    if (posting == BY_BLOCK && me.peers[recipient].heap) return copy_by_block();
    if (wave() == 0) post_by_wave(posting != SIGNAL_ONLY);
  }

  DEVICE void record() const {
    store_flag(sent_signal, signal.sum);
    if (bytes > 0) count_put(me, bytes);
    count_word(me);
  }
};

// These kernels wait for no peer, so the next one may start at once.
template <class Args>
DEVICE void begin_posting(const Rank& me, const Args& args) {
  let_next_kernel_start();
  if (thread() == 0) prefetch_argument(me), prefetch_argument(args);
  begin_kernel();
  wait_for_earlier_kernels();
}

// Each rank begins with the node after its own, so that not all aim at one receiver together.
template <Kind KIND>
DEVICE void post_all(const Rank& me, int posting, bool wanted) {
  constexpr int MESSAGES = Delivery<KIND>::MESSAGES;
  const int own = KIND == DISPATCH ? node_of(me.index) : me.index;
  const bool by_block = posting == BY_BLOCK;
  const int first = by_block ? block() : block() * waves() + wave();
  ROLLED
  for (int turn = first; turn < MESSAGES; turn += by_block ? blocks() : blocks() * waves()) {
    auto delivery = Delivery<KIND>::of(me, (own + 1 + turn) % MESSAGES);
    delivery.is_due &= wanted;
    by_block ? delivery.post_by_block(posting) : delivery.post_by_wave(posting == BY_WAVE);
  }
}

DEVICE void dispatch_post(const Rank& me, const DispatchPost& args) {
  begin_posting(me, args);
  post_all<DISPATCH>(me, args.posting, /*wanted=*/true);
}

// Copies a combine's outputs for one peer to staging. Done by one block.
RARE void stage_outputs_for(const Rank& me, const CombineSend& args, int peer, u8* to) {
  const u32* starts = at<u32>(args.plan, plan::STARTS, args.mode.listing, peer);
  const u32 begin = starts[0], end = starts[1];
  const u32 outputs = *at<u32>(args.plan, plan::STARTS, args.mode.listing, WORLD);
  with_output(args, [&](auto piece) {
    const u32 pieces = piece.pieces();
    ROLLED
    for (u32 item = wave(); item < (end - begin) * pieces; item += waves()) {
      piece.look_up(me, args, turn_of(me, begin + item / pieces, outputs));
      piece.load(args, item % pieces);
      piece.store(to + item / pieces * piece.STRIDE, item % pieces);
    }
  });
}

// Waits until the puts so far have left staging. If the transport can tell its peers apart, this is
// a wait like any other, which gives up on one that is dead. Done by one block.
DEVICE void wait_for_puts(const Rank& me) {
  if constexpr (transport::TRACKS_PEERS) {
    sync_block();  // one thread has posted them, and others watch them
    wait_for_peers(
        me, [&](int peer) { return !transport::is_busy(me, me.peers[peer]); },
        [&](int peer, bool expired) { return rule_out_credit(me, COMBINE, peer, expired); });
  } else {
    if (thread() == 0) transport::quiet(me);
  }
  sync_block();
}

// Posts a combine that has not fitted into staging, which always holds any one peer's rows. Those
// of the first peers are there already. The others take their place once they have gone. Done by
// one block.
DEVICE void post_in_rounds(const Rank& me, const CombinePost& args) {
  const bool has_ended = ends_send(args.send);
  u8* const begin = staging(me, me.regions.staged_outputs, epoch_of(me, COMBINE, SEND) - has_ended);
  u8* const end = begin + room_for_outputs(me);
  u8* unused = end;
  ROLLED
  for (int peer = 0; peer < WORLD; ++peer) {
    auto delivery = Delivery<COMBINE>::of(me, peer);
    if (sync_block_or(!delivery.is_due)) continue;
    if (delivery.bytes > 0 && delivery.source + delivery.bytes > end) {
      if (unused + delivery.bytes > end) {
        wait_for_puts(me);
        unused = begin;
      }
      delivery.source = unused, unused += delivery.bytes;
      stage_outputs_for(me, args.send, peer, delivery.source);
      release_fence();  // the NIC reads what this kernel has written
      sync_block();
    }
    delivery.post_by_block(args.posting);
  }
}

DEVICE void combine_post(const Rank& me, const CombinePost& args) {
  begin_posting(me, args);
  const bool fits = fits_staging(me, args.send);
  post_all<COMBINE>(me, args.posting, fits && args.if_it_fits);
  if constexpr (MAY_OVERFLOW) {
    if (__builtin_expect(!fits, 0) && args.if_it_overflows && block() == 0)
      post_in_rounds(me, args);
  }
}

}  // namespace ll_ep
