// A polled dispatch sends its manifest like a row, ahead of its tokens. The sender writes it in
// shared memory, and each block of the receive fetches it to its own.
#pragma once

#include "heap.h"
#include "paths/targets.h"
#include "platform/wave.h"
#include "routing/manifest.h"
#include "rows/polled.h"
#include "sync/arrivals.h"
#include "sync/late_rows.h"
#include "sync/small_calls.h"

namespace ll_ep {

// In shared memory.
struct PolledManifest {
  // What one instruction moves always travels, so it can be awaited before the length is known.
  static constexpr u32 LEAST_BYTES = lesser(16 * WAVE, SMALL_MANIFEST_BYTES);
  static constexpr u32 HEADERS_END = manifest::SMALL_HEADER.offset + sizeof(SmallHeader);
  Packet<16> packets[SMALL_MANIFEST_BYTES / 16];

  DEVICE u8* head() { return (u8*)packets; }

  DEVICE u32 bytes() { return greater(small_header_of(head())->bytes, LEAST_BYTES); }

  // These three are for a sender's block. A barrier must come between them.
  DEVICE void clear() {
    ROLLED
    for (u32 i = thread(); 16 * i < sizeof packets; i += threads()) packets[i] = {};
  }

  DEVICE ManifestTarget target(const Rank& me) { return {head(), at(head(), me.entries)}; }

  DEVICE void send(u8* inbox, Polled way) {
    ROLLED
    for (u32 i = thread(), end = bytes(); 16 * (i - lane()) < end; i += threads()) {
      const Packet<16> packet = 16 * i < end ? packets[i] : Packet<16>{};
      way.send([&] { return largest_word(packet); },
               [&](Polled words) {
                 if (16 * i < end) words.store(inbox + 16 * i, packet);
               });
    }
  }

  // Done by one wave. Returns whether it has landed.
  DEVICE bool fetch(const u8* from, u32 shift, Polls& polls) {
    ROLLED
    for (u32 first = 0, end = greater(LEAST_BYTES, HEADERS_END); first < end; first += 16 * WAVE) {
      const u32 at = first + 16 * lane();
      bool has_landed = true;
      if (at < end) {
        Packet<16> packet;
        has_landed = polls.load(packet, from + at, shift);
        packets[at / 16] = packet;
      }
      if (wave_or(!has_landed)) return false;
      sync_wave();
      if (first + 16 * WAVE >= HEADERS_END) end = bytes();
    }
    return true;
  }
};

// Returns whether it has come. Done by one thread.
DEVICE bool copy_polled_header(const Rank& me, int source, u32 epoch) {
  const u32 shift = polled_shift(me, DISPATCH, epoch);
  u8* from = (u8*)header_of(me.heap + dispatch_inbox_offset(me, source, epoch) + shift);
  u8* to = (u8*)header_of(manifest_from(me, me.heap, source, epoch));
  u32 copied = 0;
  return wait_for_blocks(me, DISPATCH, [&] {
    Packet<4> word;
    if (Polls{}.load(word, from + copied, shift)) word.store<false>(to + copied), copied += 4;
    return copied == sizeof(ManifestHeader);
  });
}

// A block's view of where each source's dispatch lies, in shared memory.
struct Sources {
  static constexpr int COUNT = POLLS ? WORLD : 1;
  u32 shifts[COUNT];  // 0 unless it is polled
  u8* manifests[COUNT];
  const u8* rows[COUNT];
  PolledManifest fetched[COUNT];

  DEVICE void note(const Rank& me, int source, u32 epoch, bool is_polled) {
    const u32 shift = is_polled ? polled_shift(me, DISPATCH, epoch) : 0;
    shifts[source] = shift;
    manifests[source] =
        is_polled ? fetched[source].head() : manifest_from(me, me.heap, source, epoch);
    rows[source] = inbox(me, source, epoch) + shift + is_polled * SMALL_MANIFEST_BYTES;
  }

  // Replaces the polled sources' tags with their sizes. Includes barriers.
  DEVICE void fetch(const Rank& me, RecvState& recv) {
    Polls polls;
    ROLLED
    do {
      ROLLED
      for (int source = wave(); source < COUNT; source += waves()) {
        if (shifts[source] == 0) continue;
        const u8* from = rows[source] - SMALL_MANIFEST_BYTES;
        const bool has_landed = fetched[source].fetch(from, shifts[source], polls);
        if (lane() != 0 || !(has_landed || polls.is_last)) continue;
        recv.tags[source] = has_landed ? small_header_of(fetched[source].head())->sizes : ABSENT;
      }
    } while (tries_again(me, DISPATCH, recv, polls));
  }

  // Its lines are 0 unless the source's dispatch is small.
  DEVICE SmallHeader header(const RecvState& recv, int source) const {
    return recv.tags[source] == ABSENT ? SmallHeader{} : *small_header_of(manifests[source]);
  }

  // Done by each block of a small dispatch.
  DEVICE void blank_for_next_calls(const Rank& me, const RecvState& recv) const {
    const u32 shift = polled_shift(me, DISPATCH, recv.epoch + SLOTS);
    blank_areas<COUNT>([&](int source) { return inbox(me, source, recv.epoch) + shift; },
                       [&](int source) { return header(recv, source).lines; });
    finish_blanking();
  }

  // If all ranks' dispatches are small, all have blanked for this one's next. Returns the most
  // tokens on any rank then, and otherwise 0. Done by one wave.
  DEVICE u32 promise_next_call(const Rank& me, const RecvState& recv) const {
    u32 most = 0;
    for (int source = lane(); source < COUNT; source += WAVE) {
      const SmallHeader theirs = header(recv, source);
      most = greater(most, theirs.lines ? theirs.tokens : ABSENT);
    }
    most = wave_max(most);
    const u32 lines = most == ABSENT ? 0 : header(recv, me.index).lines;
    if (lane() == 0) BlankLines::promise(me, DISPATCH, recv.epoch, lines);
    return most == ABSENT ? 0 : most;
  }

 private:
  static DEVICE u8* inbox(const Rank& me, int source, u32 epoch) {
    return me.heap + dispatch_inbox_offset(me, source, epoch);
  }
};

}  // namespace ll_ep
