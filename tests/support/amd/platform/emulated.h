// Runs platform/hip.h on the CPU. Each thread of a block is a fiber, which gives way wherever it
// has to meet others. A wave that does not meet in full ends the process.
#pragma once

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#include "config.h"

extern "C" char __start_shared_memory[], __stop_shared_memory[];

namespace emulated {

struct Meeting {
  int arrived, round;
};

static int thread, threads, block, blocks, running, idle_turns;
static void (*kernel)(void**);
static void** parameters;
static jmp_buf scheduler, fibers[1024];
static Meeting block_meeting, wave_meetings[32], *awaited[1024];
static int awaited_round[1024], offers[1024];
static bool finished[1024];

static void give_way() {
  if (!_setjmp(fibers[thread])) _longjmp(scheduler, 1);
}

static void meet(Meeting& meeting, int size) {
  awaited[thread] = &meeting, awaited_round[thread] = meeting.round;
  if (++meeting.arrived == size) meeting.arrived = 0, ++meeting.round;
  give_way();
  awaited[thread] = nullptr;
}

static void meet_wave() { meet(wave_meetings[thread / EMULATED_WAVE], EMULATED_WAVE); }

template <class Read>
static auto exchange(int offer, Read read) {
  offers[thread] = offer;
  meet_wave();
  const auto result = read(offers + thread - thread % EMULATED_WAVE);
  meet_wave();
  return result;
}

static int permute(int address, int value) {
  return exchange(value, [&](int* wave) { return wave[unsigned(address) / 4 % EMULATED_WAVE]; });
}

static unsigned long long ballot(bool vote) {
  return exchange(vote, [](int* wave) {
    unsigned long long votes = 0;
    for (int i = 0; i < EMULATED_WAVE; ++i) votes |= (unsigned long long)wave[i] << i;
    return votes;
  });
}

static unsigned long long ticks() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 100000000ull + time.tv_nsec / 10;
}

// E4M3 by its definition, so that it shares nothing with soft_float.h.
static float from_fp8(unsigned code) {
  const int size = code & 0x7f, exponent = size >> 3;
  if (ll_ep::FNUZ ? (code & 0xff) == 0x80 : size == 0x7f) return __builtin_nanf("");
  const float value = (size % 8 + (exponent ? 8 : 0)) * float(1 << (exponent ? exponent : 1));
  return (code & 0x80 ? -value : value) / (1024 << ll_ep::FNUZ);
}

static unsigned to_fp8(float value) {
  const float size = __builtin_fabsf(value);
  if (!(size <= ll_ep::fp8_max(ll_ep::FNUZ))) return 0x7f + ll_ep::FNUZ;
  unsigned code = 0;
  while (from_fp8(code) < size) ++code;
  if (code > 0) {
    const float middle = (from_fp8(code - 1) + from_fp8(code)) / 2;
    code -= size < middle || (size == middle && code % 2);
  }
  return code | (__builtin_signbit(value) && (code || !ll_ep::FNUZ)) << 7;
}

static void fiber() {
  for (;; finished[thread] = true, --running) give_way(), kernel(parameters);
}

static void run_block() {
  static int started;
  for (; started < threads; ++started) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(1 << 16), 0, 1 << 16};
    makecontext(&context, fiber, 0);
    thread = started;
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  memset(__start_shared_memory, 0x7b, __stop_shared_memory - __start_shared_memory);
  memset(finished, 0, sizeof finished);
  // Odd blocks go backwards, so that a missing barrier shows whichever side it is on.
  static int turn;
  for (running = threads, turn = idle_turns = 0; running > 0; ++turn) {
    thread = block % 2 ? threads - 1 - turn % threads : turn % threads;
    if (finished[thread] || (awaited[thread] && awaited[thread]->round == awaited_round[thread])) {
      if (++idle_turns > threads) fputs("threads wait at different places\n", stderr), abort();
    } else if (idle_turns = 0; !_setjmp(scheduler)) {
      _longjmp(fibers[thread], 1);
    }
  }
}

}  // namespace emulated

#define shared section("shared_memory")
#define __builtin_amdgcn_workitem_id_x() emulated::thread
#define __builtin_amdgcn_workgroup_size_x() emulated::threads
#define __builtin_amdgcn_workgroup_id_x() emulated::block
#define __builtin_amdgcn_grid_size_x() (emulated::blocks * emulated::threads)
#define __builtin_amdgcn_fence(order, scope) __atomic_thread_fence(order)
#define __builtin_amdgcn_s_waitcnt(counts)
#define __builtin_amdgcn_s_barrier() emulated::meet(emulated::block_meeting, emulated::threads)
#define __builtin_amdgcn_wave_barrier emulated::meet_wave
#define __builtin_amdgcn_ds_bpermute emulated::permute
#define __builtin_amdgcn_ballot_w64 emulated::ballot
#define __builtin_amdgcn_s_memrealtime emulated::ticks
#define __builtin_amdgcn_s_sleep(time) emulated::give_way()
#define __builtin_amdgcn_cvt_f32_fp8(code, byte) emulated::from_fp8(code)
#define __builtin_amdgcn_cvt_pk_fp8_f32(a, b, ...) (emulated::to_fp8(a) | emulated::to_fp8(b) << 8)
#define __HIP_MEMORY_SCOPE_WORKGROUP 3
#define __HIP_MEMORY_SCOPE_SYSTEM 5

#include "platform/hip.h"

#undef KERNEL
#define KERNEL(name, ...)                                                                         \
  extern "C" __attribute__((visibility("default"))) void LL_EP_SYMBOL_##name(                     \
      int blocks, int threads, void** parameters) {                                               \
    emulated::kernel = [](void** p) {                                                             \
      ll_ep::__VA_ARGS__(*(ll_ep::Rank*)p[0], *(ll_ep::arguments::name*)p[1]);                    \
    };                                                                                            \
    emulated::parameters = parameters, emulated::blocks = blocks, emulated::threads = threads;    \
    for (emulated::block = 0; emulated::block < blocks; ++emulated::block) emulated::run_block(); \
  }

#include "../rocshmem_device.h"
