// Where the rows of one round of a batch lie in its result.
#pragma once

#include "routing/manifest.h"
#include "routing/received.h"
#include "routing/totals.h"

namespace ll_ep {

// One row of a round, whose token counts from the round's first. That of a dense result has no
// expert, and its index is among the source's tokens.
struct PlacedRow : Entry {
  u32 row;  // in the result
};

// A batch of one round needs no totals: its manifests tell all. Otherwise each round goes on where
// the one before has left off. All lanes of a wave ask together.
struct Places {
  const Rank& me;
  const RoundReceive& args;
  const Manifests& manifests;
  const u32* firsts;  // of each packed expert, if there are no totals

  // Whether no later round will run.
  DEVICE bool is_last() const {
    return args.is_last || args.round + 1 == *at<u32>(args.summary, plan::NEEDED_ROUNDS);
  }
  DEVICE bool is_dense() const { return signature::BY_RANK.in(args.signature); }
  DEVICE Listing listing() const { return is_dense() ? BY_TOKEN : BY_ENTRY; }
  DEVICE u32 count() const { return manifests.starts[listing()][WORLD]; }

  // Where this round's rows from a source begin. For source WORLD, where those of all rounds end.
  DEVICE u32 first_row(int line, int source) const {
    if (args.earlier) return *at<u32>(args.earlier, plan::NEXT_ROWS, line, source);
    if (line == TOKEN_LINE) return manifests.starts[BY_TOKEN][source];
    return firsts[line] + manifests.rows_before(me, source, line);
  }

  // Where a packed expert's padding ends.
  DEVICE u32 offset(int expert) const {
    return args.summary ? *at<u32>(args.summary, plan::OFFSETS, expert) : firsts[expert + 1];
  }

  // The rows that the whole batch takes.
  DEVICE u32 used() const {
    if (is_dense()) return first_row(TOKEN_LINE, WORLD);
    return experts_on(me.index) > 0 ? offset(experts_on(me.index) - 1) : 0;
  }

  DEVICE PlacedRow operator[](u32 listed) const {
    const int source = manifests.source_of(listed, listing());
    if (!is_dense()) return entry_of(source, listed);
    const u32 index = listed - manifests.starts[BY_TOKEN][source];
    const int token = manifests.token_at(me, source, index);
    return {{source, token, 0, index}, first_row(TOKEN_LINE, source) + index};
  }

  // In a packed batch with totals, each lane may also ask for a row of its own.
  DEVICE bool answers_lanes() const { return !is_dense() && args.earlier; }
  DEVICE PlacedRow entry_for_lane(u32 listed) const {
    int source = 0;
    while (manifests.starts[BY_ENTRY][source + 1] <= listed) ++source;
    return entry_of(source, listed);
  }

 private:
  DEVICE PlacedRow entry_of(int source, u32 listed) const {
    const Entry entry = manifests.entry_at(me, source, listed);
    const u32 place = manifests.place_of(me, entry);
    return {entry, first_row(entry.expert, source) + place};
  }
};

}  // namespace ll_ep
