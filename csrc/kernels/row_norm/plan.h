// How a launch divides the rows among its threads. Plans are pure functions on the host.
//
// A team of threads takes a row, and each thread holds a few chunks of it. A row too wide for one
// block is cut into slices, and the blocks of a cluster take one each.
#pragma once

#include "common/api.h"
#include "common/arithmetic.h"

namespace syncnorm::kernels::row_norm {

// The rows may lie in three nested dimensions, [rows / (middle * inner)][middle][inner], as the
// heads of a query do inside a fused projection. There are then at most kMaxNestedRows.
//
// The rows of a segment share their parameters. Segments follow each other, as samples with a scale
// each do, or are interleaved row by row, as the groups of a wider row are. Forward knows only the
// latter, and only for the weight and the bias.
struct Shape {
  int64_t rows;
  int64_t width;
  int64_t inner = rows;
  int64_t middle = 1;
  int64_t segments = 1;
  bool interleaved = false;
};

constexpr int64_t kMaxNestedRows = INT32_MAX;

// The elements of one chunk. Only the first two fix the dtype of the row arrays.
enum class Format { kEightBFloat16, kEightFloat16, kFourOfAny, kOneOfAny };

constexpr int lanes_of(Format format) {
  return format == Format::kOneOfAny ? 1 : format == Format::kFourOfAny ? 4 : 8;
}

// Chunks that a thread has registers for. Backward needs most of them for the parameters' sums.
constexpr int forward_chunks(Format format) { return format == Format::kOneOfAny ? 8 : 4; }
constexpr int backward_chunks(Format format) { return format == Format::kOneOfAny ? 8 : 3; }

constexpr int kMaxForwardThreads = 1024;
constexpr int kMaxGreedyThreads = 768;   // forward
constexpr int kMaxLongThreads = 640;     // forward, with a chunk more
constexpr int kMaxLoopingThreads = 512;  // forward, where a row doesn't fit on the chip
constexpr int kMaxBackwardThreads = 384;
constexpr int kMaxStages = 4;

struct Problem {
  Shape shape;
  Format format;
  bool greedy = false;   // forward: two outputs, a gate or scales, which take more registers
  int streams = 0;       // backward: the row arrays that it reads
  int tables = 0;        // backward: the parameters that it reads
  bool is_flat = false;  // backward: no array is nested, and the shape and the strides fit 32 bits
  bool may_be_long = false;  // forward: there is a kernel with a chunk more
};

// What tuning may vary. Any choice within the limits above gives a correct plan.
struct Choice {
  int chunks;   // a thread's chunks, at most
  int threads;  // a block's threads, at most; a multiple of 32
  int cluster;
  int stages = 0;                     // backward: rows in flight in each team
  int blocks_per_multiprocessor = 1;  // backward
};

struct Plan {
  Shape shape;
  Format format;
  unsigned team;                   // blockDim.x: a power of two up to 32, or a multiple of 32
  unsigned teams;                  // blockDim.y; 1 where a row has several slices
  unsigned cluster, cluster_bits;  // a power of two, and its exponent
  // With more slices than `cluster`, the row doesn't fit on the chip and is read twice.
  unsigned slices;
  unsigned filled_slices;    // those with any column
  unsigned span, last_span;  // the columns of a slice, and of the last that has any
  unsigned parts;            // warps that share a row
  unsigned part_lanes;       // that, rounded up to a power of two, and at most 32
  int64_t groups;            // blocks that take the same slice of different rows
  float inverse_width;
  bool is_flat;
  SmallDivisor by_inner, by_middle;
  Divisor by_segments;
  // Backward. Row i of segment s is s * segment_step + i * row_step.
  int64_t segment_rows, segment_step, row_step;
  int64_t turn_step;     // from a team's row to its next
  int team_rows;         // each team's rows,
  int64_t longer_teams;  // and how many of a segment's teams have one more

  // Shared memory, in bytes: the teams' sums, then backward's tables and its ring of stages.
  int tables_offset, tables, ring_offset, stages, stage_bytes, thread_stage_bytes, shared_bytes;

  SYNCNORM_HOST_DEVICE int threads() const { return team * teams; }
  SYNCNORM_HOST_DEVICE bool fits_on_chip() const { return slices == cluster; }
};

SYNCNORM_API Choice choose_forward(const Problem& problem, const DeviceLimits& limits);
SYNCNORM_API Choice choose_backward(const Problem& problem, const DeviceLimits& limits);
SYNCNORM_API Plan plan_forward(const Problem& problem, const Choice& choice);
SYNCNORM_API Plan plan_backward(const Problem& problem, const Choice& choice,
                                const DeviceLimits& limits);

}  // namespace syncnorm::kernels::row_norm
