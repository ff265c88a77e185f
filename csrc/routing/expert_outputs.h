// What a combine's receive knows of each peer: whether it has delivered, and where its outputs are.
#pragma once

#include "heap.h"
#include "paths/path.h"
#include "routing/combine_mode.h"
#include "routing/manifest.h"
#include "routing/placement.h"
#include "sync/arrivals.h"
#include "sync/failures.h"
#include "sync/small_calls.h"
#include "testing/mirror.h"

namespace ll_ep {

enum PeerState : u8 {
  DELIVERED,
  MASKED,     // its experts contribute nothing
  MISSING,    // tokens that chose its experts are NaN
  UNTRUSTED,  // it may have written over anybody's outputs, so all tokens are NaN
};

// A lost peer can still write the combines that it had credit for. Until those slots come round
// again, it writes only where its own outputs belong.
DEVICE PeerState state_of_lost(const Rank& me, int peer, u32 epoch) {
  const u64 lost = load_flag(at<u64>(me.heap, heap::LOST, peer));
  if (MASKING) return lost & LEFT_BEHIND ? UNTRUSTED : MASKED;
  return lost != 0 && epoch - u32(lost) >= SLOTS ? UNTRUSTED : MISSING;
}

DEVICE PeerState state_of_arrived(u32 tag, u32 own_tag) {
  if (are_unlike(tag, own_tag)) return UNTRUSTED;
  return combine_tag::WITHHELD.in(tag) == NOT_WITHHELD ? DELIVERED : MISSING;
}

DEVICE u32 own_tag_of(const CombineReceive& args) {
  return tag_of(args.mode, *at<u32>(args.plan, plan::SERIAL), NOT_WITHHELD);
}

// Tells the host why a peer whose combine has arrived did not deliver.
DEVICE void report_undelivered(const Rank& me, const CombineReceive& args, int peer, u32 tag) {
  const Field field = differing_field(tag, own_tag_of(args));
  const bool differs = field != NO_FIELD;
  const bool was_needed = size_in(*at<u32>(args.plan, plan::SENT_TAGS, peer), BY_TOKEN) > 0;
  if (!differs && (!was_needed || peer == me.index)) return;
  report(me, differs ? status::MISMATCHED : status::WITHHELD, peer,
         differs ? field : combine_tag::WITHHELD.in(tag));
}

// Where the outputs from each peer are, in shared memory.
struct ExpertOutputs {
  RecvState recv;
  PeerState states[WORLD];
  u32 shifts[POLLS ? WORLD : 1];  // 0 unless the peer has delivered polled rows

  // Returns whether all tokens are to be NaN, as far as this thread knows. A barrier and
  // stays_after_wait() must follow.
  template <class Way>
  DEVICE bool wait(const Rank& me, const CombineReceive& args, bool awaits_own_send) {
    const u32 own_tag = own_tag_of(args), plan_is_poisoned = *at<u32>(args.plan, plan::POISONED);
    const bool has_own_rows = *at<u32>(args.plan, plan::FIRST_PLACES, 0, me.index) != ABSENT;
    const u32 withheld = combine_tag::WITHHELD.pack(has_own_rows ? NOT_WITHHELD : DISPATCH_MISSED);
    bool poisoned = false;
    const auto note = [&](int peer, u32 epoch, u32 tag, PeerState state) {
      states[peer] = state;
      poisoned |= plan_is_poisoned || state == UNTRUSTED;
      if (!Way::MAY_POLL) return;
      shifts[peer] = state == DELIVERED && is_polled(tag) ? polled_shift(me, COMBINE, epoch) : 0;
    };
    wait_for_arrivals(
        me, COMBINE, recv,
        [&](int peer, u32 epoch, u32 tag) {
          note(peer, epoch, tag, state_of_arrived(tag, own_tag));
        },
        [&](int peer, u32 epoch) { note(peer, epoch, ABSENT, state_of_lost(me, peer, epoch)); },
        awaits_own_send ? ABSENT : own_tag | withheld);
    return poisoned;
  }

  // Every rank sees the same tags, and so all know whether all have blanked. Done by one wave of
  // every receive.
  DEVICE void promise_next_call(const Rank& me, u32 lines) const {
    bool has_not = false;
    for (int peer = lane(); lines && peer < WORLD; peer += WAVE) {
      has_not |= states[peer] != DELIVERED || !is_small_combine(recv.tags[peer]);
    }
    if (wave_or(has_not)) lines = 0;
    if (lane() == 0) BlankLines::promise(me, COMBINE, recv.epoch, lines);
  }

  DEVICE void report_faults(const Rank& me, const CombineReceive& args) const {
    each_watched_peer([&](int peer) {
      const u32 tag = recv.tags[peer];
      if (states[peer] != DELIVERED && tag != ABSENT) report_undelivered(me, args, peer, tag);
    });
  }

  DEVICE bool is_in_place(const Rank& me, int peer) const {
    return states[peer] == DELIVERED && input_in(recv.tags[peer]) &&
           shares_memory(me, peer, recv.peers[peer]);
  }

  template <class Sum>
  DEVICE const u8* row(const Rank& me, const CombineMode& mode, Address address, int token) const {
    const int peer = rank_in(address), place = place_in(address);
    if (!is_in_place(me, peer)) {
      return combine_inbox(me, me.heap, peer, recv.epoch) + place * Sum::stride_in(mode);
    }
    const u64 row = mode.by_rank ? index_at(me, peer) * me.max_tokens + token
                                 : input_row_numbers(me, me.heap, peer, recv.epoch)[place];
    const u64 input = offset_in(me.regions.inputs, input_in(recv.tags[peer]) - 1);
    return recv.peers[peer].heap + input + row * ROW_BYTES;
  }
};

}  // namespace ll_ep
