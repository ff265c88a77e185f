// Rows that are their own flags.
//
// A polled row goes to memory in which every word is BLANK, with no fence after it. Its receiver
// looks until no word is. So it crosses the link once, and only aligned words of 4 bytes have to
// arrive whole, in any order. sync/small_calls.h keeps such memory ready.
//
// A payload may hold any bits. So a word that is BLANK travels as ESCAPE, and so does ESCAPE
// itself. Its wave first stores the whole piece at the row's ordinary place, and fences.
#pragma once

#include "platform/data.h"
#include "platform/wave.h"
#include "rows/packet.h"

namespace ll_ep {

// The two largest integers, so one comparison finds both. They are NaN in every format that has it.
static_assert(BLANK == 0x7fffffff && ESCAPE == BLANK - 1);

template <int BYTES>
DEVICE int largest_word(const Packet<BYTES>& packet) {
  int largest = packet.word[0];
  UNROLLED
  for (const u32 word : packet.word) largest = greater(largest, int(word));
  return largest;
}

// The ways to send a wave's piece of a row. A kernel has one of them, which is made from the call's
// shift: the distance from a row's ordinary place to its blank one, or 0 if the call is counted.
//
// send() is given two functions. largest() returns this lane's largest word. store(words) passes
// each packet and its ordinary place to words.store(). All lanes of a wave send together.
struct Counted {
  static constexpr bool MAY_POLL = false;

  DEVICE Counted(u32 = 0) {}

  template <class Largest, class Store>
  DEVICE void send(Largest, Store store) const {
    store(*this);
  }

  template <bool STREAMING = true, int BYTES>
  DEVICE void store(u8* to, const Packet<BYTES>& packet) const {
    packet.template store<STREAMING>(to);
  }
};

struct Polled {
  static constexpr bool MAY_POLL = true;
  u32 shift;

  DEVICE Polled(u32 shift) : shift(shift) {}

  template <class Largest, class Store>
  DEVICE void send(Largest largest, Store store) const {
    // A loop, so that the kernel has the stores only once.
    ROLLED
    for (Polled words = wave_or(largest() >= ESCAPE) ? 0 : shift;; words = *this) {
      store(words);
      if (__builtin_expect(words.shift == shift, 1)) break;
      sync_wave();
      release_fence();  // whoever sees an escape must see the true words of all lanes
    }
  }

  template <bool = true, int BYTES>
  DEVICE void store(u8* to, Packet<BYTES> packet) const {
    UNROLLED
    for (u32& word : packet.word) word = lesser(int(word), shift ? ESCAPE : BLANK);
    publish_words(to + shift, packet.word);
  }
};

// One thread's part in an attempt to read polled rows. It looks only for a few microseconds, and
// then goes on with what it has. Its block waits properly and tries again; see sync/late_rows.h.
//
// Packets are given as a function each(visit), which calls visit(address, packet) for every one.
struct Polls {
  static constexpr int PATIENCE = 32;
  bool is_first = true, is_last = false;  // of the attempts
  int looks_left = PATIENCE;

  DEVICE bool are_late() const { return looks_left < 0; }

  // The first look, which is in flight until complete().
  template <class Each>
  static DEVICE void begin(Each each) {
    each([](const u8* from, auto& packet) { poll_words(packet.word, from); });
  }

  // Returns whether the packets have landed. Those of a counted call, whose shift is 0, have.
  template <class Each>
  DEVICE bool complete(u32 shift, Each each) {
    if (shift == 0) return true;
    int largest;
    ROLLED
    for (;;) {
      largest = 0;
      each([&](const u8*, auto& packet) { largest = greater(largest, largest_word(packet)); });
      if (largest != BLANK || --looks_left < 0) break;
      each([](const u8* from, auto& packet) {
        if (largest_word(packet) == BLANK) poll_words(packet.word, from);
      });
    }
    if (__builtin_expect(largest < ESCAPE, 1)) return true;
    acquire_fence();  // the true words must be read after their escapes
    each([&](const u8* from, auto& packet) {
      if (largest_word(packet) == ESCAPE) poll_words(packet.word, from - shift);
    });
    return largest != BLANK;
  }

  // Both at once, for one packet.
  template <int BYTES>
  DEVICE bool load(Packet<BYTES>& packet, const u8* from, u32 shift) {
    const auto each = [&](auto visit) { visit(from, packet); };
    begin(each);
    return complete(shift, each);
  }
};

// Which terms of a token's sum are polled rows, with a bit for each.
struct PolledTerms {
  u32 shift = 0;
  u32 awaited = 0;
  u32 dropped = 0;  // these are awaited, but not added
};

}  // namespace ll_ep
