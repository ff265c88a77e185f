// The instructions that begin with v_: arithmetic for each active lane.
#pragma once

#include <algorithm>

#include "comparison.h"
#include "fp8.h"
#include "wave.h"

namespace cdna::vector {

inline u32 u24(u32 value) { return value & 0xffffff; }
inline i64 i24(u32 value) { return i32(value << 8) >> 8; }

// Each byte of `selectors` names one of the eight bytes, a sign bit, or a constant.
inline u32 permute_bytes(u64 bytes, u32 selectors) {
  u32 result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const u8 selector = selectors >> shift;
    u32 byte = selector == 12 ? 0 : 0xff;
    if (selector < 8) byte = u8(bytes >> 8 * selector);
    if (selector >= 8 && selector < 12) byte *= bytes >> (16 * (selector - 8) + 15) & 1;
    result |= byte << shift;
  }
  return result;
}

// Bit i of `table` is the result for the three input bits that spell i.
inline u32 by_truth_table(u32 table, u32 a, u32 b, u32 c) {
  u32 result = 0;
  for (int i = 0; i < 8; ++i) {
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
  return result;
}

// The sources are a, b and c, of the type that the macro gives them. "rev" swaps the first two.
using Function = u64(u64, u64, u64);
#define TYPED(T, convert, name, ...)                         \
  {name, [](u64 x, u64 y, u64 z) -> u64 {                    \
     const T a = convert(x), b = convert(y), c = convert(z); \
     return __VA_ARGS__;                                     \
   }}
#define U16(name, ...) TYPED(u16, u16, name, u16(__VA_ARGS__))
#define U32(name, ...) TYPED(u32, u32, name, __VA_ARGS__)
#define I32(name, ...) TYPED(i32, i32, name, __VA_ARGS__)
#define U64(name, ...) TYPED(u64, u64, name, __VA_ARGS__)
#define F32(name, ...) TYPED(float, as_float, name, as_bits(__VA_ARGS__))

inline const Table<Function> ARITHMETIC = {
    U32("mov_b32", a),
    U64("mov_b64", a),

    U32("not_b32", ~a),
    U32("and_b32", (a & b)),
    U32("or_b32", a | b),
    U32("xor_b32", a ^ b),
    U32("or3_b32", a | b | c),
    U32("and_or_b32", (a & b) | c),
    U32("bfi_b32", (a & b) | (~a & c)),
    U32("bfe_u32", a >> b % 32 & ((1u << c % 32) - 1)),
    U32("bfe_i32", signed_field(a, b % 32, c % 32)),
    U32("bfrev_b32", __builtin_bitreverse32(a)),
    U32("bcnt_u32_b32", std::popcount(a) + b),
    U32("ffbl_b32", a ? std::countr_zero(a) : -1),
    U32("perm_b32", permute_bytes(u64(a) << 32 | b, c)),

    U16("lshlrev_b16", b << a % 16),
    U16("lshrrev_b16", b >> a % 16),
    U16("ashrrev_i16", i16(b) >> a % 16),
    U32("lshlrev_b32", b << a % 32),
    U32("lshrrev_b32", b >> a % 32),
    U32("ashrrev_i32", i32(b) >> a % 32),
    U64("lshlrev_b64", b << a % 64),
    U64("lshrrev_b64", b >> a % 64),
    U64("ashrrev_i64", i64(b) >> a % 64),
    U32("alignbit_b32", (u64(a) << 32 | b) >> c % 32),
    U32("lshl_or_b32", a << b % 32 | c),
    U32("lshl_add_u32", (a << b % 32) + c),
    U64("lshl_add_u64", (a << b % 8) + c),
    U32("add_lshl_u32", (a + b) << c % 32),

    U16("add_u16", a + b),
    U16("sub_u16", a - b),
    U16("mul_lo_u16", u32(a) * b),
    U32("add_u32", a + b),
    U32("sub_u32", a - b),
    U32("subrev_u32", b - a),
    U32("sub_u32 clamp", a > b ? a - b : 0),
    U32("add3_u32", a + b + c),
    U32("xad_u32", (a ^ b) + c),
    U32("mul_lo_u32", (a * b)),
    U32("mul_hi_u32", u64(a) * b >> 32),
    I32("mul_hi_i32", i64(a) * b >> 32),
    U32("mul_u32_u24", u24(a) * u24(b)),
    U32("mul_hi_u32_u24", u64(u24(a)) * u24(b) >> 32),
    U32("mad_u32_u24", u24(a) * u24(b) + c),
    U32("mul_i32_i24", i24(a) * i24(b)),
    U32("mul_hi_i32_i24", i24(a) * i24(b) >> 32),
    U32("mad_i32_i24", i24(a) * i24(b) + c),
    U32("min_u32", std::min(a, b)),
    U32("max_u32", std::max(a, b)),
    U32("max3_u32", std::max(a, std::max(b, c))),
    U32("med3_u32", std::clamp(a, std::min(b, c), std::max(b, c))),
    I32("min_i32", std::min(a, b)),
    I32("max_i32", std::max(a, b)),
    I32("max3_i32", std::max(a, std::max(b, c))),

    F32("add_f32", a + b),
    F32("sub_f32", a - b),
    F32("mul_f32", (a * b)),
    F32("fma_f32", std::fma(a, b, c)),
    F32("trunc_f32", std::trunc(a)),
    F32("rcp_f32", 1 / a),
    F32("rcp_iflag_f32", 1 / a),
    // A division is a sequence that refines a reciprocal. The interpreter trusts the compiler with
    // that: its last instruction gives the quotient, and the results before it mean nothing.
    F32("div_fmas_f32", NAN),
    F32("div_fixup_f32", c / b),

    U32("cvt_f32_u32", as_bits(a)),
    U32("cvt_f32_ubyte0", as_bits(u8(a))),
    TYPED(float, as_float, "cvt_u32_f32",
          a >= 0x1p32f ? ~0u
          : a > 0      ? u32(a)
                       : 0),
    TYPED(float, as_float, "cvt_f16_f32", std::bit_cast<u16>(_Float16(a))),
    U32("cvt_f32_f16", as_bits(std::bit_cast<_Float16>(u16(a)))),
};

// c is the carry that comes in, and bit 32 of the result the one that goes out.
inline const Table<Function> WITH_CARRY = {
    U32("add_co_u32", u64(a) + b),    U32("addc_co_u32", u64(a) + b + c),
    U32("sub_co_u32", u64(a) - b),    U32("subb_co_u32", u64(a) - b - c),
    U32("subrev_co_u32", u64(b) - a), U32("subbrev_co_u32", u64(b) - a - c),
};

#undef F32
#undef U64
#undef I32
#undef U32
#undef U16
#undef TYPED

// Sets `to` to result(wave, lane) in each active lane.
template <class Result>
Action by_lane(Operand to, Result result) {
  return [=](Wave& wave) {
    wave.each_active_lane([&](int lane) { wave.write(to, result(wave, lane), lane); });
  };
}

// Sets the scalar `to` to a mask of the active lanes for which holds(wave, lane).
template <class Holds>
Action as_mask(Operand to, Holds holds) {
  return [=](Wave& wave) {
    u64 mask = 0;
    wave.each_active_lane([&](int lane) { mask |= u64(holds(wave, lane)) << lane; });
    wave.write(to, mask);
  };
}

template <class Compute>
Action compute(Compute function, Operand to, Operand a, Operand b, Operand c) {
  return by_lane(to, [=](Wave& wave, int lane) {
    return function(wave.read(a, lane), wave.read(b, lane), wave.read(c, lane));
  });
}

// Those whose second result is a mask.
inline Action with_two_results(const Instruction& in) {
  const Operand to = in[0], mask = in[1], a = in[2], b = in[3], c = in[4];
  if (in.name == "div_scale_f32") return as_mask(mask, [](Wave&, int) { return false; });
  if (Function* const function = find(WITH_CARRY, in.name)) {
    return as_mask(mask, [=](Wave& wave, int lane) {
      const u64 sum = function(wave.read(a, lane), wave.read(b, lane), wave.read(c) >> lane & 1);
      wave.write(to, sum, lane);
      return sum >> 32 & 1;
    });
  }
  if (in.name != "mad_u64_u32" && in.name != "mad_i64_i32") return nullptr;
  const bool is_signed = in.name == "mad_i64_i32";
  return as_mask(mask, [=](Wave& wave, int lane) {
    const u32 x = wave.read(a, lane), y = wave.read(b, lane);
    const u64 z = wave.read(c, lane);
    const __int128 sum = is_signed ? __int128(i32(x)) * i32(y) + i64(z) : __int128(x) * y + z;
    wave.write(to, sum, lane);
    return u64(sum >> 64 & 1);
  });
}

inline u32 half_of(u64 pair, bool upper) { return upper ? pair >> 32 : pair; }

// Two float32 in a pair of registers. The modifiers choose the halves for each result, and which of
// those are negated.
inline Action packed(Instruction& in) {
  Function* const function = ARITHMETIC.at(in.name.substr(3));
  const int low = in.take("op_sel"), high = in.take("op_sel_hi", 3);
  const int low_signs = in.take("neg_lo"), high_signs = in.take("neg_hi");
  const auto both = [=](u64 a, u64 b, u64) {
    const auto one = [&](int halves, u32 signs) {
      return function(half_of(a, halves & 1) ^ signs << 31,
                      half_of(b, halves & 2) ^ signs / 2 << 31, 0);
    };
    return one(low, low_signs) | one(high, high_signs) << 32;
  };
  return compute(both, in[0], in[1], in[2], {});
}

// Makes a pair of one half of each source.
inline Action packed_move(Instruction& in) {
  const int halves = in.take("op_sel");
  const auto pair = [=](u64 a, u64 b, u64) {
    return half_of(a, halves & 1) | u64(half_of(b, halves & 2)) << 32;
  };
  return compute(pair, in[0], in[1], in[2], {});
}

// Those that know which lane they are in.
inline Action across_lanes(const Instruction& in) {
  const string& name = in.name;
  const Operand to = in[0], a = in[1], b = in[2], c = in[3];
  if (name == "readlane_b32") {
    return [=](Wave& wave) { wave.write(to, wave.read(a, wave.read(b) % LANES)); };
  }
  if (name == "readfirstlane_b32") {
    return [=](Wave& wave) { wave.write(to, wave.read(a, std::countr_zero(wave.exec()) % LANES)); };
  }
  if (name == "writelane_b32") {
    return [=](Wave& wave) { wave.write(to, wave.read(a), wave.read(b) % LANES); };
  }
  if (name == "cndmask_b32") {
    return by_lane(to, [=](Wave& wave, int lane) {
      return wave.read(wave.read(c) >> lane & 1 ? b : a, lane);
    });
  }
  if (name.starts_with("cmp_")) {
    return as_mask(to, [=, holds = Comparison(name.substr(4))](Wave& wave, int lane) {
      return holds(wave.read(a, lane), wave.read(b, lane));
    });
  }
  if (name != "mbcnt_lo_u32_b32" && name != "mbcnt_hi_u32_b32") return nullptr;
  const int shift = name == "mbcnt_hi_u32_b32" ? 32 : 0;
  return by_lane(to, [=](Wave& wave, int lane) {
    const u32 lanes_below = ((1ull << lane) - 1) >> shift;
    return std::popcount(wave.read(a, lane) & lanes_below) + wave.read(b, lane);
  });
}

inline Action decode(Instruction& in, bool fnuz) {
  if (in.take("clamp")) in.name += " clamp";
  const string& name = in.name;
  const Operand to = in[0], a = in[1], b = in[2], c = in[3];
  if (Function* const function = find(ARITHMETIC, name)) return compute(function, to, a, b, c);
  if (name == "fmac_f32") return compute(ARITHMETIC.at("fma_f32"), to, a, b, to);
  if (name == "pk_add_f32" || name == "pk_mul_f32") return packed(in);
  if (name == "pk_mov_b32") return packed_move(in);
  if (name == "bitop3_b32") {
    const u32 table = in.take("bitop3");
    return compute([=](u32 x, u32 y, u32 z) { return by_truth_table(table, x, y, z); }, to, a, b,
                   c);
  }
  if (name == "cvt_f32_fp8") {
    return compute([=](u8 code, u32, u32) { return as_bits(from_fp8(code, fnuz)); }, to, a, {}, {});
  }
  if (name == "cvt_pk_fp8_f32") {
    const auto convert = [=](u32 low, u32 high, u32 old) {
      return (old & 0xffff0000) | to_fp8(as_float(high), fnuz) << 8 | to_fp8(as_float(low), fnuz);
    };
    return compute(convert, to, a, b, to);
  }
  if (Action action = across_lanes(in)) return action;
  return with_two_results(in);
}

}  // namespace cdna::vector
