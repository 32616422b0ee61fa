// What the column reduction and the column map share: a block's place in the matrix, and the
// per-channel constants of its columns.
#pragma once

#include <type_traits>

#include "batch_norm/staged/plan.h"
#include "common/launch.cuh"

namespace syncnorm::kernels::batch_norm {

// A pass that derives from this may be given a plan with several samples.
struct TakesSamples {};

template <typename Pass>
constexpr bool kTakesSamples = std::is_base_of_v<TakesSamples, Pass>;

struct ColumnTile {
  int64_t sample = 0;
  int64_t first_column;
  int columns;
  int split;

  __device__ ColumnTile(const Plan& plan, unsigned block, int lanes, bool has_samples) {
    // Neighbouring blocks take the same rows, so that DRAM sees whole rows being read together.
    auto [quotient, tile] = plan.by_tiles.divide(block);
    split = quotient;
    if (has_samples) {
      sample = plan.by_sample_tiles.divide(tile).quotient;
      tile -= sample * plan.sample_tiles;
    }
    first_column = tile * plan.team * lanes;
    columns = min(int64_t{plan.team} * lanes, plan.width - first_column);
  }

  __device__ int64_t first_element(const Plan& plan) const { return sample * plan.covered; }
  __device__ int64_t first_channel(const Plan& plan) const { return sample * plan.shape.channels; }
};

__device__ inline int64_t channel_of(const Plan& plan, int64_t element) {
  return plan.by_channels.divide(plan.by_plane.divide(element).quotient).remainder;
}

// Each column's constants are worked out once a block, by one thread. Lives in shared memory.
template <typename Pass, int Lanes>
struct ColumnConstants {
  using Constants = typename Pass::Constants;
  Constants table[Lanes][kMaxColumnTeam + 1];  // the extra entry spreads a vector over the banks

  __device__ Constants& of(int column) { return table[column % Lanes][column / Lanes]; }

  // Every thread of the block must call this.
  __device__ void share(const Pass& pass, const Plan& plan, const ColumnTile& tile,
                        Constants (&own)[Lanes]) {
#pragma unroll 1
    for (int column = thread_rank(); column < tile.columns; column += plan.threads()) {
      const int64_t channel = channel_of(plan, tile.first_column + column);
      of(column) = pass.constants(plan.shape, tile.first_channel(plan) + channel);
    }
    __syncthreads();
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) own[lane] = table[lane][threadIdx.x];
  }
};

}  // namespace syncnorm::kernels::batch_norm
