// The platform that config.h names: threads, barriers, flags, fences and the clock. cuda.h
// describes each function.
#pragma once

#include "config.h"

#include LL_EP_PLATFORM  // IWYU pragma: export

// A kernel whose blocks may have the most threads. One with fewer has more registers for each.
#define KERNEL(name, ...) SIZED_KERNEL(ll_ep::MAX_THREADS, name, __VA_ARGS__)
