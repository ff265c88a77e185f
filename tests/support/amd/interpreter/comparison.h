// The conditions of scalar and vector comparisons.
#pragma once

#include "instruction.h"

namespace cdna {

class Comparison {
 public:
  // Such as "lt_i32".
  explicit Comparison(const string& name) {
    static const std::map<string, int> HOLDS_IF = {
        {"lt", LESS},
        {"le", LESS | EQUAL},
        {"eq", EQUAL},
        {"ge", GREATER | EQUAL},
        {"gt", GREATER},
        {"lg", LESS | GREATER},
        {"ne", LESS | GREATER},
        {"u", UNORDERED},
        {"o", ~UNORDERED},
        {"nlt", ~LESS},
        {"nle", ~(LESS | EQUAL)},
        {"neq", ~EQUAL},
        {"nge", ~(GREATER | EQUAL)},
        {"ngt", ~GREATER},
    };
    const size_t cut = name.find('_');
    outcomes = HOLDS_IF.at(name.substr(0, cut));
    type = name.at(cut + 1);
    unused_bits = 64 - stoi(name.substr(cut + 2));
    if (type == 'f' && unused_bits != 32) throw std::invalid_argument(name);
  }

  bool operator()(u64 a, u64 b) const {
    if (type == 'f') return outcomes & outcome(as_float(a), as_float(b));
    a <<= unused_bits, b <<= unused_bits;
    return outcomes & (type == 'i' ? outcome(i64(a), i64(b)) : outcome(a, b));
  }

 private:
  enum Outcome { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

  template <class T>
  static Outcome outcome(T a, T b) {
    return a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
  }

  int outcomes, unused_bits;
  char type;
};

}  // namespace cdna
