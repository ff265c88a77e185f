// Posts to a send queue of an mlx5 NIC, which NVSHMEM's IBGDA transport has connected to a peer.
//
// The entries are those that NVSHMEM would write, and the queue's counters and lock are used as
// NVSHMEM uses them, so other libraries can post to the same queue. What is saved is its choosing
// of a queue, two of its atomics and a fence. Any thread of any kernel may post, at any time.
//
// A place in the peer's heap is named by its address in this rank's own.
#pragma once

#include "platform/device.h"

namespace ll_ep::mlx5 {

// NVSHMEM registers its heap in granules, by default of 512 MiB, and each may have its own keys.
constexpr int MAX_GRANULES = 16;

struct alignas(16) Segment {
  u32 words[4];  // big-endian, but for inline data
};
constexpr int ENTRY_SEGMENTS = 4;

// How far the posters of a queue have come, in entries since it was made.
struct Counters {
  u32 unused, lock;  // held while the NIC is being told
  u64 reserved, written, announced;
};

struct Keys {
  u32 local, remote;  // big-endian
};

// All that it takes to reach one heap of one peer. ibgda_setup.cpp fills it in.
struct alignas(128) Connection {
  Segment* entries;
  Counters* counters;
  u32* record;            // of the last doorbell
  u64* doorbell;          // in the NIC
  const u64* completion;  // the end of the latest one, which the NIC overwrites
  u64 sink;               // where atomics return their old values
  u64 to_remote;          // added to an address here, it gives the peer's
  u64 first_granule;      // its address here
  u32 sink_key, number, depth, log2_granule;
  Keys keys[MAX_GRANULES];
};

enum Opcode : u32 { WRITE = 0x08, READ = 0x10, ADD_8_BYTES = 0x09000015 };
constexpr u32 WANTS_COMPLETION = 0x08, INLINE = 0x80000000;

DEVICE u32 big_endian(u32 word) {
  return word << 24 | (word & 0xff00) << 8 | (word >> 8 & 0xff00) | word >> 24;
}

// The latest completion of a queue. After one error, such as a peer that has not answered for all
// of the NIC's retries, the queue is closed for good and the NIC reads nothing more for it.
struct Completion {
  u64 word;

  DEVICE Completion(const Connection& connection) : word(load_flag(connection.completion)) {}
  DEVICE bool has_failed() const { return word >> 60 == 0xd; }

  // How many of the queue's first `count` entries are incomplete. The NIC counts in 16 bits.
  DEVICE u16 incomplete(u64 count) const { return count - 1 - (big_endian(word >> 32) >> 16); }
};

// Whether anything that has been posted is incomplete, and may yet complete.
DEVICE bool is_busy(const Connection& connection) {
  const u64 written = load_flag(&connection.counters->written);
  const Completion latest(connection);
  return !latest.has_failed() && u16(latest.incomplete(written) - 1) < connection.depth;
}

// Some consecutive entries of a queue, from their reservation to their doorbell.
class Posting {
 public:
  DEVICE Posting(const Connection& connection, u32 entries)
      : connection(connection),
        counters(connection.counters),
        first(atomicAdd(&counters->reserved, u64(entries))),
        next(first),
        end(first + entries),
        written(load_flag(&counters->written)) {
    // Credits keep ll_ep from filling a queue. If others do, this ends with the NIC's retries.
    Completion latest(connection);
    ROLLED
    while (latest.incomplete(end) > connection.depth && !latest.has_failed()) {
      latest = Completion(connection);
    }
  }

  DEVICE void copy(Opcode opcode, const void* remote, const void* local, u32 bytes) {
    begin_entry(opcode, 3, remote)[2] = local_segment(u64(local), keys_of(local).local, bytes);
  }

  DEVICE void set(const u64* word, u64 value) {
    begin_entry(WRITE, 3, word)[2] = {{big_endian(INLINE | 8), u32(value), u32(value >> 32), 0}};
  }

  DEVICE void add(const u64* word, u64 amount) {
    Segment* entry = begin_entry(ADD_8_BYTES, 4, word);
    entry[2] = {{big_endian(amount >> 32), big_endian(amount), 0, 0}};
    entry[3] = local_segment(connection.sink, connection.sink_key, 8);
  }

  // The first fence also covers the bytes to be sent, if this thread has written them or has passed
  // a barrier with the threads that have.
  DEVICE void ring() {
    u32* const record = connection.record;
    u64* const doorbell = connection.doorbell;
    const u32 number = connection.number;
    ROLLED
    while (written != first) written = load_flag(&counters->written);
    bool has_lock = atomicCAS(&counters->lock, 0, 1) == 0;
    device_release_fence();
    ROLLED
    while (!has_lock) has_lock = atomicCAS(&counters->lock, 0, 1) == 0;
    store_flag(&counters->announced, end);
    *(volatile u32*)record = big_endian(u16(end));
    device_release_fence();
    store_flag(doorbell, u64(big_endian(number << 8)) << 32 | big_endian(u16(end) << 8));
    *(volatile u32*)&counters->lock = 0;
    store_flag(&counters->written, end);
  }

 private:
  const Connection& connection;
  Counters* const counters;
  const u64 first;
  u64 next;
  const u64 end;
  u64 written;  // as last seen

  DEVICE Keys keys_of(const void* address) const {
    return connection.keys[(u64(address) - connection.first_granule) >> connection.log2_granule];
  }

  static DEVICE Segment local_segment(u64 address, u32 key, u32 bytes) {
    return {{big_endian(bytes), key, big_endian(address >> 32), big_endian(address)}};
  }

  // Only the last entry of a posting asks for a completion.
  DEVICE Segment* begin_entry(Opcode opcode, u32 segments, const void* remote) {
    const u64 index = next++, address = u64(remote) + connection.to_remote;
    const u32 key = keys_of(remote).remote;
    Segment* entry = connection.entries + ENTRY_SEGMENTS * (index & (connection.depth - 1));
    entry[0] = {{big_endian(u16(index) << 8 | opcode),
                 big_endian(connection.number << 8 | segments),
                 big_endian(next == end ? WANTS_COMPLETION : 0), 0}};
    entry[1] = {{big_endian(address >> 32), big_endian(address), key, 0}};
    return entry;
  }
};

// The add lands after the bytes, of which there may be none. A write must lie within one granule at
// either end, so now and then it takes several.
DEVICE void put_and_add(const Connection& connection, u8* to, const u8* from, u64 bytes, u64* word,
                        u64 amount) {
  const u64 origin = connection.first_granule, granule = 1ull << connection.log2_granule;
  const auto room = [&](const u8* at) { return granule - ((u64(at) - origin) & (granule - 1)); };
  ROLLED
  do {
    const u64 part = lesser(bytes, lesser(room(to), room(from)));
    Posting posting(connection, (part > 0) + (part == bytes));
    if (part > 0) posting.copy(WRITE, to, from, part);
    if (part == bytes) posting.add(word, amount);
    posting.ring();
    to += part, from += part, bytes -= part;
  } while (bytes > 0);
}

DEVICE void set(const Connection& connection, u64* word, u64 value) {
  Posting posting(connection, 1);
  posting.set(word, value);
  posting.ring();
}

DEVICE void get(const Connection& connection, u64* to, const u64* word) {
  Posting posting(connection, 1);
  posting.copy(READ, word, to, sizeof *word);
  posting.ring();
}

}  // namespace ll_ep::mlx5
