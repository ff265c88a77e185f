// The first step of a dispatch's receive on the relay route. It waits for the other nodes' puts at
// their relays, and copies this rank's manifests and the signals from there. So it needs nothing of
// a relay but its heap. The rows stay where they are.
//
// The receive could read the manifests at the relays too. But all its blocks would poll across the
// link, and each row would take four trips over it in place of one.
#pragma once

#include "heap.h"
#include "paths/path.h"
#include "platform/grid.h"
#include "routing/manifest.h"
#include "routing/nodes.h"
#include "routing/received.h"
#include "rows/bytes.h"
#include "sync/handover.h"
#include "sync/signals.h"
#include "sync/wait.h"

namespace ll_ep {

// The dispatches that lie at this node's relays, in shared memory.
struct RelayedPuts {
  u32 epoch;
  bool arrived[WORLD];
  u64 signals[WORLD];
  u8* messages[WORLD];

  // Waits for so many `chunks` from those of the sources on other nodes for which is_wanted(source)
  // holds. The call has `ahead` others before it that have not been received. A barrier must
  // follow.
  template <class IsWanted>
  DEVICE void wait(const Rank& me, u32 ahead, u32 chunks, bool once_flushed, IsWanted is_wanted) {
    const auto current = [&] { return epoch_of(me, DISPATCH, RECEIVE) + ahead; };
    const auto is_ready = [&](int source) {
      const u32 call_epoch = current();
      if (source == me.index) epoch = call_epoch;
      arrived[source] = false;
      if (node_of(source) == node_of(me.index) || !is_wanted(source)) return true;
      const RelayPath path = {{me, source}};
      u8* message = path.relayed_message(me.peers, call_epoch);
      const u64 signal = path.relayed_signals(once_flushed).of(call_epoch);
      if ((landed_chunks(signal, call_epoch) < chunks) | is_lost(me, source)) return false;
      acquire_fence();  // makes the put visible, by way of the next barrier
      arrived[source] = true, signals[source] = signal, messages[source] = message;
      return true;
    };
    const auto awaits = [&](int source) {
      return RelayPath{{me, source}}.awaited_rank(DISPATCH, current());
    };
    const auto drops = [&](int source, bool expired) {
      if (expired && !is_lost(me, source)) give_up_on(me, DISPATCH, source, awaits(source));
      return is_lost(me, source);
    };
    wait_for_peers(me, is_ready, drops, NeverLeaves{}, awaits);
  }
};

// Returns the manifest's tag. Done by one wave.
DEVICE u32 copy_manifest(const Rank& me, u8* message, u8* to) {
  // Only the first head has the same place in every shape. Its header tells the receive the rest.
  const bool is_foreign = has_other_shape(me, message);
  u8* head = head_in_message(me, message, is_foreign ? 0 : index_in_node(me.index));
  const u32 first_place = header_of(head)->first_place;
  const u32 node_place = node_header_of(head)->node_place;
  const u32 tag = is_foreign ? sizes_tag(0, 0) : node_header_of(head)->tag;
  copy_bytes(to, head, me.entries.offset, lane(), WAVE);
  const u32* entries =
      entries_in_message(me, message, node_of(me.index)) + (first_place - node_place);
  for (u32 i = lane(); i < size_in(tag, BY_ENTRY); i += WAVE) *at(to, me.entries, i) = entries[i];
  return tag;
}

// A wave takes one source. The receive starts after this kernel, so the arrivals need no fence, and
// nothing can close their counters meanwhile.
DEVICE void dispatch_fetch(const Rank& me, const DispatchFetch& args) {
  SHARED RelayedPuts puts;
  begin_kernel();
  wait_for_earlier_kernels();

  puts.wait(me, 0, args.streams ? 1 : CHUNKS, args.flushes, [](int) { return true; });
  sync_block();
  let_next_kernel_start();
  ROLLED
  for (int source = block() * waves() + wave(); source < WORLD; source += blocks() * waves()) {
    if (!puts.arrived[source]) continue;
    const KnownCredits credits(me, DISPATCH, source);
    u8* manifest = manifest_from(me, me.heap, source, puts.epoch);
    const u32 tag = copy_manifest(me, puts.messages[source], manifest);
    if (lane() != 0) continue;
    const u64 arrival = arrival_word(count_after(puts.epoch), tag);
    store_flag(arrival_counter(me.heap, DISPATCH, source, puts.epoch), arrival);
    store_flag(signal_word(me.heap, DISPATCH, source, puts.epoch), puts.signals[source]);
    credits.take(puts.signals[source]);
  }
}

}  // namespace ll_ep
