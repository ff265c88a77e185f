// A transport that takes every liberty of NVSHMEM's memory model, between ranks that are threads.
//
// - Nothing moves until somebody polls or calls quiet, and then in random order.
// - An add follows the put that it came with, and overtakes everything else.
// - A plain write of a word overtakes even that put, as it may with relaxed ordering.
// - A put reads its source when it moves, in parts.
// - A get reads at one time, and delivers at another.
// - With HOSTILE_HIDES_PUTS set, a put that has arrived stays invisible until its target flushes.
// - A rank is dead once a test has set the first byte of its heap. Nothing reaches it any more.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <random>
#include <vector>

#include "platform/device.h"
#include "transport/signal.h"

namespace ll_ep::transport {

enum Step { SET_WORD, ADD_TO_WORD, READ_WORD, COPY_BYTES };

struct Operation {
  Step step;
  u8 *sender, *target;  // their heaps
  u64 call;             // shared by the parts of a put and their signal
  u8* to;
  const u8* from;
  u64 bytes_or_value;
};

inline bool is_dead(const Peer& peer) { return *(volatile u8*)peer.heap; }

struct Landed {
  u8* to;
  std::vector<u8> bytes;
};

struct Network {
  std::mutex lock;
  std::mt19937_64 random{1};
  std::vector<Operation> flying;
  std::map<u8*, std::vector<Landed>> invisible;  // by target
  const bool hides_puts = getenv("HOSTILE_HIDES_PUTS");
  u64 calls = 0;

  bool may_move(const Operation& op) const {
    const auto comes_first = [&](const Operation& other) {
      return other.call == op.call && other.step == COPY_BYTES;
    };
    return op.step != ADD_TO_WORD || std::none_of(flying.begin(), flying.end(), comes_first);
  }

  // Moves one operation, of `sender` if there is one.
  bool move_one(const u8* sender) {
    std::shuffle(flying.begin(), flying.end(), random);
    std::stable_partition(flying.begin(), flying.end(), [&](const Operation& op) {
      return (op.step == SET_WORD || op.step == ADD_TO_WORD) && op.target != op.sender;
    });
    const auto op = std::find_if(flying.begin(), flying.end(), [&](const Operation& op) {
      return (!sender || op.sender == sender) && may_move(op);
    });
    if (op == flying.end()) return false;
    if (op->step == READ_WORD) {
      op->step = SET_WORD, op->bytes_or_value = load_flag((const u64*)op->from);
      return true;
    }
    if (op->step == SET_WORD) {
      store_flag((u64*)op->to, op->bytes_or_value);
    } else if (op->step == ADD_TO_WORD) {
      add_to_flag((u64*)op->to, op->bytes_or_value);
    } else if (hides_puts) {
      invisible[op->target].push_back({op->to, {op->from, op->from + op->bytes_or_value}});
    } else {
      std::copy_n(op->from, op->bytes_or_value, op->to);
    }
    flying.erase(op);
    return true;
  }

  void issue(Step step, const Rank& me, const Peer& peer, void* to, const u8* from, u64 number) {
    u8* remote = peer.heap + ((u8*)to - me.heap);
    if (!is_dead(peer)) flying.push_back({step, me.heap, peer.heap, calls, remote, from, number});
  }
};

static Network network;
using Guard = std::lock_guard<std::mutex>;

inline void put_with_signal(const Rank& me, const Peer& peer, u8* to, const u8* from, u64 bytes,
                            Signal signal) {
  Guard guard(network.lock);
  ++network.calls;
  if (bytes > 0) {
    const u64 cut = network.random() % bytes;
    network.issue(COPY_BYTES, me, peer, to, from, cut);
    network.issue(COPY_BYTES, me, peer, to + cut, from + cut, bytes - cut);
  }
  network.issue(ADD_TO_WORD, me, peer, signal.word, nullptr, signal.amount);  // after the put
}

inline void set(const Rank& me, const Peer& peer, u64* word, u64 value) {
  Guard guard(network.lock);
  ++network.calls;
  network.issue(SET_WORD, me, peer, word, nullptr, value);
}

inline void get(const Rank& me, const Peer& peer, u64* to, const u64* word) {
  Guard guard(network.lock);
  if (is_dead(peer)) return;
  const u8* remote = peer.heap + ((const u8*)word - me.heap);
  network.flying.push_back({READ_WORD, me.heap, me.heap, ++network.calls, (u8*)to, remote, 0});
}

inline void quiet(const Rank& me) {
  Guard guard(network.lock);
  while (network.move_one(me.heap)) continue;
}

inline void flush(const Rank& me) {
  Guard guard(network.lock);
  for (const Landed& put : network.invisible[me.heap]) {
    std::copy(put.bytes.begin(), put.bytes.end(), put.to);
  }
  network.invisible[me.heap].clear();
}

inline void progress(const Rank&) {
  Guard guard(network.lock);
  network.move_one(nullptr);
}

}  // namespace ll_ep::transport
