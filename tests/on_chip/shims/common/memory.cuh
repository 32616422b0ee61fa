// Takes the place of the kernels' PTX. A copy spoils its target at once and fills it only when it
// is waited for, so both a slot reused too soon and one read too soon show.
#pragma once

#include "checker.h"
#include "intrinsics.h"

namespace syncnorm::kernels {

inline bool is_aligned(const void* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

void start_vector_copy(void* shared_target, const void* source);
void close_copy_group();
void finish_copy_groups(size_t pending);

template <int Bytes>
void load_words(uint32_t* words, const void* source);  // the on-chip kernels only copy

template <int Bytes>
void store_words(const uint32_t* words, void* target, int wanted) {
  if (!wanted) return;
  REQUIRE(is_aligned(target, Bytes));
  memcpy(target, words, Bytes);
}

inline void store_vector(const uint32_t* words, void* target, bool /*passing*/ = false) {
  store_words<kVectorBytes>(words, target, true);
}

inline void start_last_copy(void* shared_target, const void* source, int wanted) {
  if (!wanted) return;
  REQUIRE(is_aligned(shared_target, kVectorBytes) && is_aligned(source, kVectorBytes));
  start_vector_copy(shared_target, source);
}

template <int Bytes>
void start_copy(void* shared_target, const void* source) {
  static_assert(Bytes == kVectorBytes);
  start_last_copy(shared_target, source, true);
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
