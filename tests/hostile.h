// A transport that takes every liberty of NVSHMEM's memory model, between ranks that are threads.
//
// - Nothing moves until somebody polls or calls quiet, and then in random order.
// - Only a fence orders operations, and only those from one rank to one peer.
// - A put reads its source when it moves, in parts.
// - A put that has arrived stays invisible until its target confirms a signal.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <random>
#include <vector>

#include "platform/device.h"

namespace ll_ep::transport {

struct Operation {
  u8 *sender, *target;  // their heaps
  u64 fences;           // that the sender had issued
  u8* to;
  const u8* from;  // null for a signal
  u64 bytes_or_value;
};

struct Landed {
  u8* to;
  std::vector<u8> bytes;
};

struct Network {
  std::mutex lock;
  std::mt19937_64 random{1};
  std::vector<Operation> flying;
  std::map<u8*, u64> fences;
  std::map<u8*, std::vector<Landed>> invisible;  // by target

  bool may_move(const Operation& op) const {
    return std::none_of(flying.begin(), flying.end(), [&](const Operation& other) {
      return other.sender == op.sender && other.target == op.target && other.fences < op.fences;
    });
  }

  // Moves one operation, of `sender` if there is one. Signals overtake puts wherever they may.
  bool move_one(const u8* sender) {
    std::shuffle(flying.begin(), flying.end(), random);
    std::stable_partition(flying.begin(), flying.end(), [](auto& op) { return !op.from; });
    const auto op = std::find_if(flying.begin(), flying.end(), [&](const Operation& op) {
      return (!sender || op.sender == sender) && may_move(op);
    });
    if (op == flying.end()) return false;
    if (op->from) {
      invisible[op->target].push_back({op->to, {op->from, op->from + op->bytes_or_value}});
    } else {
      store_flag((u64*)op->to, op->bytes_or_value);
    }
    flying.erase(op);
    return true;
  }

  void issue(const Rank& me, const Peer& peer, void* to, const u8* from, u64 bytes_or_value) {
    u8* remote = peer.heap + ((u8*)to - me.heap);
    flying.push_back({me.heap, peer.heap, fences[me.heap], remote, from, bytes_or_value});
  }
};

static Network network;
using Guard = std::lock_guard<std::mutex>;

inline void put(const Rank& me, const Peer& peer, u8* to, const u8* from, u64 bytes) {
  Guard guard(network.lock);
  const u64 cut = network.random() % bytes;
  network.issue(me, peer, to, from, cut);
  network.issue(me, peer, to + cut, from + cut, bytes - cut);
}

inline void signal(const Rank& me, const Peer& peer, u64* word, u64 value) {
  Guard guard(network.lock);
  network.issue(me, peer, word, nullptr, value);
}

inline void fence(const Rank& me) {
  Guard guard(network.lock);
  ++network.fences[me.heap];
}

inline void quiet(const Rank& me) {
  Guard guard(network.lock);
  while (network.move_one(me.heap)) continue;
}

inline bool confirm(u64* word, u64) {
  Guard guard(network.lock);
  for (auto& [target, landed] : network.invisible) {
    if (u64((u8*)word - target) >= heap::STAGED_TAGS.offset) continue;
    for (const Landed& put : landed) std::copy(put.bytes.begin(), put.bytes.end(), put.to);
    landed.clear();
  }
  return true;
}

inline void progress(const Rank&) {
  Guard guard(network.lock);
  network.move_one(nullptr);
}

}  // namespace ll_ep::transport
