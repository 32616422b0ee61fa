// Takes the place of the kernels' PTX, and hands each access to global memory to the simulator.
#pragma once

#include <cuda_runtime.h>

#include "common/api.h"

namespace syncnorm::kernels {

void simulate_load(void* target, const void* source, int bytes);
void simulate_store(void* target, const void* source, int bytes);
void simulate_copy(void* shared_target, const void* source, int bytes);
void close_copy_group();
void finish_copy_groups(size_t pending);

template <typename T>
T* opaque(T* pointer) {
  return pointer;
}

template <int Bytes>
void load_words(uint32_t* words, const void* source) {
  words[0] = 0;  // a two-byte load clears the rest of its register
  simulate_load(words, source, Bytes);
}

inline void load_vector(uint32_t* words, const void* source, bool /*evict_first*/) {
  simulate_load(words, source, kVectorBytes);
}

template <int Bytes>
void store_words(const uint32_t* words, void* target, int wanted) {
  if (wanted) simulate_store(target, words, Bytes);
}

inline void store_vector(const uint32_t* words, void* target, bool /*evict_first*/ = false) {
  simulate_store(target, words, kVectorBytes);
}

template <int Bytes>
void start_copy(void* shared_target, const void* source, int wanted) {
  if (wanted) simulate_copy(shared_target, source, Bytes);
}

inline void start_last_copy(void* shared_target, const void* source, int wanted) {
  if (wanted) simulate_copy(shared_target, source, kVectorBytes);
}

// Reads, so that an address outside the tensor shows.
inline void prefetch_to_l2(const void* source, int wanted) {
  if (wanted) static_cast<void>(*static_cast<const volatile char*>(source));
}

template <int Pending>
void await_copy_groups() {
  finish_copy_groups(Pending);
}

}  // namespace syncnorm::kernels
