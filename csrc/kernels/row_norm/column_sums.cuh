// The parameters' gradients: each thread sums its columns over its rows, each block writes one row
// of partial sums, and a second kernel adds those up in a fixed order.
#pragma once

#include "common/channel_vector.cuh"
#include "common/launch.cuh"
#include "row_norm/staging.cuh"

namespace syncnorm::kernels::row_norm {

// The dual form's second weight and second bias take the places of the input's bias and scale.
enum ColumnSum {
  kOfWeight,
  kOfBias,
  kOfInputBias,
  kOfInputScale,
  kOfScale,
  kOfShift,
  kMaxColumnSums
};

struct ColumnSums {
  SegmentVectors totals[kMaxColumnSums];
  float* partials[kMaxColumnSums];  // [groups][width], or null where the total isn't wanted
};

__device__ inline void add_piece(float& total, float more) { total += more; }

__device__ inline void add_piece(float4& total, float4 more) {
  total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
}

// Adds up the teams' sums for the block's slice. `scratch` has room for every thread's values.
template <Format F>
__device__ void write_partial_row(const Plan& plan, const typename BackwardShare<F>::Values& own,
                                  unsigned slice, float* scratch, float* partial_row) {
  constexpr int kLanes = kLanesOf<F>;
  using Piece = std::conditional_t<kLanes == 1, float, float4>;
  constexpr int kInPiece = sizeof(Piece) / sizeof(float);
  const auto share = BackwardShare<F>::of_slice(plan, slice);
  auto* const result = reinterpret_cast<Piece*>(partial_row + share.first_column);
  const auto write_own = [&](Piece* target) {
    share.for_each_chunk([&](int chunk) {
      unrolled<kLanes / kInPiece>([&](int i) {
        Piece piece;
        memcpy(&piece, &own[chunk][i * kInPiece], sizeof(piece));
        target[share.offset(chunk) / kInPiece + i] = piece;
      });
    });
  };
  if (plan.teams == 1) return write_own(result);

  auto* const pieces = reinterpret_cast<Piece*>(scratch);
  const unsigned pitch = plan.span / kInPiece;
  __syncthreads();
  write_own(pieces + threadIdx.y * pitch);
  __syncthreads();
#pragma unroll 1
  for (unsigned i = thread_rank(); i < share.columns / kInPiece; i += plan.threads()) {
    Piece total{};
#pragma unroll 4
    for (unsigned team = 0; team < plan.teams; ++team) add_piece(total, pieces[team * pitch + i]);
    result[i] = total;
  }
}

constexpr int kFinishThreads = 512;
constexpr int kFinishBatch = 9;  // with 16 threads a column, one batch covers 144 multiprocessors

// blockDim.x columns a block, and blockDim.y threads a column.
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(const __grid_constant__ ColumnSums sums, const unsigned groups,
                  const int64_t width, const unsigned tiles) {
  __shared__ float parts[kFinishThreads];
  const unsigned which = blockIdx.x / tiles;
  const int64_t column = int64_t{blockIdx.x % tiles} * blockDim.x + threadIdx.x;
  const float* source = opaque(sums.partials[which] + threadIdx.y * width + column);
  const int64_t step = blockDim.y * width;
  const unsigned end = column < width ? groups : 0;
  await_previous_kernel();
  launch_dependents();

  float total = 0.f;
#pragma unroll 1
  for (unsigned first = threadIdx.y; first < end; first += kFinishBatch * blockDim.y) {
    uint32_t batch[kFinishBatch] = {};
    unrolled<kFinishBatch>([&](int i) {
      if (first + i * blockDim.y < end) load_words<sizeof(float)>(&batch[i], source);
      source = opaque(source + step);
    });
    unrolled<kFinishBatch>([&](int i) { total += __uint_as_float(batch[i]); });
  }
  parts[thread_rank()] = total;
  __syncthreads();
  if (threadIdx.y > 0 || column >= width) return;
#pragma unroll 4
  for (unsigned part = 1; part < blockDim.y; ++part)
    total += parts[part * blockDim.x + threadIdx.x];
  write_if_present(sums.totals[which], column, total);
}

// Finishes the totals that each segment has its own of, or those that all share. The groups of
// blocks take the segments in turn, so for the former the segments' rows make one longer row.
inline void finish(const ColumnSums& sums, bool by_segment, const Plan& plan, const Queue& queue) {
  ColumnSums wanted{};
  int count = 0;
  for (int i = 0; i < kMaxColumnSums; ++i) {
    if (!sums.partials[i] || (sums.totals[i].step != 0) != by_segment) continue;
    wanted.totals[count] = sums.totals[i];
    wanted.partials[count++] = sums.partials[i];
  }
  if (count == 0) return;
  const int64_t joined = by_segment ? plan.shape.segments : 1;
  const int64_t groups = plan.groups / joined, width = plan.shape.width * joined;
  int depth = 1;
  while (depth * kFinishBatch < groups && depth < kFinishThreads / kWarpSize) depth *= 2;
  const int64_t tiles = ceil_div(width, kFinishThreads / depth);
  launch(finish_kernel, tiles * count, dim3(kFinishThreads / depth, depth), 0, queue, wanted,
         static_cast<unsigned>(groups), width, static_cast<unsigned>(tiles));
}

}  // namespace syncnorm::kernels::row_norm
