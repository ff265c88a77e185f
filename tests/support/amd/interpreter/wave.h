// The state of one wavefront.
#pragma once

#include <array>
#include <chrono>
#include <functional>

#include "pending_loads.h"
#include "shared_memory.h"

namespace cdna {

constexpr int LANES = 64;
using Lanes = std::array<u32, LANES>;

inline u32 signed_field(u32 word, u32 shift, u32 bits) {
  return bits ? i32(u32(i32(word) >> shift) << (32 - bits)) >> (32 - bits) : 0;
}

// In ticks of the GPU's wall clock, which has 100 MHz.
inline u64 now() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(10);
}

struct Wave {
  enum State { RUNNING, SLEEPING, AT_BARRIER, ENDED };

  int index;  // in its block
  SharedMemory* shared;
  u64 pc;
  State state = RUNNING;
  u64 slept_at = 0;
  bool scc = false;
  std::array<u32, V0> scalars;
  std::vector<Lanes> vectors;
  std::array<std::vector<u8>, LANES> scratch;
  PendingLoads pending;

  u32& word(int number, int lane) {
    return number >= V0 ? vectors[number - V0][lane] : scalars[number];
  }

  u64 read(const Operand& from, int lane = 0) {
    if (from.words > 1) return word(from.first, lane) | u64(word(from.first + 1, lane)) << 32;
    u64 value = from.words ? word(from.first, lane) : from.constant;
    if (from.field_bits) value = value >> from.field_shift & ((1u << from.field_bits) - 1);
    return (value & ~(u64(from.absolute) << from.sign_bit)) ^ u64(from.negated) << from.sign_bit;
  }

  void write(const Operand& to, u64 value, int lane = 0) {
    if (to.field_bits) value = (value & ((1u << to.field_bits) - 1)) << to.field_shift;
    word(to.first, lane) = value;
    if (to.words > 1) word(to.first + 1, lane) = value >> 32;
  }

  u64 exec() { return read({EXEC, 2}); }

  template <class Visit>
  void each_active_lane(Visit visit) {
    for (u64 rest = exec(); rest; rest &= rest - 1) visit(std::countr_zero(rest));
  }
};

// What an instruction does. An empty one stands for an instruction that is unknown.
using Action = std::function<void(Wave&)>;

template <class Function>
using Table = std::map<string, Function*>;

template <class Function>
Function* find(const Table<Function>& table, const string& name) {
  return table.contains(name) ? table.at(name) : nullptr;
}

}  // namespace cdna
