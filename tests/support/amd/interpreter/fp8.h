// E4M3 by its definition, so that it shares nothing with the kernels' own conversions. gfx942 has
// the variant FNUZ, whose bias is one more, and whose only NaN has the code of -0.
#pragma once

#include <cmath>

#include "instruction.h"

namespace cdna {

inline float from_fp8(u8 code, bool fnuz) {
  if (fnuz ? code == 0x80 : (code & 0x7f) == 0x7f) return NAN;
  const int exponent = code >> 3 & 15, steps = code % 8 + (exponent ? 8 : 0);
  const float size = std::ldexp(float(steps), std::max(exponent, 1) - 10 - fnuz);
  return code & 0x80 ? -size : size;
}

// Rounds to the nearest even. What overflows becomes NaN.
inline u32 to_fp8(float value, bool fnuz) {
  const u32 sign = std::signbit(value) ? 0x80 : 0, nan = fnuz ? 0x80 : sign | 0x7f;
  if (!std::isfinite(value)) return nan;
  const int least = -6 - fnuz, exponent = std::max(std::ilogb(value), least);
  const u32 steps = std::nearbyint(std::ldexp(std::fabs(value), 3 - exponent));
  const u32 code = 8 * (exponent - least) + steps;
  if (code > (fnuz ? 0x7f : 0x7e)) return nan;
  return fnuz && code == 0 ? 0 : sign | code;
}

}  // namespace cdna
