// The platform that config.h names: threads, barriers, flags, fences and the clock. cuda.h
// describes each function.
#pragma once

#include "config.h"

#include LL_EP_PLATFORM  // IWYU pragma: export
