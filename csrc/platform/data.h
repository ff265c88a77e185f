// The number conversions, loads and stores of the platform that config.h names.
#pragma once

#include "config.h"

#include LL_EP_PLATFORM_DATA  // IWYU pragma: export
