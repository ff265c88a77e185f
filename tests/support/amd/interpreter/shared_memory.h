// A block's shared memory (LDS), which finds missing barriers.
//
// Random turns would show one only by luck. So each byte remembers who has used it since the last
// barrier, and it is a fault if one wave reads what another writes. The compiler may
// load ahead of a branch and then drop the value, which looks the same.
#pragma once

#include "instruction.h"

namespace cdna {

enum Use { READ, WRITE };  // atomics count as writes

class SharedMemory {
 public:
  static inline bool trusts_barriers = false;  // for a kernel that has such a load

  explicit SharedMemory(size_t size) : bytes(size, 0x7b), users(size) {}

  u8* use(int wave, Use use, u32 address, u32 size) {
    if (u64(address) + size > bytes.size()) {
      // The hardware reads zeros there, and the compiler may load ahead of a check of the bounds.
      if (use != READ) throw Fault("it writes beyond its shared memory");
      return zeros;
    }
    for (u32 i = address; i < address + size; ++i) {
      Users& known = users[i];
      if (known.barriers != barriers) known = {barriers};
      const u32 rivals = use == READ ? known.writers : known.readers;
      if (rivals & ~(1u << wave) && !trusts_barriers) {
        throw Fault("no barrier lies between two waves' uses of shared byte " + std::to_string(i));
      }
      (use == READ ? known.readers : known.writers) |= 1u << wave;
    }
    return &bytes[address];
  }

  void pass_barrier() { ++barriers; }

 private:
  struct Users {
    u32 barriers;          // that the block had passed
    u32 readers, writers;  // a bit for each wave
  };

  std::vector<u8> bytes;
  std::vector<Users> users;
  u32 barriers = 0;
  u8 zeros[16] = {};
};

}  // namespace cdna
