// The manifests that a dispatch has received. End to end, they list every row of the result.
#pragma once

namespace ll_ep {

// A row of the result as the plan records it for combine.
struct alignas(8) PlannedRow {
  u32 row;
  Address answer;  // the token's rank, and the row's index among those from that rank
};

// Only DeepEP's interface takes the shape with each call. Otherwise set-up has compared it.
DEVICE bool has_other_shape(u8* manifest) {
  return DEEP_EP && *at<u32>(manifest, manifest::SIGNATURE, OF_SHAPE) != SHAPE_DIGEST;
}

// In shared memory.
struct Manifests {
  RecvState recv;
  u32 starts[2][WORLD + 1];  // of each source in the list of all entries, and of all tokens

  // Includes a barrier.
  DEVICE void await(const Rank& me) {
    wait_for_arrivals(me, DISPATCH, recv, [&](int peer, u32 epoch, u32 tag) {
      if (tag != ABSENT && has_other_shape(at(me.heap, heap::MANIFESTS, epoch % 2, peer))) {
        recv.tags[peer] = sizes_tag(0, 0);  // its entries would lead anywhere
      }
    });
    WORLD > WAVE ? sync_block() : sync_wave();
    if (wave() == waves() - 1) {
      UNROLLED
      for (int listing = BY_ENTRY; listing <= BY_TOKEN; ++listing) {
        running_totals<WORLD>(starts[listing], WORLD, 0, [&](int i) { return size(i, listing); });
      }
    }
    sync_block();
  }

  DEVICE u32 size(int source, int listing) const { return size_in(recv.tags[source], listing); }

  DEVICE u8* manifest_of(const Rank& me, int source) const {
    return at(me.heap, heap::MANIFESTS, recv.epoch % 2, source);
  }

  DEVICE TokenBitmap bound(const Rank& me, int source, int token) const {
    if (size(source, BY_TOKEN) == 0) return {};
    return *at<TokenBitmap>(manifest_of(me, source), manifest::BOUND, token / 32);
  }

  // Rows from an unmapped peer are packed; the others lie at their token's index.
  DEVICE const u8* inbox_row(const Rank& me, int source, int token, u64 stride) const {
    const u32 index = is_mapped(recv.peers[source]) ? token : bound(me, source, token).index(token);
    return at(me.heap, heap::DISPATCH_INBOX, recv.epoch % 2, source) + index * stride;
  }

  DEVICE u32 first_entry(const Rank& me, int source, int expert) const {
    return *at<u32>(manifest_of(me, source), manifest::STARTS, expert);
  }

  DEVICE u32 rows_for(const Rank& me, int source, int expert) const {
    if (size(source, BY_ENTRY) == 0) return 0;
    return first_entry(me, source, expert + 1) - first_entry(me, source, expert);
  }

  // A wave asks these two together.
  DEVICE int source_of(u32 entry) const {
    u32 passed = 0;
    for (int first = 0; first < WORLD; first += WAVE) {
      passed += first + lane() < WORLD && starts[BY_ENTRY][first + lane() + 1] <= entry;
    }
    return wave_sum(passed);
  }

  DEVICE u32 rows_before(const Rank& me, int source, int expert) const {
    u32 rows = 0;
    for (int first = 0; first < WORLD; first += WAVE) {
      if (first + lane() < source) rows += rows_for(me, first + lane(), expert);
    }
    return wave_sum(rows);
  }
};

}  // namespace ll_ep
