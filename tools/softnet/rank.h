// What the two halves of a rank's library share: verbs.cpp and mlx5.cpp.
#pragma once
#include <dlfcn.h>
#include <infiniband/mlx5dv.h>

#include <cstdio>
#include <cstdlib>

#include "nic.h"

#define REQUIRE(x) \
  if (!(x)) fprintf(stderr, "softnet: %s fails (%s:%d)\n", #x, __FILE__, __LINE__), abort()

namespace softnet {

extern Nic* nic;
extern int port;

// Registers memory, and returns its key once the NICs can reach it.
uint32_t share(void* address, size_t bytes, bool is_relaxed);

// NVSHMEM knows its rank by the time that it connects queues.
inline void note_rank() {
  void* nvshmem = dlopen("libnvshmem_host.so.3", RTLD_LAZY | RTLD_NOLOAD);
  if (nvshmem) nic->ranks[port] = ((int (*)())dlsym(nvshmem, "nvshmem_my_pe"))();
}

inline void set_ready(Queue& queue) {
  note_rank();
  __sync_synchronize();
  queue.is_ready = true;
  __sync_fetch_and_add(&nic->ready_queues, 1);
}

// Whether a call of the CUDA driver succeeds.
template <class... Arguments>
bool cuda(const char* name, Arguments... arguments) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return driver && !((int (*)(Arguments...))dlsym(driver, name))(arguments...);
}

template <class T>
T* make(ibv_context* context) {
  T* made = new T{};
  made->context = context;
  return made;
}

}  // namespace softnet
