// The row norms' arrays, as ranges of addresses with no memory behind them that record each access.
#pragma once

#include <vector>

#include "emulator.h"
#include "row_norm/stages.h"

namespace syncnorm::kernels::row_norm {

// Where an array lies, in elements.
struct Placement {
  int offset = 0;      // from an aligned address
  int row_gap = 0;     // after each row
  int nested_gap = 0;  // after each run of the inner dimension, and again of the middle one
};

// The newest one receives every access.
class RowArrays {
 public:
  RowArrays(const Shape& shape, Threads threads);
  ~RowArrays();

  Rows add_rows(DType dtype, const Placement& placement, bool is_input);
  ChannelVector add_parameter(DType dtype, int offset, int stride);
  // Memory that the kernels may load from any number of times.
  void* add_readable(int64_t bytes);
  void add_readable(const void* data, int64_t bytes);

  void record(uintptr_t address, int bytes);

  // Each element was read `reads` times or written once, by the same thread in every array, and a
  // row's threads are one team, which spans `blocks_in_team` blocks.
  void require_coverage(int reads, unsigned blocks_in_team) const;

 private:
  struct Element {
    uint32_t block = 0;
    uint16_t x = 0, y = 0;
    int visits = 0;
  };

  struct Array {
    uintptr_t start;
    int element_bytes;
    int64_t row_stride, middle_stride, outer_stride;
    bool is_input;
    std::vector<Element> elements;
  };

  struct Range {
    uintptr_t begin, end;
  };

  uintptr_t unused_address(DType dtype, int offset) const;
  void record_in(Array& array, int64_t position, int lanes);

  RowArrays* previous_listener_;
  Shape shape_;
  Threads threads_;
  std::vector<Array> arrays_;
  std::vector<Range> readable_;
};

}  // namespace syncnorm::kernels::row_norm
