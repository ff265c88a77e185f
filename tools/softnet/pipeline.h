// The kernel that plays the NICs, with a block for each. Its warps form a pipeline:
//   fetchers  watch the doorbell records of 32 queues each, and decode new entries into a ring
//   copiers   move the bytes, a packet for each in turn
//   lander    applies words, once all earlier bytes are there and the wire's time has passed
//   acker     writes completions
//   watcher   brings news from the host, whose memory is too slow for the others to poll
// A port's messages leave one after another at the wire's rate, and fly at the same time.
#pragma once
#include "entries.h"

namespace softnet {

using u32 = uint32_t;
using u64 = unsigned long long;

// With more threads the fetchers spill registers, which adds up to 2 us to a proxy's message.
constexpr u32 THREADS = 768, FETCHERS = QUEUES / 32, COPIERS = THREADS / 32 - FETCHERS - 3;
constexpr u32 RING = 384, PACKET = 4096, ALL = ~0u;
constexpr u64 ORPHANED_NS = 10'000'000'000, MESSAGE_NS = 10;
// From seeing a doorbell to landing its signal. A GPU's message then takes about 5 us from the end
// of its call. The proxy's takes 7, nearly all of it in crossing PCIe and in this pipeline.
constexpr u64 GPU_FLIGHT_NS = 3900, HOST_FLIGHT_NS = 1500;
static_assert(GPU_QUEUES % 32 == 0 && HOST_QUEUES % 32 == 0, "no warp polls both kinds of memory");

// One direction between two ports, which are NO_PORT if all links are sound.
constexpr int NO_PORT = PORTS;
struct BadLink {
  int from, to;
  float more_ns_per_byte;
  u32 late_ns;
};

struct Model {
  float ns_per_byte;
  u64 latency_ns, jitter_ns, reorder_ns, retry_ns;
  BadLink bad;
};

struct Work {
  Transfer transfer;
  u64 completion;  // where to write one, if not 0
  u64 leaves_ns, lands_ns;
  u32 first_packet;
  uint16_t index;
  Syndrome syndrome;
};

// What a fetcher's lanes share about each queue.
struct Watched {
  Ring ring;
  u64 completion;
  bool has_failed;
};

// Works are counted from the kernel's start, in 64 bits since the ring's size is no power of 2.
struct Port {
  Work works[RING];
  Span spans[REGIONS];
  Watched watched[QUEUES];
  volatile u64 pushed, copied[COPIERS], landed, acked;
  volatile u64 batch_ends[2];  // of the copiers' last two
  volatile u64 wire_free_ns;
  volatile u32 packets, dead_ports, stops;
  u32 lock, idle_fetchers;
};
__shared__ Port port;

__device__ u64 now() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Those of CUDA are sequentially consistent, which takes longer.
__device__ void block_fence() { asm volatile("fence.acq_rel.cta;" ::: "memory"); }
__device__ void gpu_fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

__device__ u32 lane() { return threadIdx.x % 32; }

// Called by a whole warp, which leaves together.
template <class Condition>
__device__ void await(Condition holds) {
  while (!__all_sync(ALL, holds())) continue;
  block_fence();
}

// The sum over this lane and all lower ones.
__device__ u32 running_sum(u32 value) {
  for (u32 step = 1; step < 32; step *= 2) {
    const u32 lower = __shfl_up_sync(ALL, value, step);
    if (lane() >= step) value += lower;
  }
  return value;
}

__device__ u32 packets_of(const Transfer& transfer) {
  return transfer.op == COPY ? (transfer.bytes + PACKET - 1) / PACKET : 0;
}

// Appends the works of the first `count` lanes, and gives each its time on the wire.
__device__ void push(Work work, u32 count, u64 seen_ns, u64 flight_ns, u32 pause_ns,
                     const Model& model) {
  const bool is_mine = lane() < count;
  const u32 own_ns = is_mine ? MESSAGE_NS + u32(work.transfer.bytes * model.ns_per_byte) : 0;
  const u32 own_packets = is_mine ? packets_of(work.transfer) : 0;
  const u32 end_ns = running_sum(own_ns + pause_ns), end_packet = running_sum(own_packets);
  await([] { return lane() > 0 || atomicCAS(&port.lock, 0, 1) == 0; });
  const u64 first = port.pushed, start_ns = max(u64(port.wire_free_ns), seen_ns);
  const u32 packets = port.packets;
  await([&] { return first + count - port.acked <= RING; });
  work.leaves_ns = start_ns + end_ns - own_ns;
  work.lands_ns = start_ns + end_ns + flight_ns;
  work.first_packet = packets + end_packet - own_packets;
  if (is_mine) port.works[(first + lane()) % RING] = work;
  block_fence();
  __syncwarp();
  if (lane() < 31) return;
  port.wire_free_ns = start_ns + end_ns;
  port.packets = (packets + end_packet) % COPIERS;
  port.pushed = first + count;
  block_fence();
  atomicExch(&port.lock, 0);
}

// Lets each relaxed write of a pair land well before the one ahead of it. Returns the pause that
// this lane's work needs for that.
__device__ u32 overtake(Work& work, bool is_relaxed, u32 owner, const Model& model) {
  const u32 relaxed = __ballot_sync(ALL, is_relaxed);
  const bool has_next = __shfl_down_sync(ALL, owner, 1) == owner && (relaxed >> lane() & 3) == 3;
  const u32 able = __ballot_sync(ALL, has_next), passed = able & ~(able << 1);
  const bool is_first = passed >> lane() & 1, is_second = passed << 1 >> lane() & 1;
  const u32 other = lane() + is_first - is_second;
  const Transfer own = work.transfer;
  work.transfer = {__shfl_sync(ALL, own.to, other), __shfl_sync(ALL, own.from, other),
                   __shfl_sync(ALL, own.bytes, other), Op(__shfl_sync(ALL, int(own.op), other))};
  return is_second ? model.reorder_ns : 0;
}

// Takes the first packet off a long write, and returns it as a work of its own.
__device__ Work split_off_head(Transfer& transfer) {
  Work head = {};
  if (packets_of(transfer) <= 2) return head;
  head.transfer = {transfer.to, transfer.from, PACKET, COPY};
  transfer.to += PACKET, transfer.from += PACKET, transfer.bytes -= PACKET;
  return head;
}

__device__ Segment load(const Segment* segment) {
  const uint4 words = __ldcv((const uint4*)segment);
  return {words.x, words.y, words.z, words.w};
}

// Reads a block for each of the first `count` lanes. Four lanes read one together: separate reads
// of one line of host memory would cross PCIe one after another.
__device__ Fetched read_blocks(const Ring& ring, uint16_t index, u32 count) {
  Fetched fetched = {};
  if (lane() < count && threadIdx.x < GPU_QUEUES) {
    fetched.before = load(segment_of(ring, index, -4));
    fetched.after = load(segment_of(ring, index, 4));
  }
  const u64 own = u64(segment_of(ring, index, 0));
  for (u32 first = 0; first < count; first += 8) {
    const u32 wanting = first + lane() / 4;
    const auto* block = (const Segment*)__shfl_sync(ALL, own, wanting);
    const Segment part = wanting < count ? load(block + lane() % 4) : Segment{};
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 reader = 4 * (lane() % 8) + i;
      const Segment read = {__shfl_sync(ALL, part.x, reader), __shfl_sync(ALL, part.y, reader),
                            __shfl_sync(ALL, part.z, reader), __shfl_sync(ALL, part.w, reader)};
      if (lane() - first < 8) fetched.block[i] = read;
    }
  }
  return fetched;
}

// Decodes up to 32 of the blocks that wait in the lanes' queues, one in each lane. Returns how many
// of this lane's queue that were.
__device__ u32 take(u32 waiting, uint16_t consumed, u64 seen_ns, const Model& model) {
  const u32 end = running_sum(waiting), begin = end - waiting;
  const u32 count = min(__shfl_sync(ALL, end, 31), 32u);
  u32 owner = 0;  // the first lane whose end is above this lane's number
  for (u32 step = 16; step > 0; step /= 2) {
    if (__shfl_sync(ALL, end, owner + step - 1) <= lane()) owner += step;
  }
  Watched& queue = port.watched[threadIdx.x - lane() + owner];
  Work work = {};
  work.index = __shfl_sync(ALL, consumed - begin, owner) + lane();
  const Fetched fetched = read_blocks(queue.ring, work.index, count);
  Decoded entry = {{}, true};
  if (lane() < count && queue.has_failed) work.syndrome = NO_ANSWER;
  if (lane() < count && !queue.has_failed)
    entry = decode(queue.ring, work.index, fetched, port.spans);
  __syncwarp();
  if (!entry.is_good) {
    printf("nic: port %d, queue %d: entry %d is bad\n", blockIdx.x, queue.ring.number, work.index);
    work.syndrome = BAD_ENTRY, queue.has_failed = true;
  }
  work.transfer = entry.transfer;
  if (entry.wants_completion || work.syndrome) work.completion = queue.completion;
  u32 pause_ns = model.reorder_ns ? overtake(work, entry.is_relaxed, owner, model) : 0;
  const bool is_bad = queue.ring.port == model.bad.from && queue.ring.peer == model.bad.to;
  if (is_bad) pause_ns += u32(work.transfer.bytes * model.bad.more_ns_per_byte);
  const Work head = is_bad && model.bad.late_ns ? split_off_head(work.transfer) : Work{};
  const u64 flight_ns = threadIdx.x < GPU_QUEUES ? GPU_FLIGHT_NS : HOST_FLIGHT_NS;
  push(work, count, seen_ns, flight_ns + model.latency_ns, pause_ns, model);
  if (const bool is_late = head.transfer.op == COPY; __any_sync(ALL, is_late)) {
    push(head, count, seen_ns, flight_ns, is_late ? model.bad.late_ns : 0, model);
  }
  return min(end, 32u) - min(begin, 32u);
}

// For how long a queue's new entries stay unread. Jitter holds up one doorbell in four, before any
// source is read, so that a sender which reuses it too soon shows as well. For reordering, more
// entries get the time to join, since only those of one batch change places.
__device__ u64 delay_ns(const Model& model, u64& luck) {
  if (!model.jitter_ns) return model.reorder_ns;
  luck = luck * 6364136223846793005ull + 1442695040888963407ull;
  return model.reorder_ns + (luck >> 62 == 0 ? (luck >> 20) % model.jitter_ns : 0);
}

__device__ u64 address_of(const Nic* nic, Place place, u64 bytes) {
  if (!place.key) return u64(nic) + place.address;
  return translate(port.spans, place.key, blockIdx.x, place.address, bytes);
}

// A real NIC reads a queue's record when its doorbell rings. This polls the record instead: the
// doorbells are in host memory, and the NICs' process checks them at the end.
__device__ void fetch(Nic* nic, const Model& model) {
  Queue& queue = nic->queue[blockIdx.x][threadIdx.x];
  Watched& watched = port.watched[threadIdx.x];
  const volatile u32* record = nullptr;
  if (queue.is_ready) {
    __threadfence_system();  // the rank has written the rest before that flag
    const auto* segments = (Segment*)address_of(nic, queue.entries, 64 << queue.log_depth);
    watched.ring = {segments, int16_t(blockIdx.x), int16_t(queue.peer), int16_t(threadIdx.x + 1),
                    int16_t(queue.log_depth)};
    watched.completion = address_of(nic, queue.completion, 64);
    watched.has_failed = queue.has_failed;
    if (segments && watched.completion) record = (u32*)address_of(nic, queue.record, 4);
  }
  if (!__any_sync(ALL, record != nullptr)) return;
  const u32 peer_bit = record && queue.peer != ANY_PEER ? 1u << queue.peer : 0;
  u64 consumed = queue.consumed, luck = 977 * blockIdx.x + threadIdx.x + 1, held_until = 0;
  bool will_fail = false;
  const auto poll = [&] { return record ? *record : 0; };
  for (u32 polled = poll(); !__any_sync(ALL, port.stops);) {
    u32 waiting = record ? uint16_t(swapped(polled) - consumed) : 0;
    polled = poll();  // in flight while the entries are read
    if (!__any_sync(ALL, waiting)) continue;
    const u64 seen_ns = __shfl_sync(ALL, now(), 0);
    if (waiting && !held_until) {
      will_fail = port.dead_ports & peer_bit && !watched.has_failed;
      held_until = seen_ns + (will_fail ? model.retry_ns : delay_ns(model, luck));
    }
    if (seen_ns < held_until) waiting = 0;
    if (waiting && will_fail) watched.has_failed = true;
    __syncwarp();
    if (!__any_sync(ALL, waiting)) continue;
    const u32 taken = take(waiting, consumed, seen_ns, model);
    consumed += taken;
    if (waiting && taken == waiting) held_until = 0;
  }
  if (record) queue.consumed = consumed, queue.has_failed = watched.has_failed;
}

__device__ void copy_packet(u64 to, u64 from, u32 bytes) {
  if ((to | from | bytes) % 16) {
    for (u32 i = lane(); i < bytes; i += 32) ((volatile char*)to)[i] = ((volatile char*)from)[i];
    return;
  }
  uint4 held[PACKET / 512];
#pragma unroll
  for (u32 i = 0; i < PACKET / 512; ++i) {
    if (512 * i + 16 * lane() < bytes) held[i] = __ldcg((uint4*)from + 32 * i + lane());
  }
#pragma unroll
  for (u32 i = 0; i < PACKET / 512; ++i) {
    if (512 * i + 16 * lane() < bytes) __stcg((uint4*)to + 32 * i + lane(), held[i]);
  }
}

// The packets of all works go to the copiers in turn.
__device__ void copy_share(const Work& work, u32 copier) {
  const Transfer transfer = work.transfer;
  const u32 packets = packets_of(transfer);
  u32 packet = (copier + COPIERS - work.first_packet % COPIERS) % COPIERS;
  if (packet >= packets) return;
  await([&] { return now() >= work.leaves_ns; });
  for (; packet < packets; packet += COPIERS) {
    const u32 at = packet * PACKET;
    copy_packet(transfer.to + at, transfer.from + at, min(PACKET, transfer.bytes - at));
  }
  gpu_fence();
}

// Only the first copier polls. The others wait at a barrier, where they slow no other warp.
__device__ void copy(u32 copier) {
  for (u64 next = 0, batch = 0;; ++batch) {
    if (copier == 0) {
      await([&] { return port.pushed > next; });
      if (lane() == 0) port.batch_ends[batch % 2] = port.pushed;
      __syncwarp();
    }
    asm volatile("bar.sync 1, %0;" ::"n"(32 * COPIERS) : "memory");
    for (const u64 end = port.batch_ends[batch % 2]; next < end;) {
      const Work& work = port.works[next % RING];
      const bool is_last = work.transfer.op == STOP;
      copy_share(work, copier);
      __syncwarp();
      ++next;
      if (lane() == 0) port.copied[copier] = next;
      if (is_last) return;
    }
  }
}

// Done by one thread. Atomics return nothing.
__device__ void apply(const Transfer& word) {
  if (word.op == ADD_WORD) {
    if (word.bytes == 4) atomicAdd((u32*)word.to, u32(word.from));
    if (word.bytes == 8) atomicAdd((u64*)word.to, word.from);
    return;
  }
  const u64 value = word.op == COPY_WORD ? *(volatile u64*)word.from : word.from;
  if (word.bytes == 8 && word.to % 8 == 0) {
    *(volatile u64*)word.to = value;
  } else if (word.bytes == 4 && word.to % 4 == 0) {
    *(volatile u32*)word.to = value;
  } else {
    for (u32 i = 0; i < word.bytes; ++i) ((volatile char*)word.to)[i] = value >> 8 * i;
  }
  gpu_fence();  // a signal may follow
}

// Each lane looks at one work, and those before the first that is not due land together.
__device__ void land() {
  for (u64 first = 0;;) {
    const u32 ahead = port.copied[min(lane(), COPIERS - 1)] - first;
    const u32 copied = __reduce_min_sync(ALL, ahead);
    if (copied == 0) continue;
    block_fence();
    const Work& work = port.works[(first + lane()) % RING];
    const u32 late = ~__ballot_sync(ALL, lane() < copied && now() >= work.lands_ns);
    const u32 count = late ? __ffs(late) - 1 : 32;
    const Op op = lane() < count ? work.transfer.op : NOTHING;
    u32 words = __ballot_sync(ALL, op == COPY_WORD || op == SET_WORD || op == ADD_WORD);
    for (; words && lane() == 0; words &= words - 1) {
      apply(port.works[(first + __ffs(words) - 1) % RING].transfer);
    }
    first += count;
    block_fence();
    if (lane() == 0) port.landed = first;
    if (__any_sync(ALL, op == STOP)) return;
  }
}

// Only a completion's last 16 bytes are read. Of those for one queue, the last is enough.
__device__ void ack() {
  for (u64 first = 0;;) {
    await([&] { return port.landed > first; });
    const u32 count = __shfl_sync(ALL, min(port.landed - first, 32ull), 0);
    gpu_fence();
    const Work work = lane() < count ? port.works[(first + lane()) % RING] : Work{};
    const bool is_last = __match_any_sync(ALL, work.completion) >> lane() == 1;
    if (work.completion && is_last) {
      const u32 end = completion_word(work.index, work.syndrome) >> 32;
      __stcg((uint4*)work.completion + 3, uint4{0, swapped(work.syndrome), 0, end});
    }
    if (__any_sync(ALL, work.transfer.op == STOP)) return;
    first += count;
    if (lane() == 0) port.acked = first;
  }
}

// Stops the port if the NICs' process says so, or has been silent for too long.
__device__ void watch(const Nic* nic) {
  for (u64 pulse = 0, heard_ns = now();; __nanosleep(50000)) {
    port.dead_ports = nic->dead_ports;
    if (const u64 latest = nic->pulse; latest != pulse) pulse = latest, heard_ns = now();
    if (!pulse || now() > heard_ns + ORPHANED_NS) break;
  }
  port.stops = 1;
}

__global__ void __launch_bounds__(THREADS) serve(Nic* nic, Model model) {
  const u32 thread = threadIdx.x, warp = thread / 32;
  for (u32 i = thread; i < sizeof port / 4; i += THREADS) ((u32*)&port)[i] = 0;
  __syncthreads();
  if (thread < REGIONS) {
    const Region& r = nic->region[thread];
    const u64 at = r.at_nic ? r.at_nic + (r.address - r.base) : 0;
    port.spans[thread] = {r.address, r.bytes, at, r.port, r.is_relaxed};
  }
  if (thread == 0) port.dead_ports = nic->dead_ports;
  __syncthreads();
  if (warp < FETCHERS) {
    fetch(nic, model);
    if (__any_sync(ALL, lane() == 0 && atomicAdd(&port.idle_fetchers, 1) == FETCHERS - 1)) {
      push({{0, 0, 0, STOP}}, 1, 0, 0, 0, model);
    }
  } else if (warp < FETCHERS + COPIERS) {
    copy(warp - FETCHERS);
  } else if (warp == FETCHERS + COPIERS) {
    land();
  } else if (warp == FETCHERS + COPIERS + 1) {
    ack();
  } else if (lane() == 0) {
    watch(nic);
  }
}

}  // namespace softnet
