// The put path. A send leaves what is meant for each unmapped peer in one stretch of staging. One
// kernel runs before it to make staging ready, and another after it to put and signal.
#pragma once

namespace ll_ep {

struct Prepare {
  Rank me;
  Routes routes;  // of a dispatch; otherwise without tokens
};

// Waiting for the last puts here, not right after them, leaves the GPU free while they fly.
DEVICE void prepare_staging(const Prepare& p) {
  SHARED Sorter sorter;
  wait_for_earlier_kernels();
  for (int peer = block(); p.routes.tokens > 0 && peer < WORLD; peer += blocks()) {
    if (p.me.peers[peer].mapped) continue;
    sorter.clear();
    sorter.count(p.routes, peer, 0, 0, 0);
    sorter.write_bound_tokens(at<TokenBitmap>(p.me.heap, heap::STAGED_BOUND, peer));
    sync_block();
  }
  if (block() == 0 && thread() == 0) transport::quiet(p.me);
}

// One stretch of bytes for one peer. `to` names the destination by this rank's own heap.
struct Message {
  u8* to;
  const u8* from;
  u64 bytes;
};

// A NIC takes a message whole, from any wave. Where a put is really a copy, all waves share it.
DEVICE void put_message(const Rank& me, const Peer& remote, int peer, const Message& message) {
  const u64 units = (message.bytes + 15) / 16,
            share = remote.heap ? ceil_div(units, waves()) : units;
  const u64 first = (wave() + peer) % waves() * share;
  if (first >= units) return;
  if (first == 0 && lane() == 0) {
    add_to_flag(at<u64>(me.heap, heap::PUTS, 0), 1ull);
    add_to_flag(at<u64>(me.heap, heap::PUTS, 1), 16 * units);
  }
  transport::put(me, remote, message.to + 16 * first, message.from + 16 * first,
                 16 * lesser(share, units - first));
}

// Calls put_all(peer, link, epoch) for this block's peers, fences once, and signals tag_of(peer).
// The send has waited for the peers' slots already.
template <class PutAll, class TagOf>
DEVICE void deliver(const Rank& me, Kind kind, PutAll put_all, TagOf tag_of) {
  const u32 epoch = epoch_of(me, kind, SEND) - 1;
  // A kernel on another stream may lose a peer meanwhile. Losing is final, so a wave that skipped
  // its puts implies a signal that is skipped too.
  for (int peer = block(); peer < WORLD; peer += blocks()) {
    const Peer remote = me.peers[peer];
    if (!remote.mapped && !wave_or(is_lost(me, peer))) put_all(peer, remote, epoch);
  }
  sync_block();  // a fence orders only what its thread knows to have been issued
  if (thread() == 0) transport::fence(me);
  sync_block();
  for (int peer = block() + thread() * blocks(); peer < WORLD; peer += grid_threads()) {
    const Peer remote = me.peers[peer];
    if (remote.mapped || is_lost(me, peer)) continue;
    transport::signal(me, remote, at<u64>(me.heap, heap::SIGNALS, kind, me.index, epoch % 2),
                      u64(tag_of(peer)) << 32 | count_after(epoch));
  }
}

struct DispatchPut {
  Rank me;
  u64 stride;
};

DEVICE void dispatch_put(const DispatchPut& p) {
  const Rank& me = p.me;
  wait_for_earlier_kernels();
  const auto tag_of = [&](int peer) { return *at<u32>(me.heap, heap::STAGED_TAGS, peer); };
  const auto put_all = [&](int peer, const Peer& remote, u32 epoch) {
    const u32 tokens = size_in(tag_of(peer), BY_TOKEN);
    u8* manifest = staging(me, heap::STAGED_MANIFESTS, peer);
    const u8* end = at(manifest, manifest::ENTRIES, size_in(tag_of(peer), BY_ENTRY));
    put_message(me, remote, peer,
                {at(me.heap, heap::DISPATCH_INBOX, epoch % 2, me.index),
                 staging(me, heap::STAGED_TOKENS, peer), tokens * p.stride});
    put_message(me, remote, peer,
                {at(me.heap, heap::MANIFESTS, epoch % 2, me.index), manifest, u64(end - manifest)});
  };
  deliver(me, DISPATCH, put_all, tag_of);
}

DEVICE void combine_put(const CombineSend& p) {
  const Rank& me = p.me;
  wait_for_earlier_kernels();
  const auto put_all = [&](int peer, const Peer& remote, u32 epoch) {
    const u32* starts = at<u32>(p.plan, plan::STARTS, p.mode.listing, peer);
    const u64 first = *at<u32>(p.plan, plan::FIRST_PLACES, peer), stride = p.mode.stride();
    put_message(me, remote, peer,
                {combine_inbox_of(me.heap, me.index, epoch) + first * stride,
                 staging(me, heap::STAGED_OUTPUTS, peer), (starts[1] - starts[0]) * stride});
  };
  deliver(me, COMBINE, put_all, [&](int) { return p.mode.tag(*at<u32>(p.plan, plan::SERIAL)); });
}

}  // namespace ll_ep
