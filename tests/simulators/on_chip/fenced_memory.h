// Memory with inaccessible pages right against one of its ends, chosen at random.
#pragma once

#include <cstddef>

constexpr int kPoison = 0xff;  // repeated, a NaN of every type

class FencedMemory {
 public:
  explicit FencedMemory(size_t capacity);  // zeroed
  FencedMemory(const FencedMemory&) = delete;
  ~FencedMemory();

  // Aligned as `bytes` is.
  void* place(size_t bytes) const;

 private:
  size_t capacity_;
  char* start_;
};
