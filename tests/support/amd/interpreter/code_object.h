// A code object in this process's memory. LLVM's tools list its instructions and its arguments.
#pragma once

#include <elf.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include <memory>

#include "decode.h"

namespace cdna {

// The fields that matter here, of the 64 bytes that tell the hardware how to start a kernel.
struct Descriptor {
  u32 shared_bytes, scratch_bytes, argument_bytes, reserved;
  i64 entry;  // from this descriptor
  u32 more_reserved[6];
  u32 resources_1, resources_2, wanted_pointers;

  int vector_registers() const { return 8 * (resources_1 % 64 + 1); }
};

struct Argument {
  size_t offset, size;
  string kind;  // begins with "hidden_" if the runtime adds the argument
};

class CodeObject;

struct Kernel {
  CodeObject* code;
  string name;
  std::vector<Argument> arguments;
  u32 most_threads;
};

class CodeObject {
 public:
  std::map<string, Kernel> kernels;

  explicit CodeObject(const u8* file) {
    const auto& header = *(const Elf64_Ehdr*)file;
    constexpr u32 CHIP = 0xff, GFX942 = 0x4c;
    fnuz = (header.e_flags & CHIP) == GFX942;
    load_segments(file, header);
    link(file, header);

    const int copy = memfd_create("code object", 0);
    write(copy, file, header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr));
    const string path = "/dev/fd/" + std::to_string(copy);
    read_instructions(lines_of("llvm-objdump-22 -d " + path));
    read_kernels(lines_of("llvm-readelf-22 --notes " + path));
    close(copy);
  }

  // Null if there is no such symbol.
  u8* address_of(const string& symbol) const {
    return symbols.contains(symbol) ? symbols.at(symbol) : nullptr;
  }

  // An instruction is decoded when a wave first reaches it.
  void step(Wave& wave) {
    Line& line = lines.at((wave.pc - u64(memory.data())) / 4);
    try {
      if (!line.decoded) line.decoded = std::make_unique<Decoded>(decode(line.text, fnuz));
      for (const Operand& operand : line.decoded->awaited) wave.pending.require_loaded(operand);
      wave.pc += line.decoded->size;
      line.decoded->action(wave);
    } catch (const Fault& fault) {
      throw Fault("at `" + Instruction::text_of(line.text) + "`, " + fault.what());
    }
  }

 private:
  struct Line {
    string text;
    std::unique_ptr<Decoded> decoded;
  };

  bool fnuz;
  std::vector<u8> memory;
  std::map<string, u8*> symbols;
  std::vector<Line> lines;  // one for each 4 bytes of memory

  static std::vector<string> lines_of(const string& command) {
    FILE* output = popen(command.c_str(), "r");
    std::vector<string> lines;
    for (char line[1024]; fgets(line, sizeof line, output);) lines.push_back(line);
    if (pclose(output)) throw Fault(command + " has failed");
    return lines;
  }

  void load_segments(const u8* file, const Elf64_Ehdr& header) {
    for (int i = 0; i < header.e_phnum; ++i) {
      const Elf64_Phdr& segment = ((const Elf64_Phdr*)(file + header.e_phoff))[i];
      if (segment.p_type != PT_LOAD) continue;
      memory.resize(segment.p_vaddr + segment.p_memsz);
      memcpy(&memory[segment.p_vaddr], file + segment.p_offset, segment.p_filesz);
    }
  }

  // Reads the exported symbols, and fills in their addresses where the code looks for them.
  void link(const u8* file, const Elf64_Ehdr& header) {
    constexpr u32 ABSOLUTE_64 = 3;
    const auto* sections = (const Elf64_Shdr*)(file + header.e_shoff);
    for (const Elf64_Shdr* section = sections; section < sections + header.e_shnum; ++section) {
      const u8* linked = file + sections[section->sh_link].sh_offset;
      const u8 *begin = file + section->sh_offset, *end = begin + section->sh_size;
      if (section->sh_type == SHT_DYNSYM) {
        for (auto* symbol = (const Elf64_Sym*)begin; symbol < (const void*)end; ++symbol) {
          symbols[(const char*)linked + symbol->st_name] = &memory[symbol->st_value];
        }
      } else if (section->sh_type == SHT_RELA) {
        for (auto* entry = (const Elf64_Rela*)begin; entry < (const void*)end; ++entry) {
          if (ELF64_R_TYPE(entry->r_info) != ABSOLUTE_64) throw Fault("a relocation is unknown");
          const Elf64_Sym& symbol = ((const Elf64_Sym*)linked)[ELF64_R_SYM(entry->r_info)];
          *(u8**)&memory[entry->r_offset] = &memory[symbol.st_value + entry->r_addend];
        }
      }
    }
  }

  void read_instructions(const std::vector<string>& listing) {
    lines.resize(memory.size() / 4);
    for (const string& text : listing) {
      if (text[0] != '\t' || text.find("//") == string::npos) continue;
      lines.at(Instruction::address_of(text) / 4).text = text;
    }
  }

  // The metadata is YAML with sorted keys, so a kernel's name comes after all that is needed.
  void read_kernels(const std::vector<string>& metadata) {
    Kernel kernel = {this};
    for (const string& line : metadata) {
      string key, value;
      std::istringstream(line.substr(line.find_first_not_of(" -"))) >> key >> value;
      if (key == ".offset:") kernel.arguments.push_back({stoul(value)});
      if (key == ".size:") kernel.arguments.back().size = stoul(value);
      if (key == ".value_kind:") kernel.arguments.back().kind = value;
      if (key == ".max_flat_workgroup_size:") kernel.most_threads = stoul(value);
      if (key == ".name:") kernel.name = value;
      if (key == ".symbol:") kernels[kernel.name] = kernel, kernel = {this};
    }
  }
};

}  // namespace cdna
