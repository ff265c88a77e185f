// Stands in for rocSHMEM's device library, both as bitcode and in the emulation.
#pragma once

using Word = unsigned long;

extern "C" {

// From this PE's heap to each one's. Module initialisation fills it in; until then, puts fault.
__attribute__((device, visibility("default"))) long* ROCSHMEM_CTX_DEFAULT;

__attribute__((device)) void rocshmem_int64_p(long* word, long value, int pe) {
  __atomic_store_n((long*)((char*)word + ROCSHMEM_CTX_DEFAULT[pe]), value, __ATOMIC_RELAXED);
}

__attribute__((device)) void rocshmem_uint64_atomic_add(Word* word, Word amount, int pe) {
  __atomic_fetch_add((Word*)((char*)word + ROCSHMEM_CTX_DEFAULT[pe]), amount, __ATOMIC_RELAXED);
}

__attribute__((device)) void rocshmem_putmem_signal_nbi_wave(void* to, const void* from, Word bytes,
                                                             Word* word, Word value, int how,
                                                             int pe) {
  const int lane = __builtin_amdgcn_workitem_id_x() % 64;
  for (Word i = lane; i < bytes; i += 64) {
    ((char*)to + ROCSHMEM_CTX_DEFAULT[pe])[i] = ((const char*)from)[i];
  }
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  __builtin_amdgcn_wave_barrier();
  if (lane == 0 && how == 0) rocshmem_int64_p((long*)word, value, pe);
  if (lane == 0 && how == 1) rocshmem_uint64_atomic_add(word, value, pe);
}

__attribute__((device)) void rocshmem_getmem_nbi(void* to, const void* from, Word bytes, int pe) {
  for (Word i = 0; i < bytes / 8; ++i) {
    ((Word*)to)[i] = ((const volatile Word*)((char*)from + ROCSHMEM_CTX_DEFAULT[pe]))[i];
  }
}

__attribute__((device)) void rocshmem_quiet() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }
}
