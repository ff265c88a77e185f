// Preloaded by with-softnet. A NIC's doorbell page is mapped to the GPU as I/O memory. The emulated
// one is an ordinary page, so this registers it as such. With SOFTNIC_NO_DOORBELLS set it refuses,
// as a driver does that has not been set up for IBGDA.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { IO_MEMORY = 4, NOT_PERMITTED = 800 };
static int (*look_up)(const char*, void**, int, uint64_t, void*);
static int (*host_register)(void*, size_t, unsigned);

static int register_plainly(void* address, size_t bytes, unsigned flags) {
  if (flags & IO_MEMORY && getenv("SOFTNIC_NO_DOORBELLS")) return NOT_PERMITTED;
  return host_register(address, bytes, flags & ~IO_MEMORY);
}

static int look_up_ours(const char* name, void** found, int version, uint64_t flags, void* result) {
  const int status = look_up(name, found, version, flags, result);
  if (status || !*found) return status;
  if (!strcmp(name, "cuMemHostRegister")) host_register = *found, *found = register_plainly;
  if (!strcmp(name, "cuGetProcAddress") && version >= 12000) *found = look_up_ours;
  return 0;
}

__attribute__((noinline)) static int is_in(void* code, const char* library) {
  Dl_info info;
  return dladdr(code, &info) && strstr(info.dli_fname, library);
}

// NVSHMEM finds the driver's function through another, and ll_ep's probe by its name. The last call
// has to be a jump, so that RTLD_NEXT keeps its meaning: build with -O2.
void* dlsym(void* library, const char* name) {
  static void* (*next)(void*, const char*);
  if (!next) next = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
  if (!next) next = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
  if (!strcmp(name, "cuGetProcAddress_v2") && is_in(__builtin_return_address(0), "_ibgda")) {
    look_up = next(library, name);
    return look_up ? look_up_ours : NULL;
  }
  if (!strcmp(name, "cuMemHostRegister_v2")) {
    void* found = next(library, name);
    if (found) host_register = found;
    return found ? register_plainly : NULL;
  }
  return next(library, name);
}
