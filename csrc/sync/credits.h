// The handshake of a send: it waits for credit, stores, and signals the arrival.
#pragma once

#include "paths/path.h"
#include "sync/counters.h"
#include "sync/failures.h"
#include "sync/wait.h"

namespace ll_ep {

// A block's view of a send, in shared memory.
struct SendState {
  u32 epoch;
  u32 combines;       // that this rank had received when a combine's send began
  Peer peers[WORLD];  // those that are lost have NO_PATH

  // Calls visit(path), unless the peer is lost.
  template <class Visit>
  DEVICE void if_open(const Rank& me, int index, Visit visit) const {
    Peer peer;
    copy_peer(peer, peers[index]);
    if (peer.path != NO_PATH) with_path(me, index, peer, visit);
  }

  // All lanes of a wave ask together.
  DEVICE bool has_lost_any() const {
    bool lost = false;
    for (int peer = lane(); peer < WORLD; peer += WAVE) lost |= peers[peer].path == NO_PATH;
    return wave_or(lost);
  }
};

// Whether a peer is to be sent nothing. If it has expired, this sees to that.
RARE bool rule_out_credit(const Rank& me, Kind kind, int peer, bool expired) {
  const bool lost = is_lost(me, peer);
  if (!lost && !expired) return false;
  if (!lost) give_up_on(me, kind, peer, peer);
  if (!is_whole_call()) close_arrivals(me, kind, peer);
  return true;
}

// Waits until each peer has received the call that last used this one's slot, and then calls
// opened(peer, path, epoch). A barrier and stays_after_wait() must follow.
template <class Opened>
DEVICE void wait_for_credit(const Rank& me, Kind kind, SendState& send, Opened opened) {
  const bool is_first_block = block() == 0;
  const auto is_ready = [&](int index) {
    // All loads come first, so that they are in flight together.
    Peer peer;
    copy_peer(peer, me.peers[index]);
    const CreditWords credits(credit_words(me.heap, kind, index));
    const u32 dispatches = epoch_of(me, DISPATCH, RECEIVE);
    const u32 combines = epoch_of(me, COMBINE, RECEIVE);
    const u32 epoch = epoch_of(me, kind, SEND);
    const auto has_credit = [&](auto path) { return path.has_received(kind, credits, epoch - 1); };
    if (is_lost(me, index) || !with_path(me, index, peer, has_credit)) return false;
    acquire_fence();  // the block's stores must not overtake the peer's reads of the slot
    with_path(me, index, peer, [&](auto path) {
      if (is_first_block) path.attach_credit(DISPATCH, dispatches);
      if (is_first_block) path.attach_credit(COMBINE, combines);
      opened(index, path, epoch);
    });
    if (index == 0) send.epoch = epoch;
    if (index == 0 && kind == COMBINE) send.combines = combines;
    copy_peer(send.peers[index], peer);
    return true;
  };
  const auto drops = [&](int index, bool expired) {
    if (!rule_out_credit(me, kind, index, expired)) return false;
    if (index == 0) send.epoch = epoch_of(me, kind, SEND);
    if (index == 0 && kind == COMBINE) send.combines = epoch_of(me, COMBINE, RECEIVE);
    send.peers[index].path = NO_PATH;
    return true;
  };
  wait_as_grid(me, kind, is_ready, drops);
}

// A rank's own receive needs no fence if it runs after the send has ended, or reads nothing of it.
// Otherwise a fence for this GPU will do. That is quicker than the peers', so another wave does it.
DEVICE void signal_own_arrival(const Rank& me, Kind kind, const SendState& send, u32 share) {
  if (send.peers[me.index].path == NO_PATH) return;
  if (kind == DISPATCH && is_whole_call()) device_release_fence();
  add_to_flag(arrival_counter(me.heap, kind, me.index, send.epoch), arrival_word(share));
}

// Ends a send. Only the first `senders` blocks have stored anything, and signal.
DEVICE void signal_arrival(const Rank& me, Kind kind, const SendState& send, int senders) {
  const u32 progress = share_of(blocks()), share = block() < senders ? share_of(senders) : 0;
  sync_block();
  each_watched_peer([&](int peer) {
    if (peer == 0) add_to_flag(progress_counter(me.heap, kind, SEND), progress);
    if (share == 0 || peer == me.index) return;
    send.if_open(me, peer, [&](auto path) { path.signal_arrival(kind, send.epoch, share); });
  });
  if (share > 0 && is_bookkeeping_thread()) signal_own_arrival(me, kind, send, share);
}

}  // namespace ll_ep
