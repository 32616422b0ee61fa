// The parameters' gradients: each thread sums its columns over its rows, each block writes one row
// of partial sums, and a second kernel adds those up in a fixed order.
#pragma once

#include "common/channel_vector.cuh"
#include "common/launch.cuh"
#include "rownorm/staging.cuh"

namespace syncnorm::kernels::rownorm {

constexpr int kMaxColumnSums = 4;

struct ColumnSums {
  ChannelVector totals[kMaxColumnSums];
  float* partials[kMaxColumnSums];  // [groups][width], or null where the total isn't wanted
};

// Adds up the teams' sums for the block's slice. `scratch` has room for every thread's values.
template <Format F>
__device__ void write_partial_row(const Plan& plan, const typename BackwardShare<F>::Values& own,
                                  unsigned slice, float* scratch, float* partial_row) {
  constexpr int kLanes = kLanesOf<F>;
  using Piece = std::conditional_t<kLanes == 1, float, float4>;
  constexpr int kInPiece = sizeof(Piece) / sizeof(float);
  auto* const pieces = reinterpret_cast<Piece*>(scratch);
  const auto share = BackwardShare<F>::of_slice(plan, slice);
  const int pitch = plan.span / kInPiece;

  __syncthreads();
  share.for_each_chunk([&](int chunk) {
    unrolled<kLanes / kInPiece>([&](int i) {
      Piece piece;
      memcpy(&piece, &own[chunk][i * kInPiece], sizeof(piece));
      pieces[threadIdx.y * pitch + (chunk * plan.team + threadIdx.x) * (kLanes / kInPiece) + i] =
          piece;
    });
  });
  __syncthreads();

  for (unsigned column = thread_rank(); column < share.columns; column += plan.threads()) {
    float total = 0.f;
#pragma unroll 8
    for (unsigned team = 0; team < plan.teams; ++team) total += scratch[team * plan.span + column];
    partial_row[share.first_column + column] = total;
  }
}

constexpr int kFinishThreads = 512;
constexpr int kFinishBatch = 9;  // with 16 threads a column, one batch covers 144 multiprocessors

// blockDim.x columns a block, and blockDim.y threads a column.
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(const __grid_constant__ ColumnSums sums, const int64_t groups,
                  const int64_t width, const unsigned tiles) {
  __shared__ float parts[kFinishThreads];
  const unsigned which = blockIdx.x / tiles;
  const int64_t column = int64_t{blockIdx.x % tiles} * blockDim.x + threadIdx.x;
  await_previous_kernel();
  admit_next_kernel();

  float total = 0.f;
  const int64_t end = column < width ? groups : 0;
  for (int64_t first = threadIdx.y; first < end; first += kFinishBatch * blockDim.y) {
    float batch[kFinishBatch];
    unrolled<kFinishBatch>([&](int i) {
      const int64_t group = first + i * blockDim.y;
      batch[i] = group < end ? sums.partials[which][group * width + column] : 0.f;
    });
    unrolled<kFinishBatch>([&](int i) { total += batch[i]; });
  }
  parts[thread_rank()] = total;
  __syncthreads();
  if (threadIdx.y > 0 || column >= width) return;
#pragma unroll 4
  for (unsigned part = 1; part < blockDim.y; ++part)
    total += parts[part * blockDim.x + threadIdx.x];
  write_if_present(sums.totals[which], column, total);
}

inline void finish(const ColumnSums& sums, const Plan& plan, const Queue& queue) {
  ColumnSums wanted{};
  int count = 0;
  for (int i = 0; i < kMaxColumnSums; ++i) {
    if (!sums.totals[i].data) continue;
    wanted.totals[count] = sums.totals[i];
    wanted.partials[count++] = sums.partials[i];
  }
  if (count == 0) return;
  int depth = 1;
  while (depth * kFinishBatch < plan.groups && depth < kFinishThreads / kWarpSize) depth *= 2;
  const int64_t tiles = ceil_div(plan.shape.width, kFinishThreads / depth);
  launch(finish_kernel, tiles * count, dim3(kFinishThreads / depth, depth), 0, queue, wanted,
         plan.groups, plan.shape.width, static_cast<unsigned>(tiles));
}

}  // namespace syncnorm::kernels::rownorm
