// Stands in for rocSHMEM's device library, both as bitcode and in the emulation.
#pragma once

using Word = unsigned long;

extern "C" {

// From this PE's heap to each one's. Module initialisation fills it in; until then, puts fault.
__attribute__((device, visibility("default"))) long* ROCSHMEM_CTX_DEFAULT;

__attribute__((device)) void rocshmem_putmem_nbi_wave(void* to, const void* from, Word bytes,
                                                      int pe) {
  __builtin_amdgcn_wave_barrier();
  for (Word i = __builtin_amdgcn_workitem_id_x() % 64; i < bytes; i += 64) {
    ((char*)to + ROCSHMEM_CTX_DEFAULT[pe])[i] = ((const char*)from)[i];
  }
}

__attribute__((device)) void rocshmem_uint64_atomic_set(Word* word, Word value, int pe) {
  __atomic_store_n((Word*)((char*)word + ROCSHMEM_CTX_DEFAULT[pe]), value, __ATOMIC_RELAXED);
}

__attribute__((device)) int rocshmem_uint64_test(Word* word, int test, Word value) {
  return test == 0 && __atomic_load_n(word, __ATOMIC_RELAXED) == value;
}

__attribute__((device)) void rocshmem_fence() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, ""); }
__attribute__((device)) void rocshmem_quiet() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }
}
