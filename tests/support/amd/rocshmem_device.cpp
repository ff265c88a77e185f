// Stands in for rocSHMEM's device bitcode. Its calls queue requests for the NIC in rocshmem.py.
//
// It is a burden to the compiler in the ways that the real one is: a call needs a stack and many
// registers, and it has kernels of its own, which would take minutes to compile.
#define DEVICE __attribute__((device))
#define EXPORTED __attribute__((device, visibility("default")))

using Word = unsigned long;

// rocshmem.py has these too.
enum Operation { PUT = 1, SET, ADD, GET, FENCE, QUIET };
constexpr int QUEUE_LENGTH = 4096;

struct Request {
  Word operation;  // written last
  Word pe, target, operand, bytes;
};

struct Queue {
  Word posted, completed;
  Request requests[QUEUE_LENGTH];
};

namespace rocshmem {

// Module initialisation fills these in. Until then, every call faults.
extern "C" {
EXPORTED Queue* ROCSHMEM_CTX_DEFAULT;
EXPORTED Word ROCSHMEM_TEAM_WORLD, ROCSHMEM_TEAM_SHARED;
}
struct Constants {
  Word zero;  // which the compiler cannot know
};
__attribute__((constant)) Constants constmem;

// Never runs. It stands for the code of the back ends and NICs that are not in use.
DEVICE void other_back_ends(const Request& request) {
  constexpr int WORDS = 32;
  Word held[WORDS];
#pragma unroll
  for (int i = 0; i < WORDS; ++i) held[i] = ((volatile Word*)request.operand)[i];
#pragma unroll
  for (int i = 0; i < 4 * WORDS; ++i) {
    held[i % WORDS] *= held[(7 * i + 1) % WORDS] >> request.bytes;
    ((volatile Word*)request.target)[i] = held[i % WORDS];
  }
}

// Returns the number of requests up to this one.
DEVICE Word post(Request request) {
  if (constmem.zero) other_back_ends(request);
  Queue& queue = *ROCSHMEM_CTX_DEFAULT;
  const Word number = __atomic_fetch_add(&queue.posted, 1, __ATOMIC_RELAXED);
  Word* entry = (Word*)&queue.requests[number % QUEUE_LENGTH];
  // An index that is unknown at compile time keeps the request on the stack.
  for (int i = 1; i < 5; ++i) entry[i] = ((Word*)&request)[i + constmem.zero];
  __atomic_store_n(entry, request.operation, __ATOMIC_RELEASE);
  return number + 1;
}

extern "C" {

EXPORTED void rocshmem_int64_p(long* word, long value, int pe) {
  post({SET, Word(pe), Word(word), Word(value)});
}

EXPORTED void rocshmem_uint64_atomic_add(Word* word, Word amount, int pe) {
  post({ADD, Word(pe), Word(word), amount});
}

EXPORTED void rocshmem_putmem_nbi_wave(void* to, const void* from, Word bytes, int pe) {
  if (__builtin_amdgcn_ballot_w64(true) != ~0ul) __builtin_trap();  // the whole wave must call
  if (__builtin_amdgcn_workitem_id_x() % 64 != 0) return;
  post({PUT, Word(pe), Word(to), Word(from), bytes});
}

EXPORTED void rocshmem_getmem_nbi(void* to, const void* from, Word bytes, int pe) {
  post({GET, Word(pe), Word(to), Word(from), bytes});
}

EXPORTED void rocshmem_fence_pe(int pe) { post({FENCE, Word(pe)}); }

EXPORTED void rocshmem_quiet() {
  const Word posted = post({QUIET});
  while (__atomic_load_n(&ROCSHMEM_CTX_DEFAULT->completed, __ATOMIC_ACQUIRE) < posted) {
    __builtin_amdgcn_s_sleep(1);
  }
}
}

template <int TIMES>
DEVICE void call_everything(Word* words, int pe) {
  rocshmem_putmem_nbi_wave(words, words + 1, 8, pe);
  rocshmem_fence_pe(pe);
  rocshmem_uint64_atomic_add(words, 1, pe);
  rocshmem_int64_p((long*)words, 1, pe);
  rocshmem_getmem_nbi(words, words + 1, 8, pe);
  rocshmem_quiet();
  if constexpr (TIMES > 1) call_everything<TIMES - 1>(words, pe);
}

#define UNUSED_KERNEL(name) \
  __attribute__((global)) void name(Word* words, int pe) { call_everything<6>(words, pe); }
#define FOUR_KERNELS(name) \
  UNUSED_KERNEL(name##0) UNUSED_KERNEL(name##1) UNUSED_KERNEL(name##2) UNUSED_KERNEL(name##3)
#define SIXTEEN_KERNELS(name) \
  FOUR_KERNELS(name##0) FOUR_KERNELS(name##1) FOUR_KERNELS(name##2) FOUR_KERNELS(name##3)

SIXTEEN_KERNELS(kernel_0)
SIXTEEN_KERNELS(kernel_1)
SIXTEEN_KERNELS(kernel_2)

}  // namespace rocshmem
