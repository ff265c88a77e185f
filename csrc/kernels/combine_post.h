// What the posting blocks of a combine do. Unlike a dispatch it may not fit into staging, and its
// node may have to sum it first.
#pragma once

#include "kernels/combine_send.h"
#include "kernels/post.h"
#include "routing/turns.h"
#include "sync/credits.h"
#include "sync/wait.h"
#include "transport/transport.h"

namespace ll_ep {

// Copies a combine's outputs for one peer to staging. Done by one block.
template <class Output>
RARE void stage_outputs_for(const Rank& me, const CombineSend& args, int peer, u8* to) {
  const u32* starts = at<u32>(args.plan, plan::STARTS, args.mode.listing, peer);
  const u32 begin = starts[0], end = starts[1];
  const u32 outputs = *at<u32>(args.plan, plan::STARTS, args.mode.listing, WORLD);
  Output piece(args);
  const u32 pieces = piece.pieces();
  ROLLED
  for (u32 item = wave(); item < (end - begin) * pieces; item += waves()) {
    piece.look_up(me, args, turn_of(me, begin + item / pieces, outputs));
    piece.load(args, item % pieces);
    piece.store(to + item / pieces * Output::STRIDE, item % pieces, typename Output::Way(0));
  }
}

// Waits until the puts so far have left staging. If the transport can tell its peers apart, this is
// a wait like any other, which gives up on one that is dead. Done by one block.
DEVICE void wait_for_puts(const Rank& me) {
  sync_block();  // one thread has posted them, and others watch them
  if constexpr (transport::TRACKS_PEERS) {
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
template <class Output>
RARE void post_in_rounds(const Rank& me, const CombineSend& args, int posting) {
  const u64 room = room_for_outputs(me);
  u64 used = room;
  ROLLED
  for (int peer = 0; peer < WORLD; ++peer) {
    auto delivery = Delivery<COMBINE>::of(me, peer);
    if (sync_block_or(!delivery.is_due)) continue;
    Message& message = delivery.message;
    const u64 begin = staging(me, me.regions.staged_outputs, message.epoch) - me.heap;
    if (message.bytes > 0 && message.source + message.bytes > begin + room) {
      if (used + message.bytes > room) {
        wait_for_puts(me);
        used = 0;
      }
      message.source = begin + used, used += message.bytes;
      stage_outputs_for<Output>(me, args, peer, me.heap + message.source);
      release_fence();  // the NIC reads what this block has written
    }
    delivery.post_by_block(0, posting);
  }
}

template <class Output>
DEVICE void combine_post(const Rank& me, const LoneCombineSend& args) {
  begin_posting();
  const CombineSend& send = args.send;
  if (offers_outputs(me, send)) return;  // the relay's kernel posts them
  const bool fits = fits_staging(me, send.plan, send.mode);
  const bool stays = post_passes<COMBINE>(me, args.posters.posting, streams(send), fits);
  if constexpr (MAY_OVERFLOW) {
    if (__builtin_expect(!fits, 0) && stays && block() == 0)
      post_in_rounds<Output>(me, send, args.posters.posting);
  }
}

DEVICE void combine_relay_post(const Rank& me, const CombineRelay& args) {
  begin_posting();
  // Outputs that have overflowed went with the send, which had y.
  const bool fits = fits_staging(me, args.plan, args.mode);
  post_passes<COMBINE>(me, args.posters.posting, args.head_rows > 0, fits);
}

}  // namespace ll_ep
