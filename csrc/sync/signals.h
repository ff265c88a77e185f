// The word that announces a put. Besides the call's tag it brings the sender's credits, so a plain
// round trip needs no messages for those.
#pragma once

#include "sync/counters.h"

namespace ll_ep {

// How many calls of each kind have been received, as a signal of one of the kinds names them.
struct Credits {
  u32 same_kind, other_kind;
};

DEVICE Kind other_than(Kind kind) { return Kind(1 - kind); }

// Each slot has a word, which a signal takes to a new value by adding the difference. Two calls'
// signals to one word are always separated by the peer's credit, so they cannot overtake each
// other.
DEVICE u64* signal_word(u8* heap, Kind kind, int source, u32 epoch) {
  return at<u64>(heap, heap::SIGNALS, kind, source, slot_of(epoch));
}

// Where a dispatch is announced to a relay.
DEVICE u64* relay_signal_word(u8* heap, int source, u32 epoch) {
  return at<u64>(heap, heap::RELAY_SIGNALS, source, slot_of(epoch));
}

// Where the relay repeats that, if it has to flush first.
DEVICE u64* flushed_signal_word(u8* heap, int source, u32 epoch) {
  return at<u64>(heap, heap::FLUSHED_SIGNALS, source, slot_of(epoch));
}

// The sender's record of what that word holds, once its last signal has arrived.
DEVICE u64* sent_signal_word(const Rank& me, Kind kind, int recipient, u32 epoch) {
  return at<u64>(me.heap, heap::SENT_SIGNALS, kind, recipient, slot_of(epoch));
}

DEVICE u32 wrapped(BitField field, u32 value) { return field.pack(value) & field.mask(); }
DEVICE u32 lap_bits(u32 epoch) { return wrapped(put_signal::LAP, epoch / SLOTS + 1); }

DEVICE u64 signal_for(u32 epoch, u32 tag, Credits credits) {
  return arrival_word(lap_bits(epoch) | wrapped(put_signal::SAME_KIND, credits.same_kind) |
                          wrapped(put_signal::OTHER_KIND, credits.other_kind),
                      tag);
}

DEVICE bool announces(u64 signal, u32 epoch) {
  return (count_in(signal) & put_signal::LAP.mask()) == lap_bits(epoch);
}

// A message may come in several chunks, which land in any order. The first one's signal announces
// the call, and sets a bit for each later chunk, which that one's signal takes away. One that comes
// too soon borrows only from higher bits. So once the call is announced, the bits are right.
DEVICE u32 missing_in(u64 signal) { return put_signal::MISSING.in(count_in(signal)); }

// Once so many of its chunks have been `signalled`.
DEVICE u64 with_missing(u64 signal, u32 signalled, u32 chunks) {
  const u32 missing = low_bits(chunks - 1) & ~low_bits(signalled - 1);
  const u64 others = signal & ~arrival_word(put_signal::MISSING.mask());
  return others | arrival_word(put_signal::MISSING.pack(missing));
}

// How many have landed without a gap. CHUNKS stands for all, however few the message has.
DEVICE u32 landed_chunks(u64 signal, u32 epoch) {
  return announces(signal, epoch) ? 1 + lowest_bit(missing_in(signal) | 1u << (CHUNKS - 1)) : 0;
}

DEVICE bool has_landed(u64 signal, u32 epoch) { return landed_chunks(signal, epoch) == CHUNKS; }

DEVICE u64 no_signal_for(u32 epoch) { return arrival_word(lap_bits(epoch - SLOTS)); }

// See paths/relay.h.
DEVICE bool parity_of(u64 signal) { return put_signal::PARITY.in(count_in(signal)); }
DEVICE u64 with_parity(u64 signal, bool parity) {
  return signal | arrival_word(put_signal::PARITY.pack(parity));
}

// What this rank knows of a peer's credits, for a signal of one kind to add to. They are loaded
// first, so that other work can go on meanwhile.
class KnownCredits {
 public:
  DEVICE KnownCredits(const Rank& me, Kind kind, int peer)
      : same(credit_words(me.heap, kind, peer)),
        other(credit_words(me.heap, other_than(kind), peer)),
        known_same(load_flag(same)),
        known_other(load_flag(other)) {}

  DEVICE void take(u64 signal) const {
    take(same, known_same, put_signal::SAME_KIND, signal);
    take(other, known_other, put_signal::OTHER_KIND, signal);
  }

 private:
  u64 *same, *other;
  u64 known_same, known_other;

  // A peer has received at most SLOTS calls more than this rank knows, so any other number is old
  // news. If another kernel changes the word meanwhile, the credit is dropped and can be asked for.
  static DEVICE void take(u64* word, u64 known, BitField field, u64 signal) {
    const u32 gain = field.in(wrapped(field, field.in(count_in(signal)) - u32(known)));
    if (gain - 1 < SLOTS) replace_flag(word, known, u32(known + gain));
  }
};

}  // namespace ll_ep
