// The terms of one token's sum: the row and the weight of each of its choices.
#pragma once

#include "platform/wave.h"
#include "routing/expert_outputs.h"
#include "routing/own_outputs.h"
#include "routing/placement.h"
#include "rows/polled.h"
#include "rows/tree.h"

namespace ll_ep {

template <class Sum, OwnOutputs OWN>
struct Terms {
  static constexpr bool MAY_BE_JOINT = RELAYS && Sum::TAKES_SUMS;
  WaveArray<Address, TOP_K> addresses, node_addresses;
  WaveArray<float, TOP_K> weights;
  WaveArray<u32, TOP_K> keys;  // in the tree
  WaveArray<Address, TOP_K> unrevised;
  bool were_revised_too_late;

  // Choices that are given again may be dropped or weighted anew, unless their outputs are part of
  // a sum already. They cannot name another expert.
  DEVICE Address revise(Address address, i64 id, float weight, Route dispatched) {
    const bool is_same = id == dispatched.target;
    const bool has_same_weight = bits_of(weight) == bits_of(dispatched.weight);
    if (Sum::TAKES_SUMS && address >= 0 && !(is_same & has_same_weight)) {
      were_revised_too_late = true;
      return MISROUTED;
    }
    return id < 0 ? UNROUTED : is_same ? address : MISROUTED;
  }

  DEVICE void load(const Rank& me, const CombineReceive& args, int token) {
    addresses.each([&](int k, Address& address) {
      const u32 choice = token * TOP_K + k;
      const Addresses* both = at(args.plan, me.plan.addresses, choice);
      const Route* dispatched = at(args.plan, me.plan.choices, choice);
      const float* weight = args.weights ? args.weights + choice : &dispatched->weight;
      const bool summed = args.mode.listing == BY_TOKEN;
      const Address* listed = summed ? &both->by_token : &both->by_entry;
      address = *listed;
      if (MAY_BE_JOINT)
        node_addresses.mine[k / WAVE] = *at(args.plan, me.plan.node_addresses, choice);
      if (Sum::IS_TREE) {
        const bool is_ranks = Sum::TAKES_SUMS || summed;
        keys.mine[k / WAVE] = is_ranks ? rank_in(address) : key_of_choice(dispatched->target, k);
      }
      weights.mine[k / WAVE] = summed ? 1.0f : *weight;
      if (REVISES_IDS) unrevised.mine[k / WAVE] = address;
      if (REVISES_IDS) address = revise(address, args.ids[choice], *weight, *dispatched);
      if (OWN == OWN_IN_Y) prefetch((const u8*)at(args.plan, me.plan.own_rows, choice));
    });
  }

  // Only its arrival tells whether another node has sent one sum for a token, or each rank's.
  DEVICE void take_node_sums(const ExpertOutputs& outputs) {
    addresses.each([&](int k, Address& address) {
      if (address < 0 || outputs.states[rank_in(address)] != DELIVERED) return;
      if (!is_joint(outputs.recv.tags[rank_in(address)])) return;
      address = node_addresses.mine[k / WAVE];
      keys.mine[k / WAVE] = rank_in(address);
    });
  }

  // A rank's or a node's sum for a token counts once, at its first choice there.
  DEVICE void drop_repeats() {
    const WaveArray<Address, TOP_K> all = addresses;
    UNROLLED
    for (int earlier = 0; earlier < TOP_K - 1; ++earlier) {
      const Address taken = all[earlier];
      addresses.each([&](int k, Address& address) {
        if (k > earlier && address == taken && taken >= 0) address = UNROUTED;
      });
    }
  }

  // The row of each term, or null for none. A term that cannot be had gets any row and a NaN
  // weight, so that the sum cannot pass for right.
  DEVICE auto locate(const Rank& me, const CombineReceive& args, const ExpertOutputs& outputs,
                     int token, bool poisoned) {
    if (MAY_BE_JOINT) take_node_sums(outputs);
    if (args.mode.listing == BY_TOKEN) drop_repeats();
    WaveArray<const u8*, TOP_K> rows;
    addresses.each([&](int k, Address address) {
      const PeerState state = address < 0 ? MASKED : outputs.states[rank_in(address)];
      if (poisoned || address == MISROUTED || state == MISSING) {
        rows.mine[k / WAVE] = combine_inbox(me, me.heap, 0, 0);
        weights.mine[k / WAVE] = float_of(MAGNITUDE);
      } else if (state != MASKED) {
        rows.mine[k / WAVE] = OWN != OWN_SENT && rank_in(address) == me.index
                                  ? own_output(me, args, token, k)
                                  : outputs.row<Sum>(me, args.mode, address, token);
      }
    });
    return rows;
  }

  // Moves the rows that are polled to their places. One whose choice has been dropped is awaited
  // all the same, or it could land on a later call.
  DEVICE PolledTerms locate_polled(const Rank& me, const CombineReceive& args,
                                   const ExpertOutputs& outputs,
                                   WaveArray<const u8*, TOP_K>& rows) {
    static_assert(OWN == OWN_SENT);
    WaveArray<u32, TOP_K> shifts;
    addresses.each([&](int k, Address address) {
      const Address sent = REVISES_IDS ? unrevised.mine[k / WAVE] : address;
      const u32 shift = shifts.mine[k / WAVE] = sent < 0 ? 0 : outputs.shifts[rank_in(sent)];
      if (shift == 0) return;
      if (sent != address) rows.mine[k / WAVE] = outputs.row<Sum>(me, args.mode, sent, 0);
      if (sent != address && address == UNROUTED) weights.mine[k / WAVE] = 0;
      rows.mine[k / WAVE] += shift;
    });
    const u32 awaited = shifts.where([](u32 shift) { return shift != 0; });
    const u32 dropped = REVISES_IDS ? addresses.where([](Address each) { return each < 0; }) : 0;
    return {polled_shift(me, COMBINE, outputs.recv.epoch), awaited, dropped & awaited};
  }
};

}  // namespace ll_ep
