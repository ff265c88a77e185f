// The instructions that begin with s_: arithmetic for a whole wave, branches and waits.
#pragma once

#include <cstring>

#include "comparison.h"
#include "wave.h"

namespace cdna::scalar {

// An operand of 32 bits comes zero-extended. `scc` is the condition code.
using Function = u64(u64 a, u64 b, bool& scc);
#define OP(name, ...) {name, [](u64 a, u64 b, bool& scc) -> u64 { return __VA_ARGS__; }}
#define BOTH_WIDTHS(name, ...) OP(name "_b32", __VA_ARGS__), OP(name "_b64", __VA_ARGS__)

inline u64 with_carry(u64 result, bool& scc) { return scc = result >> 32, result; }
inline u64 with_overflow(i64 result, bool& scc) { return scc = result != i32(result), result; }

inline const Table<Function> ARITHMETIC = {
    BOTH_WIDTHS("mov", a),
    BOTH_WIDTHS("cselect", scc ? a : b),
    OP("add_u32", with_carry(a + b, scc)),
    OP("addc_u32", with_carry(a + b + scc, scc)),
    OP("sub_u32", with_carry(a - b, scc)),
    OP("subb_u32", with_carry(a - b - scc, scc)),
    OP("lshl1_add_u32", with_carry((a << 1) + b, scc)),
    OP("lshl2_add_u32", with_carry((a << 2) + b, scc)),
    OP("lshl3_add_u32", with_carry((a << 3) + b, scc)),
    OP("lshl4_add_u32", with_carry((a << 4) + b, scc)),
    OP("add_i32", with_overflow(i64(i32(a)) + i32(b), scc)),
    OP("sub_i32", with_overflow(i64(i32(a)) - i32(b), scc)),
    OP("mul_i32", (a * b)),
    OP("mul_hi_u32", (a * b) >> 32),
    OP("mul_hi_i32", i64(i32(a)) * i32(b) >> 32),
    OP("min_u32", (scc = a < b) ? a : b),
    OP("max_u32", (scc = a > b) ? a : b),
    OP("min_i32", (scc = i32(a) < i32(b)) ? a : b),
    OP("max_i32", (scc = i32(a) > i32(b)) ? a : b),
    OP("brev_b32", __builtin_bitreverse32(a)),
    BOTH_WIDTHS("ff1_i32", a ? std::countr_zero(a) : -1),
};

// These set the condition code if their result is not zero.
inline const Table<Function> LOGIC = {
    BOTH_WIDTHS("not", ~a),
    OP("abs_i32", i32(a) < 0 ? -a : a),
    BOTH_WIDTHS("and", (a & b)),
    BOTH_WIDTHS("or", a | b),
    BOTH_WIDTHS("xor", a ^ b),
    BOTH_WIDTHS("nor", ~(a | b)),
    BOTH_WIDTHS("andn2", a & ~b),
    BOTH_WIDTHS("orn2", a | ~b),
    BOTH_WIDTHS("bcnt1_i32", std::popcount(a)),
    OP("lshl_b32", a << b % 32),
    OP("lshl_b64", a << b % 64),
    OP("lshr_b32", a >> b % 32),
    OP("lshr_b64", a >> b % 64),
    OP("ashr_i32", i32(a) >> b % 32),
    OP("bfe_i32", signed_field(a, b % 32, b >> 16 & 127)),
    OP("bfe_u32", a >> b % 32 & ((1ull << std::min<u64>(b >> 16 & 127, 32)) - 1)),
};

#undef BOTH_WIDTHS
#undef OP

inline Action compute(const string& name, Operand to, Operand a, Operand b) {
  Function* const logic = find(LOGIC, name);
  Function* const function = logic ? logic : find(ARITHMETIC, name);
  if (!function) return nullptr;
  const u64 mask = name.ends_with("64") ? ~0ull : ~0u;
  return [=](Wave& wave) {
    wave.write(to, function(wave.read(a) & mask, wave.read(b) & mask, wave.scc));
    if (logic) wave.scc = wave.read(to);
  };
}

// Narrows or widens the mask of active lanes, and saves the old one.
inline Action save_exec(const string& operation, Operand to, Operand mask) {
  Function* const function = LOGIC.at(operation + "_b64");
  return [=](Wave& wave) {
    const u64 old = wave.exec();
    wave.write({EXEC, 2}, function(wave.read(mask), old, wave.scc));
    wave.write(to, old);
    wave.scc = wave.exec();
  };
}

inline Action compare(Comparison holds, Operand a, Operand b) {
  return [=](Wave& wave) { wave.scc = holds(wave.read(a), wave.read(b)); };
}

inline Action branch(const Instruction& in) {
  static const Table<bool(Wave&)> IS_TAKEN = {
      {"branch", [](Wave&) { return true; }},
      {"cbranch_scc0", [](Wave& wave) { return !wave.scc; }},
      {"cbranch_scc1", [](Wave& wave) { return wave.scc; }},
      {"cbranch_vccz", [](Wave& wave) { return wave.read({VCC, 2}) == 0; }},
      {"cbranch_vccnz", [](Wave& wave) { return wave.read({VCC, 2}) != 0; }},
      {"cbranch_execz", [](Wave& wave) { return wave.exec() == 0; }},
      {"cbranch_execnz", [](Wave& wave) { return wave.exec() != 0; }},
  };
  const auto is_taken = IS_TAKEN.at(in.name);
  const i64 distance = 4 * i16(in[0].constant);
  return [=](Wave& wave) {
    if (is_taken(wave)) wave.pc += distance;
  };
}

inline Action wait(Instruction& in) {
  constexpr i64 ANY = 1ll << 60;
  const i64 vector = in.take("vmcnt", ANY), others = in.take("lgkmcnt", ANY);
  in.take("expcnt");  // only graphics count there
  return [=](Wave& wave) {
    wave.pending.wait_until_at_most(VECTOR_MEMORY, vector);
    wave.pending.wait_until_at_most(SHARED_MEMORY, others);
    if (others == 0) wave.pending.wait_until_at_most(SCALAR_MEMORY, 0);
  };
}

inline Action load(Instruction& in) {
  const Operand to = in[0], base = in[1], index = in[2];
  const i64 offset = in.take("offset");
  return [=](Wave& wave) {
    const u64 address = wave.read(base) + wave.read(index) + offset;
    memcpy(&wave.scalars[to.first], (void*)address, 4 * to.words);
    wave.pending.issue(SCALAR_MEMORY, to);
  };
}

inline Action control(Instruction& in) {
  const string& name = in.name;
  const Operand first = in[0], second = in[1];
  if (name == "nop") return [](Wave&) {};
  if (name == "waitcnt") return wait(in);
  if (name == "endpgm") return [](Wave& wave) { wave.state = Wave::ENDED; };
  if (name == "barrier") return [](Wave& wave) { wave.state = Wave::AT_BARRIER; };
  if (name == "sleep")
    return [](Wave& wave) { wave.state = Wave::SLEEPING, wave.slept_at = now(); };
  if (name == "trap") return [](Wave&) { throw Fault("it traps"); };
  if (name == "getpc_b64") return [=](Wave& wave) { wave.write(first, wave.pc); };
  if (name == "setpc_b64") return [=](Wave& wave) { wave.pc = wave.read(first); };
  if (name == "swappc_b64") {
    return [=](Wave& wave) { wave.write(first, std::exchange(wave.pc, wave.read(second))); };
  }
  return name.find("branch") == string::npos ? nullptr : branch(in);
}

inline Action decode(Instruction& in) {
  const string& name = in.name;
  const Operand first = in[0], second = in[1];
  if (Action action = control(in)) return action;
  if (name.starts_with("load_dword")) return load(in);
  if (name == "memrealtime") {
    return [=](Wave& wave) { wave.write(first, now()), wave.pending.issue(SCALAR_MEMORY, first); };
  }
  if (name.ends_with("_saveexec_b64"))
    return save_exec(name.substr(0, name.find('_')), first, second);
  if (name.starts_with("cmp_")) return compare(Comparison(name.substr(4)), first, second);
  if (name == "bitcmp0_b32" || name == "bitcmp1_b32") {
    const u64 wanted = name == "bitcmp1_b32";
    return
        [=](Wave& wave) { wave.scc = (wave.read(first) >> wave.read(second) % 32 & 1) == wanted; };
  }
  if (name == "bitset1_b32") {
    return [=](Wave& wave) { wave.write(first, wave.read(first) | 1u << wave.read(second) % 32); };
  }

  // A "k" stands for a constant of 16 bits.
  const Operand k = {.constant =
                         name.ends_with("i32") ? u64(i16(second.constant)) : second.constant};
  if (name.starts_with("cmpk_")) return compare(Comparison(name.substr(5)), first, k);
  if (name == "movk_i32") return compute("mov_b32", first, k, {});
  if (name == "addk_i32") return compute("add_i32", first, first, k);
  if (name == "mulk_i32") return compute("mul_i32", first, first, k);
  return compute(name, first, second, in[2]);
}

}  // namespace cdna::scalar
