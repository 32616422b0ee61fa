// Takes the place of the kernels' PTX. Threads take turns here, even between a vector's halves.
#pragma once

#include <cuda_runtime.h>

namespace syncnorm::kernels {

template <typename Word>
Word load_volatile(const Word* source) {
  yield_thread();
  return *source;
}

template <typename Word>
void store_volatile(Word* target, Word word) {
  yield_thread();
  *target = word;
}

uint4 load_volatile(const uint4* source);
void store_volatile(uint4* target, uint4 words);

inline unsigned long long start_atomic_add(unsigned long long* target, unsigned long long amount) {
  return atomicAdd(target, amount);
}

inline int own_thread() { return threadIdx.x; }
uint64_t nanoseconds();

}  // namespace syncnorm::kernels
