// Threads post through csrc/transport/mlx5.h to one small queue. Another plays its NIC, with the
// decoder of tools/softnet. It prints what it has found wrong, or "exact".
#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "entries.h"
#include "platform/base.h"

#define DEVICE inline
#define ROLLED
#define EXPECT(x) \
  if (!(x)) printf("%s fails\n", #x), fflush(stdout), _Exit(1)

// All that mlx5.h takes from a platform. Yielding lets threads meet at every step.
namespace ll_ep {
u64 load_flag(const u64* flag) { return sched_yield(), __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
void store_flag(u64* flag, u64 value) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); }
void device_release_fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
u64 atomicAdd(u64* word, u64 amount) { return __sync_fetch_and_add(word, amount); }
u32 atomicCAS(u32* word, u32 old, u32 value) {
  return __sync_val_compare_and_swap(word, old, value);
}
}  // namespace ll_ep

#include "transport/mlx5.h"

using namespace ll_ep;

constexpr int POSTERS = 4, ROUNDS = 40, LOG_DEPTH = 3, LOG_GRANULE = 10, GRANULE = 1 << LOG_GRANULE;
constexpr int GRANULES = mlx5::MAX_GRANULES, PART = GRANULES * GRANULE / POSTERS, NUMBER = 77;
constexpr u64 START = 65536 - 100;  // the NIC's index soon wraps

alignas(16) u8 heaps[2][GRANULES * GRANULE];
mlx5::Segment entries[mlx5::ENTRY_SEGMENTS << LOG_DEPTH];
mlx5::Counters counters = {0, 0, START, START, START};
u64 doorbell, completion = softnet::completion_word(START - 1, softnet::FINE);
u32 record;
softnet::Span spans[REGIONS];
std::atomic<bool> peer_is_dead;

// Each granule of each heap has a key of its own.
mlx5::Connection connect() {
  mlx5::Connection connection = {entries, &counters, &record, &doorbell, &completion};
  connection.to_remote = heaps[1] - heaps[0], connection.first_granule = u64(heaps[0]);
  connection.number = NUMBER, connection.depth = 1 << LOG_DEPTH;
  connection.log2_granule = LOG_GRANULE;
  for (int granule = 0; granule < GRANULES; ++granule) {
    for (int rank : {0, 1}) {
      const u64 address = u64(heaps[rank] + granule * GRANULE);
      spans[2 * granule + rank] = {address, GRANULE, address, rank};
    }
    connection.keys[granule] = {htobe32(2 * granule + 1), htobe32(2 * granule + 2)};
  }
  return connection;
}

void play_nic() {
  const softnet::Ring ring = {(softnet::Segment*)entries, 0, 1, NUMBER, LOG_DEPTH};
  // It starts late, or some schedules would never fill the queue.
  while (load_flag(&counters.reserved) <= START + (1 << LOG_DEPTH)) continue;
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  for (u16 index = START; !peer_is_dead;) {
    const u64 rung = load_flag(&doorbell);
    if (!rung || index == u16(be32toh(rung) >> 8)) continue;
    EXPECT(be32toh(rung >> 32) == NUMBER << 8);
    EXPECT(short(be32toh(*(volatile u32*)&record) - index) > 0);
    softnet::Fetched fetched = {};
    memcpy(fetched.block, segment_of(ring, index, 0), sizeof fetched.block);
    const softnet::Decoded entry = decode(ring, index, fetched, spans);
    const auto [to, from, bytes, op] = entry.transfer;
    EXPECT(entry.is_good);
    if (op == softnet::COPY || op == softnet::COPY_WORD) memcpy((u8*)to, (u8*)from, bytes);
    if (op == softnet::SET_WORD) store_flag((u64*)to, from);
    if (op == softnet::ADD_WORD) atomicAdd((u64*)to, from);
    if (entry.wants_completion) store_flag(&completion, completion_word(index, softnet::FINE));
    ++index;
  }
  store_flag(&completion, completion_word(u16(counters.written - 4), softnet::NO_ANSWER));
}

void post(const mlx5::Connection& connection, u8* part, u64 seed) {
  std::mt19937_64 random(seed);
  u64 *word = (u64*)part, *answer = word + 1;
  for (int round = 0; round < ROUNDS; ++round) {
    const u64 bytes = random() % (GRANULE / 8) * 16, start = random(), amount = random();
    const auto place = [&] { return part + 16 + random() % ((PART - 16 - bytes) / 16) * 16; };
    u8 *from = place(), *to = place();
    for (u64 i = 0; i < bytes; ++i) from[i] = random();
    mlx5::set(connection, word, start);
    mlx5::put_and_add(connection, to, from, bytes, word, amount);
    mlx5::get(connection, answer, word);
    while (mlx5::is_busy(connection)) continue;
    EXPECT(*answer == start + amount);
    EXPECT(memcmp(to + connection.to_remote, from, bytes) == 0);
  }
}

int main(int, char** argv) {
  const mlx5::Connection connection = connect();
  std::thread nic(play_nic);
  std::vector<std::thread> posters;
  for (int i = 0; i < POSTERS; ++i) {
    posters.emplace_back(post, connection, heaps[0] + i * PART, atoll(argv[1]) + i);
  }
  for (std::thread& poster : posters) poster.join();
  peer_is_dead = true;
  nic.join();
  for (int i = 0; i < 4 << LOG_DEPTH; ++i) mlx5::set(connection, (u64*)heaps[0], i);
  EXPECT(!mlx5::is_busy(connection));
  puts("exact");
}
