// The library that config.h names for puts. copy.h describes each function.
#pragma once

#include "config.h"

#include LL_EP_TRANSPORT  // IWYU pragma: export
