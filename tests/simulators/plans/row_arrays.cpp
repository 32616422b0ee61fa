#include "row_arrays.h"

#include <span>
#include <utility>

#include "checker.h"
#include "common/memory.cuh"

namespace syncnorm::kernels::row_norm {
namespace {

// Far from real memory, and from each other.
constexpr uintptr_t kFirstAddress = uintptr_t{1} << 60, kSpacing = uintptr_t{1} << 50;

RowArrays* listener;

}  // namespace

RowArrays::RowArrays(const Shape& shape, Threads threads)
    : previous_listener_(std::exchange(listener, this)), shape_(shape), threads_(threads) {}

RowArrays::~RowArrays() { listener = previous_listener_; }

uintptr_t RowArrays::unused_address(DType dtype, int offset) const {
  const size_t used = arrays_.size() + vectors_.size() + readable_.size();
  return kFirstAddress + used * kSpacing + offset * element_bytes(dtype);
}

Rows RowArrays::add_rows(DType dtype, const Placement& placement, Use use) {
  const int64_t gap = shape_.inner < shape_.rows ? placement.nested_gap : 0;
  const int64_t row_stride = shape_.width + placement.row_gap;
  const int64_t middle_stride = shape_.inner * row_stride + gap;
  const uintptr_t start = unused_address(dtype, placement.offset);
  arrays_.push_back(
      {start, element_bytes(dtype), row_stride, middle_stride, shape_.middle * middle_stride + gap,
       use, std::vector<Element>(threads_ == Threads::kAll ? shape_.rows * shape_.width : 0)});
  return {reinterpret_cast<void*>(start), dtype, gap != 0, row_stride, gap, gap};
}

SegmentVectors RowArrays::add_vectors(DType dtype, const Placement& placement, int stride,
                                      bool varies) {
  const int64_t count = varies ? shape_.segments : 1, length = (shape_.width - 1) * stride + 1;
  const int64_t step = (stride ? shape_.width * stride : 1) + placement.row_gap;
  const int bytes = element_bytes(dtype);
  const uintptr_t start = unused_address(dtype, placement.offset);
  Vectors& added = vectors_.emplace_back(Vectors{start, length * bytes, step * bytes, count});
  if (stride == 0 && threads_ != Threads::kNone) {
    added.single_values.resize(count * step);
    added.start = reinterpret_cast<uintptr_t>(added.single_values.data());
  }
  return {{reinterpret_cast<void*>(added.start), stride, dtype}, varies ? step : 0};
}

void* RowArrays::add_readable(int64_t bytes) {
  void* const data = reinterpret_cast<void*>(unused_address(DType::kFloat32, 0));
  add_readable(data, bytes);
  return data;
}

void RowArrays::add_readable(const void* data, int64_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  readable_.push_back({begin, begin + bytes});
}

void RowArrays::record(uintptr_t address, int bytes) {
  REQUIRE(address % min(bytes, kVectorBytes) == 0);
  for (const Range& range : readable_) {
    if (range.begin <= address && address + bytes <= range.end) return;
  }
  for (Vectors& vectors : vectors_) {
    if (address - vectors.start < static_cast<uintptr_t>(vectors.count * vectors.step_bytes)) {
      return record_in(vectors, address - vectors.start, bytes);
    }
  }
  for (Array& array : arrays_) {
    if (address - array.start < kSpacing / 2) {
      return record_in(array, (address - array.start) / array.element_bytes,
                       bytes / array.element_bytes);
    }
  }
  fail("the access lies within an array", __FILE__, __LINE__);
}

void RowArrays::record_in(Array& array, int64_t position, int lanes) {
  const int64_t outer = position / array.outer_stride, in_outer = position % array.outer_stride;
  const int64_t middle = in_outer / array.middle_stride, in_middle = in_outer % array.middle_stride;
  const int64_t inner = in_middle / array.row_stride, column = in_middle % array.row_stride;
  const int64_t row = (outer * shape_.middle + middle) * shape_.inner + inner;
  REQUIRE(middle < shape_.middle && inner < shape_.inner && row < shape_.rows);
  REQUIRE(column + lanes <= shape_.width);
  if (threads_ != Threads::kAll) return;
  for (Element& element : std::span(array.elements).subspan(row * shape_.width + column, lanes)) {
    element = {blockIdx.x, static_cast<uint16_t>(threadIdx.x), static_cast<uint16_t>(threadIdx.y),
               element.visits + 1};
  }
}

void RowArrays::record_in(Vectors& vectors, int64_t position, int bytes) {
  REQUIRE(position % vectors.step_bytes + bytes <= vectors.bytes);
  if (threads_ != Threads::kAll || threadIdx.x > 0) return;
  vectors.last_read[{blockIdx.x, threadIdx.y}] = position / vectors.step_bytes;
}

int64_t RowArrays::segment_of(int64_t row) const {
  return shape_.interleaved ? row % shape_.segments : row / (shape_.rows / shape_.segments);
}

void RowArrays::require_own_vectors(int64_t row, const Element& lead) const {
  for (const Vectors& vectors : vectors_) {
    if (!vectors.single_values.empty() && vectors.last_read.empty()) continue;
    auto read = vectors.last_read.find({lead.block, lead.y});
    // In backward, a block's first team fills the tables for all.
    if (read == vectors.last_read.end()) read = vectors.last_read.find({lead.block, 0});
    REQUIRE(read != vectors.last_read.end());
    REQUIRE(read->second == (vectors.count > 1 ? segment_of(row) : 0));
  }
}

void RowArrays::require_coverage(int passes, unsigned blocks_in_team) const {
  const std::vector<Element>& first_array = arrays_.front().elements;
  for (const Array& array : arrays_) {
    for (size_t index = 0; index < first_array.size(); ++index) {
      const Element &own = array.elements[index], &first = first_array[index];
      REQUIRE(own.visits >= (array.use == Use::kRead ? passes : 1));
      REQUIRE(own.visits <= (array.use == Use::kWritten ? 1 : passes));
      REQUIRE(own.block == first.block && own.x == first.x && own.y == first.y);
    }
  }
  for (int64_t row = 0; row < shape_.rows; ++row) {
    const auto elements = std::span(first_array).subspan(row * shape_.width, shape_.width);
    const Element& lead = elements.front();
    for (const Element& own : elements) {
      REQUIRE(own.block / blocks_in_team == lead.block / blocks_in_team && own.y == lead.y);
    }
    require_own_vectors(row, lead);
  }
}

void RowArrays::require_segments_in_turn(unsigned blocks_in_team) const {
  for (int64_t row = 0; row < shape_.rows; ++row) {
    const Element& lead = arrays_.front().elements[row * shape_.width];
    REQUIRE(lead.block / blocks_in_team % shape_.segments == segment_of(row));
  }
}

}  // namespace syncnorm::kernels::row_norm

// Each access is recorded, and a load gives zeros.
namespace syncnorm::kernels {

void simulate_load(void* target, const void* source, int bytes) {
  row_norm::listener->record(reinterpret_cast<uintptr_t>(source), bytes);
  memset(target, 0, bytes);
}

void simulate_store(void* target, const void*, int bytes) {
  row_norm::listener->record(reinterpret_cast<uintptr_t>(target), bytes);
}

void simulate_copy(void* shared_target, const void* source, int bytes) {
  simulate_load(shared_target, source, bytes);
}

void close_copy_group() {}
void finish_copy_groups(size_t) {}

}  // namespace syncnorm::kernels
