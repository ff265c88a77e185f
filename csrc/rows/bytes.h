// Copies and clears bytes that mean nothing to the kernel.
#pragma once

#include "platform/device.h"

namespace ll_ep {

// Done by `copiers` threads, of which this one has the given number. All is aligned to 16 bytes.
DEVICE void copy_bytes(u8* to, const u8* from, u64 bytes, int number, int copiers) {
  struct alignas(16) Unit {
    u64 low, high;
  };
  constexpr int IN_FLIGHT = 4;
  const u64 units = bytes / sizeof(Unit);
  ROLLED
  for (u64 first = number; first < units; first += IN_FLIGHT * copiers) {
    u64 low[IN_FLIGHT], high[IN_FLIGHT];  // clang keeps whole structs in scratch memory on AMD
    UNROLLED
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const Unit& unit = ((const Unit*)from)[lesser(first + i * copiers, units - 1)];
      low[i] = unit.low, high[i] = unit.high;
    }
    UNROLLED
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (first + i * copiers < units) ((Unit*)to)[first + i * copiers] = {low[i], high[i]};
    }
  }
}

DEVICE void zero_bytes(u8* to, u32 bytes, int number, int clearers) {
  const u32 words = (u64(to) | bytes) % 8 == 0 ? bytes / 8 : 0;
  for (u32 i = number; i < words; i += clearers) ((u64*)to)[i] = 0;
  for (u32 i = 8 * words + number; i < bytes; i += clearers) to[i] = 0;
}

}  // namespace ll_ep
