// Each lane's loads, stores and atomics. Global memory is this process's own, and has no caches.
#pragma once

#include <atomic>
#include <cstring>

#include "vector.h"

namespace cdna::accesses {

// What moves between a lane and memory, as the end of an instruction's name gives it.
struct Item {
  int bytes;
  bool is_signed;

  explicit Item(const string& name) {
    static const std::map<string, int> BYTES = {
        {"byte", 1},    {"ubyte", 1},    {"sbyte", 1},    {"short", 2}, {"ushort", 2}, {"dword", 4},
        {"dwordx2", 8}, {"dwordx3", 12}, {"dwordx4", 16}, {"b8", 1},    {"u8", 1},     {"b16", 2},
        {"u16", 2},     {"b32", 4},      {"u32", 4},      {"b64", 8},   {"b96", 12},   {"b128", 16},
    };
    bytes = BYTES.at(name.substr(name.rfind('_') + 1));
    is_signed = name.ends_with("sbyte");
  }

  void load(Wave& wave, int lane, int first_register, const u8* from) const {
    u32 words[4] = {};
    copy(words, from);
    if (is_signed) words[0] = int8_t(words[0]);
    for (int i = 0; 4 * i < bytes; ++i) wave.word(first_register + i, lane) = words[i];
  }

  void store(Wave& wave, int lane, int first_register, u8* to) const {
    u32 words[4];
    for (int i = 0; 4 * i < bytes; ++i) words[i] = wave.word(first_register + i, lane);
    copy(to, words);
  }

 private:
  // Other processes poll words of 8 bytes. With a constant size, those move in one piece.
  void copy(void* to, const void* from) const {
    bytes == 8 ? memcpy(to, from, 8) : memcpy(to, from, bytes);
  }
};

// The operands of a global_, flat_ or scratch_ instruction that say where it goes.
struct Address {
  Operand of_lane, base;
  i64 offset;
  bool is_scratch;

  u8* resolve(Wave& wave, int lane, Use use, int bytes) const {
    const u64 address = wave.read(of_lane, lane) + wave.read(base) + offset;
    if (is_scratch || address >> 32 == SCRATCH_APERTURE) {
      std::vector<u8>& scratch = wave.scratch[lane];
      if (u64(u32(address)) + bytes > scratch.size()) throw Fault("it leaves its scratch memory");
      return &scratch[u32(address)];
    }
    if (address >> 32 == SHARED_APERTURE) return wave.shared->use(wave.index, use, address, bytes);
    return (u8*)address;
  }
};

inline Action atomic(const string& name, Operand result, Address address, Operand data) {
  using Word = std::atomic_ref<u64>;
  static const Table<u64(Word, u64, u64)> UPDATES = {
      {"atomic_add_x2", [](Word word, u64 value, u64) { return word.fetch_add(value); }},
      {"atomic_or_x2", [](Word word, u64 value, u64) { return word.fetch_or(value); }},
      {"atomic_and_x2", [](Word word, u64 value, u64) { return word.fetch_and(value); }},
      {"atomic_cmpswap_x2",
       [](Word word, u64 value, u64 old) { return word.compare_exchange_strong(old, value), old; }},
  };
  const auto update = UPDATES.at(name);
  const Operand compared = data.words == 4 ? Operand{data.first + 2, 2} : Operand{};
  return [=](Wave& wave) {
    wave.each_active_lane([&](int lane) {
      const Word word(*(u64*)address.resolve(wave, lane, WRITE, 8));
      const u64 old = update(word, wave.read(data, lane), wave.read(compared, lane));
      if (result.words) wave.write(result, old, lane);
    });
    wave.pending.issue(VECTOR_MEMORY, result);
  };
}

// The operands are: any result, the lane's address, any data, and but for flat_ a scalar base.
inline Action decode_global(Instruction& in) {
  const bool is_load = in.name.starts_with("load_"), is_atomic = in.name.starts_with("atomic_");
  const bool has_result = (in.take("sc0") && is_atomic) || is_load;
  in.take("sc1"), in.take("nt");  // like sc0 otherwise, these are for the caches
  const Operand result = has_result ? in[0] : Operand{}, data = in[has_result + 1];
  const Operand base = in.unit == "flat" ? Operand{} : in.operands.back();
  const Address address = {in[has_result], base, in.take("offset"), in.unit == "scratch"};
  if (is_atomic) return atomic(in.name, result, address, data);
  if (!is_load && !in.name.starts_with("store_")) return nullptr;
  return [=, item = Item(in.name)](Wave& wave) {
    wave.each_active_lane([&](int lane) {
      u8* memory = address.resolve(wave, lane, is_load ? READ : WRITE, item.bytes);
      is_load ? item.load(wave, lane, result.first, memory)
              : item.store(wave, lane, data.first, memory);
    });
    wave.pending.issue(VECTOR_MEMORY, result);
  };
}

// Writing the caches back and invalidating them are what fences compile to.
inline Action decode_cache_control(Instruction& in) {
  if (in.name != "wbl2" && in.name != "inv") return nullptr;
  in.take("sc0"), in.take("sc1");
  return [](Wave&) { std::atomic_thread_fence(std::memory_order_seq_cst); };
}

// Each lane gets the value of the lane that it names, or 0 if that is not active.
inline Action permute(Instruction& in) {
  const Operand result = in[0], address = in[1], data = in[2];
  const i64 offset = in.take("offset");
  return [=](Wave& wave) {
    Lanes offered = {};
    wave.each_active_lane([&](int lane) { offered[lane] = wave.read(data, lane); });
    wave.each_active_lane([&](int lane) {
      wave.write(result, offered[(wave.read(address, lane) + offset) / 4 % LANES], lane);
    });
    wave.pending.issue(SHARED_MEMORY, result);
  };
}

// Such as add_u32, or or_rtn_b32, which returns the old value.
inline Action shared_atomic(Instruction& in) {
  string name = in.name;
  const bool has_result = name.find("_rtn") != string::npos;
  if (has_result) name.erase(name.find("_rtn"), 4);
  if (Item(name).bytes != 4) return nullptr;
  vector::Function* const update = vector::ARITHMETIC.at(name);
  const Operand result = has_result ? in[0] : Operand{};
  const Operand address = in[has_result], data = in[has_result + 1];
  const i64 offset = in.take("offset");
  return [=](Wave& wave) {
    wave.each_active_lane([&](int lane) {
      u32& word = *(u32*)wave.shared->use(wave.index, WRITE, wave.read(address, lane) + offset, 4);
      const u32 old = std::exchange(word, update(word, wave.read(data, lane), 0));
      if (has_result) wave.write(result, old, lane);
    });
    wave.pending.issue(SHARED_MEMORY, result);
  };
}

// read2 and write2 move two items, whose offsets count items, or with st64 each 64 of them.
inline Action shared_transfer(Instruction& in) {
  const bool is_read = in.name.starts_with("read");
  const string form = in.name.substr(0, in.name.find('_')).substr(is_read ? 4 : 5);
  const Item item(in.name);
  const i64 step = item.bytes * (form == "2st64" ? 64 : 1);
  std::vector<i64> offsets = {in.take("offset")};
  if (form == "2" || form == "2st64") {
    offsets = {step * in.take("offset0"), step * in.take("offset1")};
  } else if (!form.empty()) {
    return nullptr;
  }
  const Operand result = is_read ? in[0] : Operand{}, address = in[is_read];
  const std::array data = {in[1], in[2]};
  return [=](Wave& wave) {
    wave.each_active_lane([&](int lane) {
      const u32 start = wave.read(address, lane);
      for (size_t i = 0; i < offsets.size(); ++i) {
        const Use use = is_read ? READ : WRITE;
        u8* memory = wave.shared->use(wave.index, use, start + offsets[i], item.bytes);
        is_read ? item.load(wave, lane, result.first + i * item.bytes / 4, memory)
                : item.store(wave, lane, data[i].first, memory);
      }
    });
    wave.pending.issue(SHARED_MEMORY, result);
  };
}

inline Action decode_shared(Instruction& in) {
  if (in.name == "bpermute_b32") return permute(in);
  if (in.name.starts_with("read") || in.name.starts_with("write")) return shared_transfer(in);
  return shared_atomic(in);
}

}  // namespace cdna::accesses
