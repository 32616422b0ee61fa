#include "fenced_memory.h"

#include <sys/mman.h>

#include "checker.h"

namespace {
constexpr size_t kFenceBytes = 64 * 1024;  // whole pages on any host
}

FencedMemory::FencedMemory(size_t capacity)
    : capacity_((capacity / kFenceBytes + 1) * kFenceBytes) {
  void* const mapping =
      mmap(nullptr, capacity_ + 2 * kFenceBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(mapping != MAP_FAILED);
  start_ = static_cast<char*>(mapping) + kFenceBytes;
  REQUIRE(mprotect(start_, capacity_, PROT_READ | PROT_WRITE) == 0);
}

FencedMemory::~FencedMemory() { munmap(start_ - kFenceBytes, capacity_ + 2 * kFenceBytes); }

void* FencedMemory::place(size_t bytes) const {
  REQUIRE(bytes <= capacity_);
  return one_in(2) ? start_ : start_ + capacity_ - bytes;
}
