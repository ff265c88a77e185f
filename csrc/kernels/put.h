// The kernels of the put path. One runs before a send, to make staging ready. Another runs after
// it, to put what the send has staged and to signal.
#pragma once

#include "heap.h"
#include "paths/put.h"
#include "platform/grid.h"
#include "routing/combine_mode.h"
#include "routing/manifest.h"
#include "routing/sorter.h"
#include "sync/counters.h"
#include "sync/failures.h"
#include "sync/handover.h"
#include "transport/transport.h"

namespace ll_ep {

// These kernels wait for no peer, so the next one may start at once.
DEVICE void begin_put_kernel() {
  begin_kernel();
  wait_for_earlier_kernels();
  let_next_kernel_start();
}

// Finds which tokens go to each peer, since their rows are staged without gaps. It also waits for
// the last puts. Doing that here, not right after them, leaves the GPU free while they fly.
DEVICE void prepare_staging(const Rank& me, const Routes& routes) {
  SHARED Sorter sorter;
  begin_put_kernel();
  for (int peer = block(); routes.tokens > 0 && peer < WORLD; peer += blocks()) {
    if (me.peers[peer].path != PUT_PATH) continue;
    sorter.clear(routes);
    sorter.count(routes, peer, 0, 0, 0);
    sorter.write_bitmaps(me, routes, at<TokenBitmap>(me.heap, heap::STAGED_BITMAPS, peer));
    sync_block();
  }
  if (block() == 0 && thread() == 0) transport::quiet(me);
}

// One stretch of bytes for one peer. `to` names the destination by this rank's own heap.
struct Message {
  u8* to;
  const u8* from;
  u64 bytes;
};

// A NIC takes a message whole, from any wave. Where a put is really a copy, all waves share it.
DEVICE void put_message(const Rank& me, int peer, const Message& message) {
  const Peer& remote = me.peers[peer];
  const u64 units = (message.bytes + 15) / 16;
  const u64 share = remote.heap ? ceil_div(units, waves()) : units;
  const u64 first = (wave() + peer) % waves() * share;
  if (first >= units) return;
  if (first == 0 && lane() == 0) {
    add_to_flag(at<u64>(me.heap, heap::PUTS, 0), 1);
    add_to_flag(at<u64>(me.heap, heap::PUTS, 1), 16 * units);
  }
  transport::put(me, remote, message.to + 16 * first, message.from + 16 * first,
                 16 * lesser(share, units - first));
}

// Calls put_all(path, epoch) for this block's peers, fences once, and signals each of them.
// The send has waited for their credit already.
template <class PutAll>
DEVICE void deliver(const Rank& me, Kind kind, PutAll put_all) {
  begin_put_kernel();
  const u32 epoch = epoch_of(me, kind, SEND) - 1;
  // A kernel on another stream may lose a peer meanwhile. Losing is final, so if a wave has skipped
  // its puts, the signal is skipped too.
  const auto is_due = [&](int peer) {
    return me.peers[peer].path == PUT_PATH && !is_lost(me, peer);
  };
  for (int peer = block(); peer < WORLD; peer += blocks()) {
    if (!wave_or(!is_due(peer))) put_all(PutPath{me, peer}, epoch);
  }
  sync_block();  // a fence orders only what its thread knows to have been issued
  if (thread() == 0) transport::fence(me);
  sync_block();
  for (int peer = block() + thread() * blocks(); peer < WORLD; peer += grid_threads()) {
    if (!is_due(peer)) continue;
    // Where the signal is a plain store, PTX counts only a fence by the same thread as its release.
    if (thread() != 0 && me.peers[peer].heap) release_fence();
    const PutPath path{me, peer};
    path.notify(at<u64>(me.heap, heap::SIGNALS, kind, me.index, slot_of(epoch)),
                arrival_word(count_after(epoch), path.staged_tag(kind)));
  }
}

DEVICE void dispatch_put(const Rank& me, const DispatchPut& args) {
  deliver(me, DISPATCH, [&](const PutPath& path, u32 epoch) {
    const u32 tag = path.staged_tag(DISPATCH);
    u8* manifest = path.manifest_target(epoch);
    const u8* end = (u8*)at(manifest, me.entries, size_in(tag, BY_ENTRY));
    put_message(me, path.peer,
                {me.heap + dispatch_inbox_offset(me, me.index, epoch),
                 staging(me, me.regions.staged_tokens, path.peer),
                 u64(size_in(tag, BY_TOKEN)) * args.token_stride});
    put_message(me, path.peer,
                {manifest_from(me, me.heap, me.index, epoch), manifest, u64(end - manifest)});
  });
}

DEVICE void combine_put(const Rank& me, const CombineSend& args) {
  deliver(me, COMBINE, [&](const PutPath& path, u32 epoch) {
    if (args.failed) return;
    const u32* starts = at<u32>(args.plan, plan::STARTS, args.mode.listing, path.peer);
    const u64 first = *at<u32>(args.plan, plan::FIRST_PLACES, path.peer);
    const u64 stride = stride_of(args.mode);
    put_message(me, path.peer,
                {combine_inbox(me, me.heap, me.index, epoch) + first * stride,
                 path.outputs_target(epoch, 0), (starts[1] - starts[0]) * stride});
  });
}

}  // namespace ll_ep
