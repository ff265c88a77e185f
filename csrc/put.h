// The put path. A send leaves what is meant for unmapped peers in staging, and one of these kernels
// follows it, a block for each peer. The send has already waited for the peers' slots.
#pragma once

namespace ll_ep {

struct Put {
  Rank me;
  u8* plan;
  int tokens;
};

constexpr u64 round_to_16(u64 bytes) { return (bytes + 15) / 16 * 16; }

// Calls put_all(peer, link, epoch), which returns the tag, for this block's peers and signals them.
template <class PutAll>
DEVICE void deliver(const Rank& me, Kind kind, PutAll put_all) {
  await_earlier_kernels();
  const u32 epoch = epoch_of(me, kind, SEND) - 1;
  for (int peer = block(); peer < WORLD; peer += blocks()) {
    const Peer link = me.peers[peer];
    if (link.mapped) continue;
    // A kernel on another stream may lose the peer meanwhile. Losing is final, so a wave that
    // skipped its puts implies a signal that is skipped too.
    const bool lost = wave_or(is_lost(me, peer));
    const u64 tag = lost ? 0 : put_all(peer, link, epoch);
    sync_block();  // a fence orders only puts that its thread knows to have been issued
    if (thread() != 0 || is_lost(me, peer)) continue;
    transport::fence(me);
    transport::signal(me, link, at<u64>(me.heap, heap::SIGNALS, kind, me.index, epoch % 2),
                      tag << 32 | count_after(epoch));
  }
}

DEVICE bool is_bound_for(u8* plan, int token, int peer) {
  u32 bound = 0;
  for (int k = lane(); k < TOP_K; k += WAVE) {
    bound |= rank_in(*at<Address>(plan, plan::ADDRESSES, token * TOP_K + k)) == peer;
  }
  return wave_or(bound);
}

DEVICE void dispatch_put(const Put& p) {
  const Rank& me = p.me;
  deliver(me, DISPATCH, [&](int peer, const Peer& link, u32 epoch) {
    const u32 tag = *at<u32>(me.heap, heap::STAGED_TAGS, peer);
    const u64 stride = format_in(tag) == FP8 ? FP8_STRIDE : ROW_STRIDE;
    u8* inbox = at(me.heap, heap::INBOX, epoch % 2, me.index);
    const u8* staged = at(me.heap, heap::STAGED_TOKENS);
    for (int token = wave(); token < p.tokens; token += WAVES) {
      if (!is_bound_for(p.plan, token, peer)) continue;
      transport::put(me, link, inbox + token * stride, staged + token * stride, stride);
    }
    if (wave() == WAVES - 1 && entries_in(tag) > 0) {
      constexpr Region ENTRIES = manifest::ENTRIES;
      transport::put(me, link, at(me.heap, heap::MANIFESTS, epoch % 2, me.index),
                     at(me.heap, heap::STAGED_MANIFESTS, peer),
                     round_to_16(ENTRIES.offset + entries_in(tag) * ENTRIES.stride0));
    }
    return tag;
  });
}

// A peer's answers are consecutive at both ends, so they travel in a few large messages.
DEVICE void combine_put(const Put& p) {
  constexpr u32 LEAST_ROWS = ceil_div(256 * 1024, ROW_STRIDE);
  const Rank& me = p.me;
  deliver(me, COMBINE, [&](int peer, const Peer& link, u32 epoch) {
    const u32 first = *at<u32>(p.plan, plan::SOURCE_STARTS, peer);
    const u32 rows = *at<u32>(p.plan, plan::SOURCE_STARTS, peer + 1) - first;
    const u32 per_wave = greater<u32>(LEAST_ROWS, ceil_div(rows, WAVES));
    if (const u32 begin = wave() * per_wave; begin < rows) {
      const Address answer = at<PlannedRow>(p.plan, plan::ROWS, first + begin)->answer;
      transport::put(me, link, returns_of(me.heap, me, epoch, place_in(answer)),
                     at(me.heap, heap::STAGED_RETURNS, first + begin),
                     u64(lesser(per_wave, rows - begin)) * ROW_STRIDE);
    }
    return *at<u32>(p.plan, plan::SERIAL);
  });
}

// Runs before a send refills staging. Waiting here, not after the puts, frees the GPU while they
// fly.
DEVICE void drain(const Rank& me) {
  await_earlier_kernels();
  if (block() == 0 && thread() == 0) transport::quiet(me);
}

}  // namespace ll_ep
