// Number conversions on the CPU.
#pragma once

#include "platform/device.h"
#include "platform/soft_float.h"

namespace ll_ep {

using soft::from_e4m3;
using soft::to_e4m3;
using soft::with_gpu_nan;

DEVICE void prefetch(const u8*, u32 = 0) {}

}  // namespace ll_ep
