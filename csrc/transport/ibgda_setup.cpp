// A program of its own, which fills in a heap's links from NVSHMEM's state and proves them.
//
// That state is no public interface. So NVSHMEM first posts each kind of message itself, and mlx5.h
// must write the same bytes in a rehearsal. Only then does a NIC get an entry of ours.
#include "transport/ibgda_links.h"
#include "transport/nvshmem_headers.h"

namespace ll_ep::mlx5 {

using Queue = nvshmemi_ibgda_device_qp_t;
#define JOB nvshmemi_device_state_d
#define NIC nvshmemi_ibgda_device_state_d

// Why mlx5.h cannot serve this heap, if it cannot.
DEVICE const char* obstacle(u64 granules) {
  if (NIC.use_async_postsend) return "a CPU thread rings the doorbells";
  if (!NIC.nic_buf_on_gpumem) return "the queues are in host memory";
  if (JOB.symmetric_heap_kind || JOB.enable_rail_opt) return "the heap is in host memory";
  if (NIC.num_devices_initialized != 1) return "a rank has several NICs";
  if (NIC.num_rc_per_pe == 0) return "NVSHMEM_IBGDA_NUM_RC_PER_PE is 0";
  if (granules > MAX_GRANULES) return "NVSHMEM_CUMEM_GRANULARITY is too small for this heap";
  if (NIC.log2_cumem_granularity > 30) return "NVSHMEM_CUMEM_GRANULARITY is above 1 GiB";
  return nullptr;
}

DEVICE Queue& queue_to(int pe, int number) {
  constexpr bool IS_BY_PE = NVSHMEM_VENDOR_MAJOR_VERSION == 3 && NVSHMEM_VENDOR_MINOR_VERSION < 5;
  return NIC.globalmem.rcs[IS_BY_PE ? pe * NIC.num_rc_per_pe + number : number * JOB.npes + pe];
}

// The first keys lie in constant memory, and the others in an array of their own.
template <u64 FIRST>
DEVICE u32 key_at(const nvshmemi_ibgda_device_key_t (&first)[FIRST],
                  const nvshmemi_ibgda_device_key_t* others, u64 index) {
  return index < FIRST ? first[index].key : others[index - FIRST].key;
}

struct Granules {
  u64 first, count;

  DEVICE Granules(const void* begin, const u8* end)
      : first(index_of((const u8*)begin)), count(index_of(end - 1) - first + 1) {}

  static DEVICE u64 index_of(const u8* address) {
    return u64(address - (u8*)JOB.heap_base) >> NIC.log2_cumem_granularity;
  }
};

// The rehearsals check the offsets of the counters, by what NVSHMEM has left in them.
DEVICE Connection connection_through(Queue& queue, int pe, Granules granules) {
  Connection connection = {};
  connection.entries = (Segment*)queue.tx_wq.wqe;
  connection.counters = (Counters*)&queue.mvars;
  connection.record = queue.tx_wq.dbrec;
  connection.doorbell = (u64*)queue.tx_wq.bf;
  connection.completion = (const u64*)queue.tx_wq.cq->cqe + 7;
  connection.sink = u64(queue.ibuf.buf);
  connection.to_remote = u64(JOB.peer_heap_base_remote[pe]) - u64(JOB.heap_base);
  connection.first_granule = u64(JOB.heap_base) + (granules.first << NIC.log2_cumem_granularity);
  connection.sink_key = queue.ibuf.lkey;
  connection.number = queue.qpn;
  connection.depth = queue.tx_wq.nwqes;
  connection.log2_granule = NIC.log2_cumem_granularity;
  for (u64 i = 0; i < granules.count; ++i) {
    const u64 granule = granules.first + i;
    connection.keys[i] = {key_at(NIC.constmem.lkeys, NIC.globalmem.lkeys, granule),
                          key_at(NIC.constmem.rkeys, NIC.globalmem.rkeys, granule * JOB.npes + pe)};
  }
  return connection;
}

// A queue that no NIC reads.
struct Stage {
  static constexpr u32 DEPTH = 4;
  Segment entries[DEPTH * ENTRY_SEGMENTS];
  Counters counters;
  u32 record;
  u64 doorbell, completion;
};
__device__ Stage stage;

// Inline data ends before its segment does, and NVSHMEM leaves the rest as it was.
DEVICE bool is_same_entry(const Segment* ours, const Segment* theirs) {
  const u32 segments = big_endian(ours[0].words[1]) & 0x3f;
  const bool is_inline = segments == 3 && big_endian(ours[2].words[0]) & INLINE;
  for (u32 i = 0; i < 4 * segments - is_inline; ++i) {
    if (((const u32*)ours)[i] != ((const volatile u32*)theirs)[i]) return false;
  }
  return true;
}

// Whether post(connection) gives the last `count` entries of a queue, and its counters and record.
template <class Post>
DEVICE bool repeats_last(const Connection& real, u32 count, Post post) {
  const volatile Counters& counters = *real.counters;
  const u64 end = counters.written, first = end - count;
  if (end < count) return false;
  stage.counters = {0, 0, first, first, first};
  stage.completion = u64(big_endian(u16(first - 1) << 16)) << 32;
  Connection staged = real;
  staged.entries = stage.entries;
  staged.depth = Stage::DEPTH;
  staged.counters = &stage.counters;
  staged.record = &stage.record;
  staged.doorbell = &stage.doorbell;
  staged.completion = &stage.completion;
  post(staged);

  const volatile Counters& ours = stage.counters;
  bool is_same = ours.reserved == counters.reserved && ours.written == end &&
                 ours.announced == counters.announced && ours.lock == counters.lock &&
                 *(volatile u32*)staged.record == *(volatile u32*)real.record;
  for (u64 i = first; i < end; ++i) {
    is_same &= is_same_entry(stage.entries + ENTRY_SEGMENTS * (i % Stage::DEPTH),
                             real.entries + ENTRY_SEGMENTS * (i % real.depth));
  }
  return is_same;
}

// The set-up of the link to one PE. Only a wave's first thread runs it, but for one call.
struct Setup {
  u8* heap;
  Granules granules;
  int pe;
  u64 deadline_ns;

  DEVICE Link& here() const { return link_to(heap, pe); }
  DEVICE Link& there() const { return link_to(heap, JOB.mype); }

  // Which of the PE's queues ends in what `post` would write, or -1.
  template <class Post>
  DEVICE int find(u32 count, Post post) const {
    for (int number = 0; number < NIC.num_rc_per_pe; ++number) {
      const Connection real = connection_through(queue_to(pe, number), pe, granules);
      if (repeats_last(real, count, post)) return number;
    }
    return -1;
  }

  // Called by a whole wave. The link gets the queue that NVSHMEM's put has taken, and `unique`
  // makes sure that this is the one to this PE.
  DEVICE bool matches_nvshmem(u64 unique) const {
    Trial &local = here().sample, &remote = there().sample;
    u8 *to = (u8*)remote.target, *from = (u8*)local.source;
    u64 *word = &remote.word, *answer = local.answers;
    nvshmemx_putmem_signal_nbi_warp(to, from, sizeof local.source, (NvshmemWord*)word, unique,
                                    NVSHMEM_SIGNAL_ADD, pe);
    sync_wave();
    if (thread() != 0) return true;
    const int queue = find(2, [&](const Connection& connection) {
      put_and_add(connection, to, from, sizeof local.source, word, unique);
    });
    if (queue < 0) return false;
    here().connection = connection_through(queue_to(pe, queue), pe, granules);

    nvshmem_uint64_p((NvshmemWord*)word, unique, pe);
    if (find(1, [&](const Connection& c) { set(c, word, unique); }) < 0) return false;
    nvshmem_getmem_nbi(answer, word, sizeof *word, pe);
    return find(1, [&](const Connection& c) { get(c, answer, word); }) >= 0;
  }

  template <class Condition>
  DEVICE bool comes_true(Condition holds) const {
    while (!holds()) {
      if (now_ns() > deadline_ns || Completion(here().connection).has_failed()) return false;
    }
    return true;
  }

  // Sets a word, puts and adds to it, and reads all that back. The peer need do nothing.
  DEVICE bool carries_a_put(u64 unique) const {
    const Connection& connection = here().connection;
    Trial &local = here().proof, &remote = there().proof;
    const u64 expected[] = {unique, ~unique, 3 * unique};
    const auto is_done = [&] { return !is_busy(connection); };
    for (int i = 0; i < 2; ++i) local.source[i] = expected[i];
    for (int i = 0; i < 3; ++i) store_flag(local.answers + i, ~expected[i]);
    set(connection, &remote.word, unique);
    if (!comes_true(is_done)) return false;
    put_and_add(connection, (u8*)remote.target, (u8*)local.source, sizeof local.source,
                &remote.word, 2 * unique);
    if (!comes_true(is_done)) return false;
    const u64* places[] = {remote.target, remote.target + 1, &remote.word};
    for (int i = 0; i < 3; ++i) get(connection, local.answers + i, places[i]);
    for (int i = 0; i < 3; ++i) {
      if (!comes_true([&] { return load_flag(local.answers + i) == expected[i]; })) return false;
    }
    return comes_true(is_done);
  }
};

}  // namespace ll_ep::mlx5

using namespace ll_ep;

// What the host reads; see ll_ep/_transports/ibgda.py.
extern "C" {
__device__ u64 link_bytes = sizeof(mlx5::Link);
__device__ char obstacle[128];       // empty if there is none
__device__ i64 unreachable_pe = -1;  // the first whose proof has failed
}

// Runs as one wave. `secret` is random, so that nothing which is left in memory passes for a proof.
extern "C" __global__ void set_up_links(u8* heap, u64 heap_bytes, u64 secret, u64 patience_ns) {
  const mlx5::Granules granules(&mlx5::link_to(heap, JOB.npes - 1), heap + heap_bytes);
  const u64 deadline_ns = now_ns() + patience_ns;
  const char* problem = mlx5::obstacle(granules.count);
  for (int step = 1; step < JOB.npes && !problem; ++step) {
    const int pe = (JOB.mype + step) % JOB.npes;
    if (nvshmem_ptr(heap, pe)) continue;
    const mlx5::Setup setup = {heap, granules, pe, deadline_ns};
    if (wave_or(!setup.matches_nvshmem(secret + pe))) {
      problem = "NVSHMEM's queue entries differ from ll_ep's";
    } else if (wave_or(thread() == 0 && !setup.carries_a_put(secret + pe))) {
      unreachable_pe = pe;
      return;
    }
  }
  for (int i = 0; problem && problem[i]; ++i) obstacle[i] = problem[i];
}
