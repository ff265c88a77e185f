// The loads that a wave has not yet waited for.
//
// The hardware does not stall for a load's result: s_waitcnt must. The interpreter loads at once,
// so it keeps this record to find a register that is used too soon.
#pragma once

#include <algorithm>

#include "instruction.h"

namespace cdna {

// Accesses of the first two kinds complete in order. Scalar ones complete in any.
enum Counter { VECTOR_MEMORY, SHARED_MEMORY, SCALAR_MEMORY };

class PendingLoads {
 public:
  // Stores count too, though they have no result.
  void issue(Counter counter, const Operand& result = {}) {
    std::fill_n(&queues[counter].loaded_by[result.first], result.words, ++queues[counter].issued);
  }

  void wait_until_at_most(Counter counter, i64 outstanding) {
    Queue& queue = queues[counter];
    queue.completed = std::max(queue.completed, queue.issued - outstanding);
  }

  void require_loaded(const Operand& operand) const {
    for (const Queue& queue : queues) {
      for (int i = operand.first; i < operand.first + operand.words; ++i) {
        if (queue.loaded_by[i] > queue.completed) throw Fault("no wait for a load precedes it");
      }
    }
  }

 private:
  struct Queue {
    i64 issued, completed;
    i64 loaded_by[REGISTERS];  // the number of the access
  };

  Queue queues[3] = {};
};

}  // namespace cdna
