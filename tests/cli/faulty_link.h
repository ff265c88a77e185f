// Takes the place of transport/copy.h, which becomes sound.h, and spoils the puts of one direction
// of one link. FAULTY_LINK is "FAULT FROM TO". Large puts begin with rows, and small ones may
// hold only a manifest, which "overtakes" alone spoils.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define put_with_signal sound_put
#include "transport/sound.h"
#undef put_with_signal

namespace ll_ep::transport {

inline void put_with_signal(const Rank& me, const Peer& peer, u8* to, const u8* from, u64 bytes,
                            Signal signal) {
  constexpr u64 LARGE = 4096, HEAD = 64;
  char fault[16] = "";
  int source = -1, target = 0;
  sscanf(getenv("FAULTY_LINK"), "%15s %d %d", fault, &source, &target);
  const bool is_spared = bytes < (strcmp(fault, "overtakes") ? LARGE : 2 * HEAD);
  if (me.index != source || peer.heap != me.peers[target].heap || is_spared) {
    return sound_put(me, peer, to, from, bytes, signal);
  }
  if (!strcmp(fault, "loses")) return;
  if (!strcmp(fault, "crawls")) usleep(bytes / 16);
  u8* head = peer.heap + (to - me.heap);
  const bool is_late = !strcmp(fault, "reorders") || !strcmp(fault, "overtakes");
  if (!is_late) memcpy(head, from, HEAD);
  if (!strcmp(fault, "flips")) head[0] ^= 8;
  sound_put(me, peer, to + HEAD, from + HEAD, bytes - HEAD, signal);
  if (is_late) usleep(20000), memcpy(head, from, HEAD);
}

}  // namespace ll_ep::transport
