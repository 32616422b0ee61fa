#include "checked_buffer.h"

#include <algorithm>

#include "checker.h"

namespace {

constexpr uint32_t kUnwritten = 0xa5c3e187;  // not a NaN, whose bits would spread to results
constexpr int kWordBytes = sizeof(uint32_t);

}  // namespace

CheckedBuffer::CheckedBuffer(int64_t bytes)
    : bytes_(bytes),
      memory_(bytes / kWordBytes + 2 * kGuardWords, kUnwritten),
      before_launch_(memory_),
      after_launch_(memory_),
      writers_(memory_.size()) {}

void CheckedBuffer::end_block() {
  constexpr size_t kStretch = 512;  // most are unchanged, and a bulk comparison skips them quickly
  for (size_t begin = 0; begin < memory_.size(); begin += kStretch) {
    const size_t end = std::min(begin + kStretch, memory_.size());
    if (std::equal(&memory_[begin], memory_.data() + end, &before_launch_[begin])) continue;
    for (size_t word = begin; word < end; ++word) {
      if (memory_[word] == before_launch_[word]) continue;
      ++writers_[word];
      after_launch_[word] = memory_[word];
      memory_[word] = before_launch_[word];
    }
  }
}

void CheckedBuffer::end_launch() {
  before_launch_ = after_launch_;
  std::copy(after_launch_.begin(), after_launch_.end(), memory_.begin());
}

void CheckedBuffer::require_written_once(int64_t begin, int64_t end) const {
  REQUIRE(0 <= begin && end <= bytes_);
  int64_t byte = -kGuardWords * kWordBytes;
  for (const int writers : writers_) {
    REQUIRE(writers == (begin <= byte && byte < end ? 1 : 0));
    byte += kWordBytes;
  }
}
