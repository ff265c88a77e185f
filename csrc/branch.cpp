// Decides whether a CUDA graph takes the branch that holds a batch's optional rounds. It is a
// program of its own, so that no other kernel depends on the driver's device functions.

extern "C" __device__ void cudaGraphSetConditional(unsigned long long condition, unsigned value);

struct Threshold {
  const unsigned* count;
  unsigned least;
};

extern "C" __global__ void choose_branch(unsigned long long condition, Threshold threshold) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  cudaGraphSetConditional(condition, *threshold.count >= threshold.least);
}
