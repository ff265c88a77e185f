// One line of llvm-objdump's listing, taken apart. Reading text spares the interpreter a decoder.
#pragma once

#include <bit>
#include <cstdint>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace cdna {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using std::string;

// Ends a launch. The kernel is wrong, or does what the interpreter does not know.
using Fault = std::runtime_error;

inline float as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 as_bits(float value) { return std::bit_cast<u32>(value); }

// Registers are numbered as in the encoding: the scalar ones, and then the vector ones.
constexpr int VCC = 106, M0 = 124, EXEC = 126, V0 = 256, REGISTERS = 512;

// The upper halves of the flat addresses that stand for shared and for scratch memory.
constexpr u64 SHARED_APERTURE = 0x10000, SCRATCH_APERTURE = 0x20000;

struct Operand {
  int first = 0, words = 0;  // its registers. A constant has none
  u64 constant = 0;
  bool negated = false, absolute = false;
  int sign_bit = 31;                    // which those two act on
  int field_shift = 0, field_bits = 0;  // an SDWA instruction selects a byte or a half
};

// Such as `v3`, `-|v3|`, `s[4:5]`, `vcc`, `0x7f` or `1.0`.
inline Operand parse_operand(const string& text) {
  static const std::map<string, Operand> NAMED = {
      {"vcc", {VCC, 2}},
      {"vcc_lo", {VCC, 1}},
      {"vcc_hi", {VCC + 1, 1}},
      {"exec", {EXEC, 2}},
      {"exec_lo", {EXEC, 1}},
      {"exec_hi", {EXEC + 1, 1}},
      {"m0", {M0, 1}},
      {"off", {}},  // a part of an address that is left out
      {"src_shared_base", {.constant = SHARED_APERTURE << 32}},
      {"src_private_base", {.constant = SCRATCH_APERTURE << 32}},
  };
  if (NAMED.contains(text)) return NAMED.at(text);
  if (text.starts_with("lit(")) return parse_operand(text.substr(4));
  if (text[0] == '|' || (text[0] == '-' && !isdigit(text[1]))) {
    Operand operand = parse_operand(text.substr(1, text.size() - 1 - (text[0] == '|')));
    (text[0] == '|' ? operand.absolute : operand.negated) = true;
    return operand;
  }
  if (text[0] == 's' || text[0] == 'v') {
    const int bank = text[0] == 'v' ? V0 : 0;
    if (text[1] != '[') return {bank + stoi(text.substr(1)), 1};
    const int first = stoi(text.substr(2)), last = stoi(text.substr(text.find(':') + 1));
    return {bank + first, last - first + 1};
  }
  if (text.find('.') != string::npos) return {.constant = as_bits(stof(text))};
  return {.constant = u64(stoll(text, nullptr, 0))};
}

struct Instruction {
  string text;        // as listed
  string unit, name;  // "v" and "add_u32", without the suffix of its encoding
  std::vector<Operand> operands;
  std::map<string, i64> modifiers;  // those that have yet to be given a meaning
  u64 size = 0;                     // of its encoding

  // Throws a std::logic_error if it cannot read the line.
  explicit Instruction(const string& line) : text(text_of(line)) {
    std::istringstream encoding(line.substr(line.find(':', line.find("//")) + 1));
    for (string word; encoding >> word && word[0] != '<';) size += 4;

    std::istringstream words(text);
    getline(words, unit, '_');
    words >> name;
    for (const string suffix : {"_e32", "_e64", "_sdwa"}) {
      if (name.ends_with(suffix)) name.resize(name.size() - suffix.size());
    }
    for (string word; words >> word;) add(word.substr(0, word.size() - word.ends_with(',')));
  }

  // A line is "\tv_not_b32_e32 v1, v0   // 00000000A1AC: 7E025700".
  static string text_of(const string& line) {
    return line.substr(1, line.find_last_not_of(' ', line.find("//") - 1));
  }
  static u64 address_of(const string& line) {
    return stoull(line.substr(line.find("//") + 2), nullptr, 16);
  }

  // A constant 0 stands in for an operand that it lacks.
  Operand operator[](size_t index) const {
    return index < operands.size() ? operands[index] : Operand{};
  }

  // A modifier's value. One that nobody takes makes the instruction unknown.
  i64 take(const string& modifier, i64 otherwise = 0) {
    const auto found = modifiers.extract(modifier);
    return found ? found.mapped() : otherwise;
  }

 private:
  void add(const string& word) {
    const size_t cut = word.find_first_of(":(");
    const string key = word.substr(0, cut), value = word.substr(cut + 1);
    if (word == "dst_unused:UNUSED_PAD") return;  // the rest is zeroed, as the interpreter does
    if (word == "sc0" || word == "sc1" || word == "nt" || word == "clamp") {
      modifiers[word] = 1;
    } else if (key == "dst_sel" || key == "src0_sel" || key == "src1_sel") {
      const int first_source = name.find("_co_") == string::npos ? 1 : 2;  // after any carry
      select_field(operands.at(key == "dst_sel" ? 0 : first_source + key[3] - '0'), value);
    } else if (cut == string::npos || key == "lit" || key[1] == '[') {
      operands.push_back(parse_operand(word));
      if (name.ends_with("_f16")) operands.back().sign_bit = 15;
    } else if (value[0] == '[') {  // a bit for each operand
      for (size_t i = 1; i < value.size(); i += 2) modifiers[key] |= (value[i] - '0') << i / 2;
    } else {
      modifiers[key] = stoll(value, nullptr, 0);
    }
  }

  static void select_field(Operand& operand, const string& field) {
    if (field == "DWORD") return;
    operand.field_bits = field.starts_with("BYTE_") ? 8 : 16;
    operand.field_shift = operand.field_bits * stoi(field.substr(5));
  }
};

}  // namespace cdna
