// Plays the NICs of one job. It is a process of its own, so that it shares no driver lock with a
// rank. One block serves each lane. with-softnet lists the settings.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "nic.h"

#define CHECK(call)           \
  if (cudaError_t e = (call)) \
  fprintf(stderr, "nic: %s: %s\n", #call, cudaGetErrorString(e)), exit(1)

constexpr uint64_t BATCH = 64, ORPHANED_NS = 10'000'000'000;

struct Model {
  int lanes;
  float bytes_per_ns;
  uint64_t latency_ns, jitter_ns, reorder_ns;
};

__device__ uint64_t now() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ void wait_until(uint64_t time) {
  while (now() < time) {
  }
}

// How many works to take next. None if the process says so, or has been silent for too long.
__device__ int await_work(const Nic* nic, const Lane& lane, uint64_t done) {
  for (uint64_t pulse = 0, heard = now();;) {
    for (int i = 0; i < 256; ++i) {
      if (const uint64_t waiting = lane.posted - done) return min(waiting, BATCH);
    }
    const uint64_t latest = nic->pulse;
    if (latest != pulse) pulse = latest, heard = now();
    if (!pulse || now() > heard + ORPHANED_NS) return 0;
  }
}

// Done by the whole block.
__device__ void copy(const Work& work) {
  constexpr int IN_FLIGHT = 4;
  const uint64_t thread = threadIdx.x, threads = blockDim.x, units = work.bytes / 16;
  if ((work.to | work.from | work.bytes) % 16 != 0) {
    for (uint64_t i = thread; i < work.bytes; i += threads) {
      ((volatile char*)work.to)[i] = ((volatile char*)work.from)[i];
    }
    return;
  }
  for (uint64_t first = thread; first < units; first += IN_FLIGHT * threads) {
    uint4 held[IN_FLIGHT];
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (first + i * threads < units) held[i] = __ldcg((uint4*)work.from + first + i * threads);
    }
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (first + i * threads < units) __stcg((uint4*)work.to + first + i * threads, held[i]);
    }
  }
}

// An aligned word moves in one piece, as it does on a real NIC.
__device__ void perform(const Work& work) {
  const bool is_word = work.bytes == 8 && (work.op != COPY || (work.to | work.from) % 8 == 0);
  if (work.op == COPY && !is_word) return copy(work);
  if (threadIdx.x > 0) return;
  if (work.op == ADD) {
    atomicAdd((unsigned long long*)work.to, work.from);
  } else if (is_word) {
    *(volatile uint64_t*)work.to = work.op == COPY ? *(volatile uint64_t*)work.from : work.from;
  } else if (work.bytes == 4) {
    *(volatile uint32_t*)work.to = work.from;
  } else {
    for (int i = 0; i < work.bytes; ++i) ((volatile char*)work.to)[i] = work.from >> 8 * i;
  }
}

// Holds one message in four up. That comes before its source is read, so that a sender which
// reuses the source too soon shows as well.
__device__ void jitter(const Model& model, uint64_t& luck) {
  luck = luck * 6364136223846793005ull + 1442695040888963407ull;
  if (threadIdx.x == 0 && luck >> 62 == 0) wait_until(now() + (luck >> 20) % model.jitter_ns);
  __syncthreads();
}

// Gives more works the time to join those that wait, since only those of one batch change places.
__device__ int gather_work(const Nic* nic, const Model& model, const Lane& lane, uint64_t done) {
  const int waiting = await_work(nic, lane, done);
  if (!waiting || !model.reorder_ns) return waiting;
  wait_until(now() + model.reorder_ns);
  return min(lane.posted - done, BATCH);
}

// Lets a write land well before the one ahead of it. Done by the whole block.
__device__ void overtake(const Model& model, const Work& work) {
  perform(work);
  __threadfence();
  __syncthreads();
  wait_until(now() + model.reorder_ns);
}

__global__ void __launch_bounds__(1024) serve(Nic* nic, Model model) {
  __shared__ Work batch[BATCH];
  __shared__ int count;
  Lane& lane = nic->lane[blockIdx.x / model.lanes][blockIdx.x % model.lanes];
  const int t = threadIdx.x;
  for (uint64_t done = lane.done, luck = blockIdx.x * 977 + 1, until = 0;;) {
    if (t == 0) count = gather_work(nic, model, lane, done), until = now() + model.latency_ns;
    __syncthreads();
    const int works = count;
    if (!works) return;
    if (t < 4 * works) {
      ((uint64_t*)batch)[t] = ((volatile uint64_t*)&lane.ring[(done + t / 4) % DEPTH])[t % 4];
    }
    if (t == 0) wait_until(until);
    __syncthreads();
    for (int i = 0; i < works; ++i) {
      const Work work = batch[i];
      if (model.reorder_ns && work.is_relaxed && i + 1 < works && batch[i + 1].is_relaxed) {
        overtake(model, batch[++i]);
      }
      if (model.jitter_ns) jitter(model, luck);
      if (t == 0) until = now() + uint64_t(work.bytes / model.bytes_per_ns);
      perform(work);
      __syncthreads();
      if (t == 0) {
        __threadfence();
        wait_until(until);
        if (model.jitter_ns || i == works - 1) lane.done = done + i + 1;
      }
      __syncthreads();
    }
    done += works;
  }
}

static volatile sig_atomic_t quit;

static double setting(const char* name, double otherwise) {
  return getenv(name) ? atof(getenv(name)) : otherwise;
}

static bool is_dead(int pid) {
  char text[300];
  snprintf(text, sizeof text, "/proc/%d/stat", pid);
  FILE* file = fopen(text, "r");
  if (!file) return true;
  const bool dead = !fgets(text, sizeof text, file) || strchr("ZX", strrchr(text, ')')[2]);
  fclose(file);
  return dead;
}

// A real NIC takes no processor. MPS grants processors in pairs, and a rank that got one beside a
// NIC would have fewer than it counts on. So the NICs fill whole pairs, unless their many lanes
// have to share them.
static void start_serving(Nic* nic, const Model& model, int ranks) {
  cudaDeviceProp gpu;
  cudaFuncAttributes kernel;
  CHECK(cudaGetDeviceProperties(&gpu, 0));
  CHECK(cudaFuncGetAttributes(&kernel, serve));
  cudaLaunchConfig_t launch = {dim3(ranks * model.lanes), dim3(model.lanes > 1 ? 256 : 1024)};
  cudaLaunchAttribute pairs = {cudaLaunchAttributeClusterDimension};
  pairs.val.clusterDim = {2, 1, 1};
  if (model.lanes == 1 && ranks % 2 == 0 && gpu.clusterLaunch) {
    launch.attrs = &pairs, launch.numAttrs = 1;
    launch.dynamicSmemBytes = gpu.sharedMemPerBlockOptin - kernel.sharedSizeBytes;
    CHECK(cudaFuncSetAttribute(serve, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               launch.dynamicSmemBytes));
  }
  CHECK(cudaLaunchKernelEx(&launch, serve, nic, model));
}

static void stop_serving(Nic* nic) {
  nic->pulse = 0;
  CHECK(cudaDeviceSynchronize());
  nic->pulse = 1;
}

// A process can open an allocation only once.
static void open_region(Nic* nic, Region& r) {
  for (const Region& other : nic->region) {
    if (other.state == OPEN && other.port == r.port && other.base == r.base)
      r.at_nic = other.at_nic;
  }
  if (!r.at_nic) {
    CHECK(cudaIpcOpenMemHandle((void**)&r.at_nic, *(cudaIpcMemHandle_t*)r.handle,
                               cudaIpcMemLazyEnablePeerAccess));
  }
  __sync_synchronize();
  r.state = OPEN;
}

static void report_messages(const Nic* nic, int ranks) {
  fprintf(stderr, "nic: messages from each port:");
  for (int port = 0; port < ranks; ++port) {
    uint64_t posted = 0;
    for (const Lane& lane : nic->lane[port]) posted += lane.posted;
    fprintf(stderr, " %lu", posted);
  }
  fprintf(stderr, "\n");
}

int main(int argc, char** argv) {
  const int ranks = argc == 2 ? atoi(argv[1]) : 0, parent = getppid();
  const Model model{int(setting("SOFTNIC_LANES", 1)), float(setting("SOFTNIC_GBPS", 45)),
                    uint64_t(1e3 * setting("SOFTNIC_LATENCY_US", 0)),
                    uint64_t(1e3 * setting("SOFTNIC_JITTER_US", 0)),
                    uint64_t(1e3 * setting("SOFTNIC_REORDER_US", 0))};
  if (!getenv("SOFTNIC") || ranks < 1 || ranks > PORTS || model.lanes < 1 || model.lanes > LANES ||
      !(model.bytes_per_ns > 0)) {
    return fprintf(stderr, "nic: a setting is out of range; see with-softnet\n"), 2;
  }
  const size_t size = (sizeof(Nic) + 4095) / 4096 * 4096;
  const int file = open(getenv("SOFTNIC"), O_RDWR);
  Nic *nic = (Nic*)mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), *on_gpu;
  if (nic == MAP_FAILED) return perror("nic"), 1;
  for (int number : {SIGTERM, SIGINT, SIGHUP}) signal(number, [](int) { quit = 1; });
  CHECK(cudaHostRegister(nic, size, cudaHostRegisterMapped));
  CHECK(cudaHostGetDevicePointer((void**)&on_gpu, nic, 0));
  nic->lanes = model.lanes;  // the ranks wait for this

  for (int opened = 0; !quit && getppid() == parent; usleep(1000)) {
    ++nic->pulse;
    for (int p = 0; p < ranks; ++p) {
      if (nic->pids[p] && !nic->dead[p] && is_dead(nic->pids[p])) nic->dead[p] = 1;
    }
    for (Region& region : nic->region) {
      if (region.state != ASKED) continue;
      stop_serving(nic);
      open_region(nic, region);
      if (++opened >= ranks) start_serving(on_gpu, model, ranks);
    }
  }
  stop_serving(nic);
  report_messages(nic, ranks);
}
