// Ranks pair their dispatches by number. Each manifest also says what its call is, so that a rank
// which has skipped one cannot feed its tokens to another layer's experts unnoticed.
#pragma once

#include "routing/manifest.h"
#include "sync/failures.h"

namespace ll_ep {

DEVICE u32 name_of_plan(const u8* plan) { return u64(plan) / LINE_BYTES; }

DEVICE float global_scale_of(const DispatchSend& args) {
  return args.global_scale ? *args.global_scale : 1.0f;
}

// The parts of a header that come from memory. Load them early, and use them late.
struct CallIdentity {
  u32 tag, skips;

  static DEVICE CallIdentity load(const Rank& me, const DispatchSend& args) {
    return {args.origin ? *at<u32>(args.origin, plan::SERIAL) : args.tag,
            u32(load_flag(at<u64>(me.heap, heap::SKIPS)))};
  }

  DEVICE ManifestHeader header(const Rank& me, const DispatchSend& args, u32 first_place) const {
    return {first_place,
            args.signature,
            args.note,
            bits_of(global_scale_of(args)),
            me.shape_digest,
            tag,
            skips + args.steps_left,
            name_of_plan(args.plan)};
  }
};

// The note of an ordinary dispatch is each rank's own, and so is that of a batch without a bound.
DEVICE bool has_other_bound(const ManifestHeader& theirs, const ManifestHeader& own) {
  using namespace batch_note;
  const u32 compared = BOUNDED.mask() | (BOUNDED.in(own.note) ? TOKENS.mask() : 0);
  return signature::STEP.in(own.signature) != WHOLE_DISPATCH && (theirs.note ^ own.note) & compared;
}

DEVICE bool are_unlike(const ManifestHeader& theirs, const ManifestHeader& own) {
  return (theirs.signature ^ own.signature) | (theirs.global_scale ^ own.global_scale) |
         (theirs.shape_digest ^ own.shape_digest) | (theirs.tag ^ own.tag) |
         (theirs.position ^ own.position) | has_other_bound(theirs, own);
}

// The difference that best explains why two calls are unlike.
DEVICE Field differing_field(const ManifestHeader& theirs, const ManifestHeader& own) {
  using namespace signature;
  const u32 difference = theirs.signature ^ own.signature;
  if (signature::PURPOSE.in(difference)) return Field::PURPOSE;
  if (STEP.in(difference)) return METHOD;
  if (REPEATS.in(difference)) return ORIGIN;
  if (theirs.tag != own.tag) return REPEATS.in(own.signature) ? ORIGIN : TAG;
  if (has_other_bound(theirs, own)) return BOUND;
  if (theirs.shape_digest != own.shape_digest) return SHAPE;
  if (difference & (FORMAT.mask() | SCALES.mask())) return DISPATCH_QUANT;
  if (signature::OVERLAP.in(difference)) return Field::OVERLAP;
  if (difference) return LAYOUT;
  return theirs.global_scale != own.global_scale ? GLOBAL_SCALE : POSITION;
}

// A wrong option spoils one call. Ranks at different places would spoil all that follow.
DEVICE bool are_out_of_step(const ManifestHeader& theirs, const ManifestHeader& own) {
  const u32 difference = theirs.signature ^ own.signature;
  const bool has_tags = !signature::REPEATS.in(theirs.signature | own.signature);
  return signature::PURPOSE.in(difference) || theirs.position != own.position ||
         (has_tags && theirs.tag != own.tag);
}

// Tells the host what is wrong with a peer's call, or with this rank's own.
RARE void report_unlike(const Rank& me, int peer, u8* their_manifest, u8* own_manifest) {
  if (peer == me.index) return halt(me, peer, OUT_OF_TURN);
  const ManifestHeader &theirs = *header_of(their_manifest), &own = *header_of(own_manifest);
  const Field field = differing_field(theirs, own);
  if (are_out_of_step(theirs, own)) return halt(me, peer, OUT_OF_STEP + field);
  report(me, status::MISMATCHED, peer, field);
}

}  // namespace ll_ep
