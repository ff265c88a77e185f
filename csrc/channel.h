// The handshake that dispatch and combine share: epochs, slots, arrivals and acknowledgements.
#pragma once

namespace ll_ep {

// Every block of a kernel adds its share to a counter, and the shares of any grid add up to CALL.
// They are even, which leaves the lowest bit for CLOSED.
constexpr u32 CLOSED = 1;
constexpr u32 ABSENT = ~0u;  // in place of the tag of a peer that is lost

DEVICE u32 share_of(int blocks) { return block() == 0 ? EPOCH_TICKS - 2 * (blocks - 1) : 2; }

enum Half { SEND, RECEIVE };

// A block reads this before it adds its own share, so it never sees the next epoch.
DEVICE u32 epoch_of(const Rank& me, Kind kind, Half half) {
  return load_flag(at<u64>(me.heap, heap::PROGRESS, kind, half)) / EPOCH_TICKS;
}

// The tag describes the call. It lies beside the count so that one load fetches both.
struct Arrival {
  u32 count, tag;
};

DEVICE u32 count_after(u32 epoch) { return (epoch / 2 + 1) * EPOCH_TICKS; }

// Loading both slots lets the loads start before the epoch is known.
struct SlotPair {
  u64 even, odd;

  DEVICE SlotPair(const u64* words) : even(load_flag(words)), odd(load_flag(words + 1)) {}
  DEVICE u64 of(u32 epoch) const { return epoch % 2 ? odd : even; }
};

// Only kernels of the same kind close a counter, and those never run together. So all blocks of a
// receive agree on whether a peer has arrived, however close to the deadline it comes.
DEVICE void close_arrivals(const Rank& me, Kind kind, int peer) {
  for (int slot = 0; slot < 2; ++slot) {
    set_flag_bits(at<u32>(me.heap, heap::ARRIVED, kind, peer, slot), CLOSED);
  }
}

// What is known of the calls that a peer has received. A mapped peer mentions them with each of
// its sends, which is soon enough unless two calls are outstanding; then its own counter is read.
// An unmapped peer signals at the end of each receive.
struct Credits {
  SlotPair told;

  DEVICE Credits(const Rank& me, Kind kind, int peer)
      : told(at<u64>(me.heap, heap::CREDITS, kind, peer)) {}

  DEVICE bool cover(const Peer& remote, Kind kind, u32 calls) const {
    const auto enough = [&](u32 received) { return int(received - calls) >= 0; };
    if (!is_mapped(remote)) return enough(told.of(calls - 1));
    return enough(told.even) ||
           enough(load_flag(at<u64>(remote.heap, heap::PROGRESS, kind, RECEIVE)) / EPOCH_TICKS);
  }
};

// A block's view of a send, in shared memory.
struct SendState {
  u32 epoch;
  u8* heaps[WORLD];  // null unless the peer is mapped and may be written to
  bool staged[WORLD];
};

// Waits until each peer has read what this rank last wrote to the slot. Stores depend on the
// outcome and are never speculated, so they need no fence. A barrier must follow.
template <class Opened>
DEVICE void wait_for_credit(const Rank& me, Kind kind, SendState& send, Opened opened) {
  wait_for_peers(me, [&](int peer, bool expired) {
    const Peer remote = me.peers[peer];
    const Credits credits(me, kind, peer);
    const u32 received[] = {epoch_of(me, DISPATCH, RECEIVE), epoch_of(me, COMBINE, RECEIVE)};
    const u32 epoch = epoch_of(me, kind, SEND);
    const bool lost = is_lost(me, peer);
    const bool open = !lost && credits.cover(remote, kind, epoch - 1);
    if (!open) {
      if (!lost && !expired) return false;
      if (!lost) give_up_on(me, kind, peer, received[COMBINE]);
      close_arrivals(me, kind, peer);
    }
    if (peer == 0) send.epoch = epoch;
    send.heaps[peer] = open && is_mapped(remote) ? remote.heap : nullptr;
    send.staged[peer] = open && !is_mapped(remote);
    UNROLLED
    for (int told = DISPATCH; told <= COMBINE; ++told) {
      if (block() != 0 || !open || !is_mapped(remote)) break;
      store_flag(at<u64>(remote.heap, heap::CREDITS, told, me.index), u64(received[told]));
    }
    opened(peer, epoch);
    return true;
  });
}

DEVICE Arrival* arrival_at(u8* peer_heap, const Rank& me, Kind kind, u32 epoch) {
  return at<Arrival>(peer_heap, heap::ARRIVED, kind, me.index, epoch % 2);
}

DEVICE void set_tag(u8* peer_heap, const Rank& me, Kind kind, u32 epoch, u32 tag) {
  store_flag(&arrival_at(peer_heap, me, kind, epoch)->tag, tag);
}

// Ends a send. The first `senders` blocks publish their stores to the mapped peers.
DEVICE void signal_arrival(const Rank& me, Kind kind, const SendState& send, int senders) {
  sync_block();
  each_watched_peer([&](int peer) {
    u64* progress = at<u64>(me.heap, heap::PROGRESS, kind, SEND);
    if (peer == 0) add_to_flag(progress, u64(share_of(blocks())));
    if (block() >= senders) return;
    u8* peer_heap = send.heaps[peer];
    release_fence();  // covers the whole block's stores, by way of the barrier
    if (peer_heap) {
      add_to_flag(&arrival_at(peer_heap, me, kind, send.epoch)->count, share_of(senders));
    }
  });
}

// A NIC's writes are not atomic with the GPU's, so an unmapped peer signals a word of its own.
// The first block carries it over to the counter: confirming may take a trip through the NIC.
DEVICE void collect_signal(const Rank& me, Kind kind, int peer) {
  const u32 epoch = epoch_of(me, kind, RECEIVE);
  u64* signal = at<u64>(me.heap, heap::SIGNALS, kind, peer, epoch % 2);
  const u64 word = load_flag(signal);
  if (u32(word) != count_after(epoch) || !transport::confirm(signal, word)) return;
  Arrival* arrival = at<Arrival>(me.heap, heap::ARRIVED, kind, peer, epoch % 2);
  store_flag(&arrival->tag, u32(word >> 32));
  release_fence();
  replace_flag(&arrival->count, count_after(epoch) - EPOCH_TICKS, count_after(epoch));
}

// A block's view of a receive, in shared memory.
struct RecvState {
  u32 epoch;
  u32 tags[WORLD];
  Peer peers[WORLD];
};

// Waits until each peer has delivered or is lost. A barrier must follow.
template <class Settled>
DEVICE void wait_for_arrivals(const Rank& me, Kind kind, RecvState& recv, Settled settled) {
  wait_for_peers(me, [&](int peer, bool expired) {
    const Peer remote = me.peers[peer];
    if (!is_mapped(remote) && block() == 0) collect_signal(me, kind, peer);
    const u32 epoch = epoch_of(me, kind, RECEIVE);
    const u64 word = SlotPair(at<u64>(me.heap, heap::ARRIVED, kind, peer)).of(epoch);
    const u32 count = word;
    const bool arrived = count == count_after(epoch);
    if (!arrived && !(count & CLOSED)) {
      const bool lost = is_lost(me, peer);
      if (!lost && !expired) return false;
      u32* counter = at<u32>(me.heap, heap::ARRIVED, kind, peer, epoch % 2);
      if (!replace_flag(counter, count, count | CLOSED)) return false;
      if (!lost) give_up_on(me, kind, peer, epoch_of(me, COMBINE, RECEIVE));
      close_arrivals(me, kind, peer);
    }
    // A peer that was unmasked after it had missed calls is out of step, so it is masked again.
    if (DEEP_EP && MASKING && !arrived && !is_lost(me, peer)) give_up_on(me, kind, peer, 0);
    acquire_fence();
    const u32 tag = arrived ? word >> 32 : ABSENT;
    if (peer == 0) recv.epoch = epoch;
    recv.tags[peer] = tag;
    recv.peers[peer] = {remote.heap, remote.pe,
                        remote.mapped};  // whole, it goes through AMD's scratch
    settled(peer, epoch, tag);
    return true;
  });
}

// Ends a receive: once all blocks have been here, the slot is free. Every load from it has fed a
// store before the barrier, so it is complete, and no fence has to wait for those stores.
DEVICE void return_credit(const Rank& me, Kind kind, const RecvState& recv) {
  sync_block();
  if (wave() != waves() - 1) return;
  const u64 share = share_of(blocks());
  u64* progress = at<u64>(me.heap, heap::PROGRESS, kind, RECEIVE);
  if constexpr (!HAS_PUT_PEERS) {
    if (lane() == 0) add_to_flag(progress, share);
  } else if (wave_or(lane() == 0 && (fetch_add_flag(progress, share) + share) % EPOCH_TICKS == 0)) {
    u64* consumed = at<u64>(me.heap, heap::CREDITS, kind, me.index, recv.epoch % 2);
    for (int peer = lane(); peer < WORLD; peer += WAVE) {
      if (recv.tags[peer] == ABSENT || recv.peers[peer].mapped) continue;
      transport::signal(me, recv.peers[peer], consumed, recv.epoch + 1);
    }
  }
}

// Reports that a peer made this call with other arguments.
DEVICE void report_mismatch(const Rank& me, Field field, int peer) {
  u64* reported = at<u64>(me.status, status::MISMATCHED, peer);
  if (load_flag(reported) == 0) store_flag(reported, u64(field));
  alert_host(me);
}

}  // namespace ll_ep
