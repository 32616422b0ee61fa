// Memory that kernels write through plain pointers, so a write is found by what it has changed.
#pragma once

#include <cstdint>
#include <vector>

class CheckedBuffer {
 public:
  explicit CheckedBuffer(int64_t bytes);

  template <typename T>
  T* data() {
    return reinterpret_cast<T*>(memory_.data() + kGuardWords);
  }

  // Counts and then undoes a block's writes, so that another block's to the same place show too.
  void end_block();
  // Puts the writes back for the next kernel.
  void end_launch();

  // Requires that each word of these bytes was written by one block, and that no other word was.
  void require_written_once(int64_t begin, int64_t end) const;
  void require_written_once() const { require_written_once(0, bytes_); }

 private:
  static constexpr int64_t kGuardWords = 1024;  // on each side

  int64_t bytes_;
  std::vector<uint32_t> memory_, before_launch_, after_launch_;
  std::vector<uint16_t> writers_;
};
