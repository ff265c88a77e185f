// Plays the NICs of one job. It is a process of its own, so that it shares no driver lock with a
// rank. pipeline.h does the work, and with-softnet lists the settings.
#include <endian.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "pipeline.h"

#define CHECK(call)           \
  if (cudaError_t e = (call)) \
  fprintf(stderr, "nic: %s: %s\n", #call, cudaGetErrorString(e)), exit(1)

using softnet::Model;
using softnet::serve;

static volatile sig_atomic_t quit;

static double setting(const char* name, double otherwise) {
  return getenv(name) ? atof(getenv(name)) : otherwise;
}

static int port_of(const Nic* nic, const char* rank) {
  for (int port = 0; getenv(rank) && port < nic->ports; ++port) {
    if (nic->ranks[port] == atoi(getenv(rank))) return port;
  }
  return softnet::NO_PORT;
}

static softnet::BadLink bad_link(const Nic* nic, double bytes_per_ns) {
  const double more_ns = 1 / setting("SOFTNIC_BAD_GBPS", bytes_per_ns) - 1 / bytes_per_ns;
  return {port_of(nic, "SOFTNIC_BAD_FROM"), port_of(nic, "SOFTNIC_BAD_TO"),
          float(more_ns > 0 ? more_ns : 0), uint32_t(1e3 * setting("SOFTNIC_BAD_US", 0))};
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
// NIC would have fewer than it counts on. So the NICs fill whole pairs.
static void start_serving(Nic* nic, const Model& model, int ranks) {
  cudaDeviceProp gpu;
  cudaFuncAttributes kernel;
  CHECK(cudaGetDeviceProperties(&gpu, 0));
  CHECK(cudaFuncGetAttributes(&kernel, serve));
  cudaLaunchConfig_t launch = {dim3(ranks), dim3(softnet::THREADS)};
  cudaLaunchAttribute pairs = {cudaLaunchAttributeClusterDimension};
  pairs.val.clusterDim = {2, 1, 1};
  if (ranks % 2 == 0 && gpu.clusterLaunch) {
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

// The kernel reads the regions and queues as it starts, so it is restarted for new ones.
static bool has_news(const Nic* nic, int served_queues) {
  for (const Region& region : nic->region) {
    if (region.state == ASKED) return true;
  }
  return nic->ready_queues != served_queues;
}

// A real NIC would not have served entries for which nobody has rung.
static void check_doorbells(const Nic* nic, int port) {
  for (int index = 0; index < GPU_QUEUES; ++index) {
    const Queue& queue = nic->queue[port][index];
    const Doorbell& doorbell = nic->doorbell[port][queue.doorbell];
    const bool is_behind = int16_t((be32toh(doorbell.index) >> 8) - queue.consumed) < 0;
    if (queue.consumed && (is_behind || be32toh(doorbell.number) >> 8 != index + 1u)) {
      fprintf(stderr, "nic: port %d, queue %d: the last doorbell is bad\n", port, index + 1);
    }
  }
}

static void report_entries(const Nic* nic, int ranks, const char* kind, int begin, int end) {
  fprintf(stderr, "nic: entries from each %s:", kind);
  for (int port = 0; port < ranks; ++port) {
    uint64_t entries = 0;
    for (int index = begin; index < end; ++index) entries += nic->queue[port][index].consumed;
    fprintf(stderr, " %lu", entries);
  }
  fprintf(stderr, "\n");
}

int main(int argc, char** argv) {
  const int ranks = argc == 2 ? atoi(argv[1]) : 0, parent = getppid();
  const double bytes_per_ns = setting("SOFTNIC_GBPS", 45);
  const auto nanoseconds = [](const char* name) { return uint64_t(1e3 * setting(name, 0)); };
  Model model{float(1 / bytes_per_ns), nanoseconds("SOFTNIC_LATENCY_US"),
              nanoseconds("SOFTNIC_JITTER_US"), nanoseconds("SOFTNIC_REORDER_US"),
              uint64_t(1e9 * setting("SOFTNIC_RETRY_S", 30))};
  if (!getenv("SOFTNIC") || ranks < 1 || ranks > PORTS || !(bytes_per_ns > 0)) {
    return fprintf(stderr, "nic: a setting is out of range; see with-softnet\n"), 2;
  }
  const int file = open(getenv("SOFTNIC"), O_RDWR);
  Nic *nic = (Nic*)mmap(0, sizeof(Nic), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), *on_gpu;
  if (nic == MAP_FAILED) return perror("nic"), 1;
  for (int number : {SIGTERM, SIGINT, SIGHUP}) signal(number, [](int) { quit = 1; });
  CHECK(cudaHostRegister(nic, sizeof(Nic), cudaHostRegisterMapped));
  CHECK(cudaHostGetDevicePointer((void**)&on_gpu, nic, 0));

  for (int served_queues = 0; !quit && getppid() == parent; usleep(1000)) {
    ++nic->pulse;
    for (int port = 0; port < ranks; ++port) {
      if (nic->pids[port] && is_dead(nic->pids[port])) nic->dead_ports |= 1u << port;
    }
    if (!has_news(nic, served_queues)) continue;
    stop_serving(nic);
    served_queues = nic->ready_queues;
    for (Region& region : nic->region) {
      if (region.state == ASKED) open_region(nic, region);
    }
    model.bad = bad_link(nic, bytes_per_ns);
    start_serving(on_gpu, model, ranks);
  }
  stop_serving(nic);
  for (int port = 0; port < ranks; ++port) check_doorbells(nic, port);
  report_entries(nic, ranks, "GPU", 0, GPU_QUEUES);
  report_entries(nic, ranks, "proxy", GPU_QUEUES, QUEUES);
}
