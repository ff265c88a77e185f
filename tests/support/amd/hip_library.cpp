// Stands in for libamdhip64, with the declarations of its real header. It logs each call, runs
// kernels in the interpreter, and shares memory between processes.
#include <dlfcn.h>
#include <fcntl.h>
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <string>

#include "interpreter/launch.h"

struct Mapping {
  size_t bytes;
  int file;
};

static std::string calls, kernels_run, fault;
static std::string trusted_kernel;  // whose barriers are not checked
static std::map<void*, Mapping> mappings;

#define DONE (calls += std::string(__func__) + " ", hipSuccess)

static void* map_file(int file) {
  const size_t bytes = lseek(file, 0, SEEK_END);
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  mappings[address] = {bytes, file};
  return address;
}

static bool unmap(void* address) {
  const auto found = mappings.extract(address);
  return found && !munmap(address, found.mapped().bytes) && !close(found.mapped().file);
}

static hipError_t fail(const std::string& where, const std::exception& error) {
  fault = "a fault in " + where + ": " + error.what();
  return hipErrorLaunchFailure;
}

extern "C" const char* logged_calls() { return calls.c_str(); }
extern "C" const char* logged_kernels() { return kernels_run.c_str(); }
extern "C" void trust_barriers_of(const char* kernel) { trusted_kernel = kernel; }

// The interpreter's message takes the place of a name, and so reaches ll_ep's exception.
const char* hipGetErrorName(hipError_t error) {
  return error == hipErrorLaunchFailure ? fault.c_str() : "hipErrorInvalidValue";
}
hipError_t hipGetLastError() { return DONE; }

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  return *value = attribute == hipDeviceAttributeWallClockRate ? 100000 : 0, DONE;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) try {
  return *module = hipModule_t(new cdna::CodeObject((const cdna::u8*)image)), DONE;
} catch (const std::exception& error) {
  return fail("the code object", error);
}
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  auto& kernels = ((cdna::CodeObject*)module)->kernels;
  if (!kernels.contains(name)) return hipErrorInvalidValue;
  return *function = hipFunction_t(&kernels.at(name)), DONE;
}
hipError_t hipModuleGetGlobal(hipDeviceptr_t* address, size_t*, hipModule_t module,
                              const char* name) {
  *address = ((cdna::CodeObject*)module)->address_of(name);
  return *address ? hipSuccess : hipErrorInvalidValue;
}
// The kernel has ended when this returns.
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned y, unsigned z,
                                 unsigned threads, unsigned thread_y, unsigned thread_z,
                                 unsigned shared, hipStream_t, void** parameters, void** extra) {
  if (y * z * thread_y * thread_z != 1 || shared || extra) return hipErrorInvalidValue;
  const auto& kernel = *(cdna::Kernel*)function;
  cdna::SharedMemory::trusts_barriers = kernel.name == trusted_kernel;
  try {
    cdna::Launch(kernel, blocks, threads, parameters).run();
  } catch (const std::exception& error) {
    return fail(kernel.name, error);
  }
  kernels_run += kernel.name + " ";
  return DONE;
}
hipError_t hipModuleUnload(hipModule_t module) { return delete (cdna::CodeObject*)module, DONE; }

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  return *event = hipEvent_t(&calls), flags == hipEventDisableTiming ? DONE : hipErrorInvalidValue;
}
#define WITH(event) (event == hipEvent_t(&calls) ? DONE : hipErrorInvalidValue)
hipError_t hipEventRecord(hipEvent_t event, hipStream_t) { return WITH(event); }
hipError_t hipEventDestroy(hipEvent_t event) { return WITH(event); }
hipError_t hipStreamWaitEvent(hipStream_t, hipEvent_t event, unsigned) { return WITH(event); }

// Stream 7 is in capture 41.
hipError_t hipStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus* status,
                                   unsigned long long* number) {
  *status = stream == hipStream_t(7) ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return *number = 41, DONE;
}

// Like an old driver, it has no uncached memory.
hipError_t hipExtMallocWithFlags(void** address, size_t bytes, unsigned flags) {
  if (flags != hipDeviceMallocFinegrained) return hipErrorInvalidValue;
  const int file = memfd_create("heap", 0);
  return ftruncate(file, bytes) ? hipErrorInvalidValue : (*address = map_file(file), DONE);
}
hipError_t hipFree(void* address) { return unmap(address) ? DONE : hipErrorInvalidValue; }
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* address) {
  // After a zero byte, which a handle that is mistaken for a string would end at.
  snprintf(handle->reserved + 1, 63, "/proc/%d/fd/%d", getpid(), mappings.at(address).file);
  return DONE;
}
hipError_t hipIpcOpenMemHandle(void** address, hipIpcMemHandle_t handle, unsigned flags) {
  const int file = open(handle.reserved + 1, O_RDWR);
  if (file < 0 || flags != hipIpcMemLazyEnablePeerAccess) return hipErrorInvalidValue;
  return *address = map_file(file), DONE;
}
hipError_t hipIpcCloseMemHandle(void* address) {
  return unmap(address) ? DONE : hipErrorInvalidValue;
}
