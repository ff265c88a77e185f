// The row movers for the platform that config.h names: RowCopy, RowQuantizer and load_sum.
#pragma once

#include "config.h"

#include LL_EP_ROWS  // IWYU pragma: export
