// The handshake of a send: it waits for credit, stores, and signals the arrival.
#pragma once

#include "paths/path.h"
#include "sync/counters.h"
#include "sync/failures.h"
#include "sync/small_calls.h"
#include "sync/wait.h"

namespace ll_ep {

// A block's view of a send, in shared memory.
struct SendState {
  u32 epoch;
  u32 combines;       // that this rank had received when a combine's send began
  u32 shift;          // from its rows' ordinary places, or 0 unless the call is polled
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

// Whether a peer that is not lost has received the call that last used this one's slot.
DEVICE bool has_credit(const Rank& me, Kind kind, int index, const Peer& peer, u32 epoch) {
  const CreditWords credits(credit_words(me.heap, kind, index));
  const auto has_received = [&](auto path) { return path.has_received(kind, credits, epoch - 1); };
  return !is_lost(me, index) && with_path(me, index, peer, has_received);
}

// Returns once each peer that this thread watches has given credit or is lost, or the block has
// left. Credit is nearly always there, so this stays out of the kernels' way.
RARE void await_credits(const Rank& me, Kind kind) {
  const auto is_ready = [&](int peer) {
    return has_credit(me, kind, peer, me.peers[peer], epoch_of(me, kind, SEND));
  };
  const auto drops = [&](int peer, bool expired) {
    return rule_out_credit(me, kind, peer, expired);
  };
  wait_as_grid(me, kind, is_ready, drops);
}

// A polled call arrives ahead of its rows and with no fence, as soon as its first block has all the
// credit. The other blocks then have it too, so a receive that has seen the arrival waits for
// nothing that is itself waiting.
DEVICE void signal_ahead(const Rank& me, Kind kind, const SendState& send, u32 epoch,
                         bool is_polled) {
  sync_watchers();
  each_watched_peer([&](int peer) {
    if (!is_polled || send.peers[peer].path == NO_PATH) return;
    MappedPath{me, peer, send.peers[peer].heap}.signal_ahead(kind, epoch);
  });
}

// Waits for the peers' credit. look_up(peer) loads what the call has for a peer, whose
// small_lines() are those that a small call covers. Unless the peer is lost, opened(peer, path,
// epoch, is_polled, looked_up) follows. A barrier and stays_after_wait() must come next.
template <class Way, class LookUp, class Opened>
DEVICE void wait_for_credit(const Rank& me, Kind kind, SendState& send, LookUp look_up,
                            Opened opened) {
  const bool is_first_block = block() == 0;
  u32 epoch = 0, shift = 0;
  const auto opens = [&](int index) {
    // All loads come first, so that they are in flight together.
    Peer peer;
    copy_peer(peer, me.peers[index]);
    const u32 dispatches = epoch_of(me, DISPATCH, RECEIVE);
    const u32 combines = epoch_of(me, COMBINE, RECEIVE);
    epoch = epoch_of(me, kind, SEND);
    const BlankLines blank = Way::MAY_POLL ? BlankLines::load(me, kind) : BlankLines{};
    const auto looked_up = look_up(index);
    const bool is_open = has_credit(me, kind, index, peer, epoch);
    shift = blank.shift_for(me, kind, epoch, looked_up.small_lines());
    if (index == 0) send.epoch = epoch, send.shift = shift;
    if (index == 0 && kind == COMBINE) send.combines = combines;
    send.peers[index].heap = peer.heap, send.peers[index].path = is_open ? peer.path : NO_PATH;
    if (!is_open) return false;
    acquire_fence();  // the block's stores must not overtake the peer's reads of the slot
    with_path(me, index, peer, [&](auto path) {
      if (is_first_block) path.attach_credit(DISPATCH, dispatches);
      if (is_first_block) path.attach_credit(COMBINE, combines);
      opened(index, path, epoch, shift != 0, looked_up);
    });
    return true;
  };
  ROLLED
  for (bool has_waited = false;; has_waited = true) {
    bool is_due = false;
    each_watched_peer([&](int peer) {
      if (!has_waited || send.peers[peer].path == NO_PATH) is_due |= !opens(peer);
    });
    if (__builtin_expect(!is_due, 1) || has_waited) break;
    await_credits(me, kind);
  }
  if (Way::MAY_POLL && is_first_block) signal_ahead(me, kind, send, epoch, shift != 0);
}

// A rank's own receive needs no fence if it runs after the send has ended. Otherwise a fence for
// this GPU will do. That is quicker than the peers', so another wave does it.
DEVICE void signal_own_arrival(const Rank& me, Kind kind, const SendState& send, u32 share) {
  if (send.peers[me.index].path == NO_PATH) return;
  if (is_whole_call()) device_release_fence();
  add_to_flag(arrival_counter(me.heap, kind, me.index, send.epoch), arrival_word(share));
}

// Ends a send. Only the first `senders` blocks have stored anything, and signal unless they have.
template <class Way = Counted>
DEVICE void signal_arrival(const Rank& me, Kind kind, const SendState& send, int senders) {
  const u32 progress = share_of(blocks());
  sync_block();
  const u32 share = block() < senders && !(Way::MAY_POLL && send.shift) ? share_of(senders) : 0;
  each_watched_peer([&](int peer) {
    if (peer == 0) add_to_flag(progress_counter(me.heap, kind, SEND), progress);
    if (share == 0 || peer == me.index) return;
    send.if_open(me, peer, [&](auto path) { path.signal_arrival(kind, send.epoch, share); });
  });
  if (share > 0 && is_bookkeeping_thread()) signal_own_arrival(me, kind, send, share);
}

}  // namespace ll_ep
