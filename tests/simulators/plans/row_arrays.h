// The row norms' arrays, as ranges of addresses with no memory behind them that record each access.
#pragma once

#include <map>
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

// A row that doesn't fit on the chip takes two passes. Each of them reads the inputs.
enum class Use { kRead, kWritten, kWrittenInAnyPass };

// The newest one receives every access.
class RowArrays {
 public:
  RowArrays(const Shape& shape, Threads threads);
  ~RowArrays();

  Rows add_rows(DType dtype, const Placement& placement, Use use);
  // One vector that the segments share, or one for each if it `varies`. A stride of 0 makes each a
  // single value.
  SegmentVectors add_vectors(DType dtype, const Placement& placement, int stride, bool varies);
  // Memory that the kernels may load from any number of times.
  void* add_readable(int64_t bytes);
  void add_readable(const void* data, int64_t bytes);

  void record(uintptr_t address, int bytes);

  // Each element was read in each pass or written once, by the same thread in every array. A row's
  // threads are one team, which spans `blocks_in_team` blocks and took its segment's vectors.
  void require_coverage(int passes, unsigned blocks_in_team) const;
  // The kernel that adds up the partial sums relies on this order.
  void require_segments_in_turn(unsigned blocks_in_team) const;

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
    Use use;
    std::vector<Element> elements;
  };

  struct Vectors {
    uintptr_t start;
    int64_t bytes, step_bytes, count;
    // The kernels read single values through plain pointers, except in chunks of one element.
    std::vector<float> single_values;
    std::map<std::pair<uint32_t, uint16_t>, int64_t> last_read;  // by a team's block and index
  };

  struct Range {
    uintptr_t begin, end;
  };

  uintptr_t unused_address(DType dtype, int offset) const;
  void record_in(Array& array, int64_t position, int lanes);
  void record_in(Vectors& vectors, int64_t position, int bytes);
  int64_t segment_of(int64_t row) const;
  void require_own_vectors(int64_t row, const Element& lead) const;

  RowArrays* previous_listener_;
  Shape shape_;
  Threads threads_;
  std::vector<Array> arrays_;
  std::vector<Vectors> vectors_;
  std::vector<Range> readable_;
};

}  // namespace syncnorm::kernels::row_norm
