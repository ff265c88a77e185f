// Runs a kernel of a gfx942 or gfx950 code object on the CPU, one instruction at a time.
//
// A few blocks are resident at once, and their waves take turns of random length. Registers start
// as noise. There are no caches and no timing. To add an instruction, give it a line in a table of
// scalar.h or vector.h, after AMD's reference guide to the CDNA 3 or CDNA 4 instruction set.
#pragma once

#include <list>
#include <random>

#include "code_object.h"

namespace cdna {

class Launch {
 public:
  Launch(const Kernel& kernel, u32 blocks, u32 threads, void** parameters)
      : code(*kernel.code),
        descriptor(*(const Descriptor*)code.address_of(kernel.name + ".kd")),
        blocks(blocks),
        threads(threads),
        packet{.block_size = {u16(threads), 1, 1}, .grid_size = {blocks * threads, 1, 1}},
        arguments(descriptor.argument_bytes + READ_AHEAD) {
    if (threads > kernel.most_threads) throw Fault("its blocks are too large");
    const std::map<string, u64> hidden = {
        {"hidden_block_count_x", blocks}, {"hidden_block_count_y", 1}, {"hidden_block_count_z", 1},
        {"hidden_group_size_x", threads}, {"hidden_group_size_y", 1},  {"hidden_group_size_z", 1},
        {"hidden_grid_dims", 1},
    };
    for (const auto& [offset, size, kind] : kernel.arguments) {
      if (!kind.starts_with("hidden_")) memcpy(&arguments[offset], *parameters++, size);
      if (hidden.contains(kind)) memcpy(&arguments[offset], &hidden.at(kind), size);
    }
  }

  void run() {
    std::list<Block> resident;
    for (u32 started = 0; started < blocks || !resident.empty();) {
      if (started < blocks && resident.size() < RESIDENT_BLOCKS) {
        start(resident.emplace_back(SharedMemory(descriptor.shared_bytes)), started++);
      }
      bool is_busy = false;
      for (Block& block : resident) is_busy |= advance(block);
      resident.remove_if([](const Block& block) { return block.has_ended(); });
      if (!is_busy) usleep(100);  // all wait for another process
    }
  }

 private:
  static constexpr size_t RESIDENT_BLOCKS = 4;
  static constexpr size_t READ_AHEAD = 64;    // the compiler widens loads of the last arguments
  static constexpr u64 SLEEP_TICKS = 100000;  // long, so that polling leaves the CPU to others

  struct Block {
    SharedMemory shared;
    std::vector<Wave> waves;

    bool has_ended() const {
      return std::ranges::all_of(waves, [](auto& wave) { return wave.state == Wave::ENDED; });
    }
    bool is_at_barrier() const {
      return std::ranges::all_of(waves, [](auto& wave) { return wave.state >= Wave::AT_BARRIER; });
    }
  };

  // The start of HSA's description of a launch, from which a kernel may read its sizes.
  struct Packet {
    u16 header, dimensions = 1, block_size[3], reserved;
    u32 grid_size[3], rest[10];
  };

  static inline std::minstd_rand random;
  CodeObject& code;
  const Descriptor& descriptor;
  u32 blocks, threads;
  Packet packet;
  std::vector<u8> arguments;

  void start(Block& block, u32 number) {
    block.waves.resize((threads + LANES - 1) / LANES);
    for (int index = 0; Wave& wave : block.waves) {
      wave.index = index++;
      wave.shared = &block.shared;
      wave.pc = u64(&descriptor) + descriptor.entry;
      wave.scratch.fill(std::vector<u8>(descriptor.scratch_bytes, 0x7b));
      wave.vectors.resize(descriptor.vector_registers());
      for (u32& scalar : wave.scalars) scalar = random();
      for (Lanes& lanes : wave.vectors) lanes.fill(random());
      pass_inputs(wave, number);
    }
  }

  // v0 holds the thread's number. The first scalars hold the pointers that the kernel asks for,
  // and then the block's coordinates.
  void pass_inputs(Wave& wave, u32 block) {
    const u32 first_thread = wave.index * LANES;
    for (int lane = 0; lane < LANES; ++lane) wave.vectors[0][lane] = first_thread + lane;
    wave.write({EXEC, 2}, ~0ull >> (LANES - std::min<u32>(LANES, threads - first_thread)));

    const u64 pointers[] = {u64(&packet), /*queue=*/0, u64(arguments.data()), /*launch's id=*/0};
    if (descriptor.wanted_pointers & ~0b11110) throw Fault("it asks for unknown inputs");
    int next = 0;
    for (int i = 0; i < 4; ++i) {
      if (descriptor.wanted_pointers >> (1 + i) & 1) wave.write({next, 2}, pointers[i]), next += 2;
    }
    for (int axis = 0; axis < 3; ++axis) {
      if (descriptor.resources_2 >> (7 + axis) & 1) wave.scalars[next++] = axis == 0 ? block : 0;
    }
  }

  // Gives each wave a turn. Returns whether any could run.
  bool advance(Block& block) {
    bool has_run = false;
    for (Wave& wave : block.waves) {
      if (wave.state == Wave::SLEEPING && now() > wave.slept_at + SLEEP_TICKS) {
        wave.state = Wave::RUNNING;
      }
      has_run |= wave.state == Wave::RUNNING;
      // Mostly short, to interleave finely, and now and then long, so that one gets far ahead.
      const int steps = random() % (random() % 4 ? 16 : 400);
      for (int i = 0; i < steps && wave.state == Wave::RUNNING; ++i) code.step(wave);
    }
    if (block.is_at_barrier()) {
      block.shared.pass_barrier();
      for (Wave& wave : block.waves) {
        if (wave.state == Wave::AT_BARRIER) wave.state = Wave::RUNNING;
      }
    }
    return has_run;
  }
};

}  // namespace cdna
