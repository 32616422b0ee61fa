// Mirrors the two walks of batch_norm/staged/map.cuh, which end at plan.covered. Keep it in step
// with them.
#pragma once

#include "batch_norm/staged/columns.cuh"
#include "checker.h"
#include "common/pack.cuh"

namespace syncnorm::kernels::batch_norm {

template <typename Pass, int Lanes>
void mirror_column_map(const Pass pass, const Plan plan) {
  static ColumnConstants<Pass, Lanes> shared_constants;
  const ColumnTile tile(plan, blockIdx.x, Lanes);
  typename Pass::Constants constants[Lanes];
  shared_constants.share(pass, plan, tile, constants);
  if (threadIdx.x * Lanes >= tile.columns) return;
  for (int i = 0; i < kMapBatch; ++i) {
    const int64_t from_end = (int64_t{tile.split} * kMapBatch + i) * plan.teams + threadIdx.y + 1;
    const int64_t row_start = plan.covered - from_end * plan.width;
    const int64_t offset = row_start + tile.first_column + threadIdx.x * Lanes;
    if (offset >= 0) pass.apply(pass.template load<Lanes>(offset), constants, offset);
  }
}

inline int plane_table_entries(const Plan& plan) {
  return plan.team * plan.batch * plan.lanes / plan.shape.plane + 3;
}

template <typename Pass, int Lanes>
void mirror_plane_map(const Pass pass, const Plan plan) {
  const int run = plan.team * plan.batch * Lanes;
  const int64_t start = int64_t{gridDim.x - 1 - blockIdx.x} * run;
  const auto [first_plane, first_offset] = plan.by_plane.divide(start);
  const unsigned plane = min<int64_t>(plan.shape.plane, run);
  const unsigned first_left = min<int64_t>(plan.shape.plane - first_offset, plane);
  for (int i = 0; i < kMapBatch; ++i) {
    const int position = (i * plan.team + threadIdx.x) * Lanes;
    if (position >= min<int64_t>(run, plan.covered - start)) return;
    const unsigned shifted = position + plane - first_left;
    const int entry = __umulhi(shifted, ~0u / plane + 1);
    REQUIRE(entry + 1 < plane_table_entries(plan));
    const int lanes_left = (entry + 1) * plane - shifted;
    typename Pass::Constants constants[Lanes];
    for (int lane = 0; lane < Lanes; ++lane) {
      const int64_t own_plane = first_plane + entry + (plan.ragged() && lane >= lanes_left);
      constants[lane] = pass.constants(plan.shape, plan.by_channels.divide(own_plane).remainder);
    }
    pass.apply(pass.template load<Lanes>(start + position), constants, start + position);
  }
}

template <typename Pass>
void mirror_map(const Pass& pass, const Plan& plan, const Queue& queue) {
  if (plan.blocks() == 0) return;
  constexpr int kLanes = kVectorLanes<typename Pass::Element>;
  const dim3 threads(plan.team, plan.teams);
  if (plan.traversal == Traversal::kColumns) {
    launch(plan.lanes == 1 ? mirror_column_map<Pass, 1> : mirror_column_map<Pass, kLanes>,
           plan.blocks(), threads, 0, queue, pass, plan);
  } else {
    launch(plan.lanes == 1 ? mirror_plane_map<Pass, 1> : mirror_plane_map<Pass, kLanes>,
           plan.blocks(), threads, plane_table_entries(plan) * sizeof(typename Pass::Constants),
           queue, pass, plan);
  }
}

}  // namespace syncnorm::kernels::batch_norm
