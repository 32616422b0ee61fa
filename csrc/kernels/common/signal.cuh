// Accesses through which running kernels, on this GPU or another, talk to each other.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace syncnorm::kernels {

// These bypass L1. They move 64-bit elements, since only an element is promised to arrive whole.
__device__ inline uint4 load_volatile(const uint4* source) {
  uint64_t halves[2];
  asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(halves[0]), "=l"(halves[1])
               : "l"(source)
               : "memory");
  uint4 words;
  memcpy(&words, halves, sizeof(words));
  return words;
}

__device__ inline void store_volatile(uint4* target, uint4 words) {
  uint64_t halves[2];
  memcpy(halves, &words, sizeof(words));
  asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(target), "l"(halves[0]),
               "l"(halves[1])
               : "memory");
}

template <typename Word>
__device__ Word load_volatile(const Word* source) {
  return *static_cast<const volatile Word*>(source);
}

template <typename Word>
__device__ void store_volatile(Word* target, Word word) {
  *static_cast<volatile Word*>(target) = word;
}

// threadIdx.x, read afresh. What depends on it is otherwise worked out ahead of every loop, even
// one that nearly always runs once, and the registers that this takes are spilled.
__device__ inline int own_thread() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// atomicAdd, without waiting for the answer. Where a warp's threads would all have one address,
// ptxas joins their sums and shuffles the answer out at once, so it gets a zero that it can't know.
__device__ inline unsigned long long start_atomic_add(unsigned long long* target,
                                                      unsigned long long amount) {
  uint32_t own_lane_bit;
  asm("mov.u32 %0, %%lanemask_eq;" : "=r"(own_lane_bit));
  return atomicAdd(target + (own_lane_bit == 0), amount);
}

__device__ inline uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

}  // namespace syncnorm::kernels
