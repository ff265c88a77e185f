// From a line of the listing to what it does.
#pragma once

#include "accesses.h"
#include "scalar.h"
#include "vector.h"

namespace cdna {

struct Decoded {
  Action action;
  std::vector<Operand> awaited;  // no load into these may be pending
  u64 size;
};

inline Action action_of(Instruction& in, bool fnuz) {
  if (in.unit == "s") return scalar::decode(in);
  if (in.unit == "v") return vector::decode(in, fnuz);
  if (in.unit == "ds") return accesses::decode_shared(in);
  if (in.unit == "buffer") return accesses::decode_cache_control(in);
  const bool is_access = in.unit == "global" || in.unit == "flat" || in.unit == "scratch";
  return is_access ? accesses::decode_global(in) : nullptr;
}

// One that completes in order may load into a register that an earlier one is still loading.
inline bool loads_in_order(const Instruction& in) {
  if (in.unit == "ds") return in.name.starts_with("read") || in.name == "bpermute_b32";
  return in.unit != "s" && in.name.starts_with("load");
}

inline Decoded decode(const string& line, bool fnuz) {
  try {
    Instruction in(line);
    const Action action = action_of(in, fnuz);
    if (action && in.modifiers.empty()) {
      return {action, {in.operands.begin() + loads_in_order(in), in.operands.end()}, in.size};
    }
  } catch (const std::logic_error&) {  // a name is in no table, or a number does not parse
  }
  throw Fault("the instruction is unknown");
}

}  // namespace cdna
