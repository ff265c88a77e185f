// NVSHMEM's headers, in a form that NVRTC can compile.
#pragma once

// NVRTC's uint64_t is unsigned long long. NVSHMEM's archive was built with unsigned long, and the
// type is part of the names that get linked. So the headers that define it come first, and
// NVSHMEM's own see the other type. nvshmem.h itself does not compile under NVRTC.
// clang-format off
#include <cuda/std/cstdint>
#include <cuda_awbarrier_primitives.h>
using NvshmemWord = unsigned long;
namespace cuda::std { using NvshmemWord = uint64_t; }  // for the headers of CCCL that they include
#define uint64_t NvshmemWord
#include <device/nvshmem_defines.h>
#include <device/nvshmemx_defines.h>
#ifdef LL_EP_IBGDA_HEADER
#include LL_EP_IBGDA_HEADER
#endif
#undef uint64_t
// clang-format on
