// The two halves of the call that opens a batch. To the paths it is a dispatch of no tokens.
#pragma once

#include "kernels/dispatch_receive.h"
#include "kernels/dispatch_send.h"
#include "routing/plan.h"
#include "routing/totals.h"
#include "sync/overlap.h"

namespace ll_ep {

// Done by one wave. A peer that is in another call finds a sound, empty manifest.
DEVICE void write_totals(const Rank& me, const TotalsSend& args, const Tally& tally, u8* head) {
  running_totals<LOCAL_EXPERTS>(at<u32>(head, manifest::STARTS), LOCAL_EXPERTS, 0,
                                [&](int expert) { return tally.rows[expert]; });
  ROLLED
  for (u32 word = lane(); 32 * word < me.max_tokens; word += WAVE) {
    for (int i = 0; i < Sorter::AUDIENCES; ++i) bitmap_in(head, 32 * word)[i] = {};
  }
  if (lane() != 0) return;
  *header_of(head) = CallIdentity::load(me, args.empty).header(me, args.empty, tally.tokens);
  *at<u32>(head, manifest::ROUNDS) = ceil_div(args.routes.tokens, me.max_tokens);
  if (POLLS) *small_header_of(head) = {};
  RemotePath::describe_node(head, {});
}

// A block takes one peer at a time.
DEVICE void dispatch_totals_send(const Rank& me, const TotalsSend& args) {
  SHARED DispatchTargets targets;
  SHARED Tally tally;
  if (HAS_PUT_PEERS) targets.packer.clear(args.empty);
  wait_for_earlier_kernels();

  if (block() == 0 && thread() == 0) {
    *at<float>(args.empty.plan, plan::GLOBAL_SCALE) = global_scale_of(args.empty);
  }
  wait_for_credit<Counted>(
      me, DISPATCH, targets.send, [](int) { return DispatchSize{0}; }, [](auto...) {});
  sync_block();
  if (!stays_after_wait()) return;
  const SendState& send = targets.send;
  ROLLED
  for (int peer = block(); peer < WORLD; peer += blocks()) {
    tally.count(args.routes, peer);
    if (wave() != 0) continue;
    send.if_open(me, peer, [&](auto path) {
      const ManifestTarget manifest = path.manifest_target(targets.packer, send.epoch, 0);
      write_totals(me, args, tally, manifest.head);
      if (lane() == 0) path.describe_dispatch(send.epoch, sizes_tag(0, 0), manifest, {});
    });
  }
  end_pass(me, DISPATCH, LAST_PASS);
  signal_arrival(me, DISPATCH, send, blocks());
}

// Runs as one block.
DEVICE void dispatch_totals_receive(const Rank& me, const TotalsReceive& args) {
  SHARED ArrivedManifests arrived;
  SHARED u32 firsts[LOCAL_EXPERTS + 1];
  begin_overlap(args.overlaps);

  if (!wait_for_step(me, arrived)) return;
  Manifests manifests(arrived);
  take_totals(me, manifests, args.signature);
  find_expert_starts(me, manifests, args.expert_alignment, firsts);
  record_first_rows(me, args.plan, manifests, firsts);
  record_counts(me, args.plan, args.first_load, manifests, firsts);
  if (wave() == 0) record_needed_rounds(me, args.plan, manifests);
  if (is_recording_wave()) record_call(me, args.plan, manifests, report_refusals(me, manifests));
  return_credit(me, DISPATCH);
  end_overlap(args.overlaps);
}

}  // namespace ll_ep
