// An elementwise pass with per-channel constants, in any layout. The kernels here decide which
// thread reads which element; a Pass says what to compute:
//
//   Element, Constants, Loaded<Lanes>
//   constants(shape, channel)         what the channel's elements have in common
//   load<Lanes>(offset)               issues the loads, and uses none of them
//   apply(loaded, constants, offset)  computes and stores
//   record_threads(shape)             on the host: threads wanted for work beside the map
//   record(shape, thread, threads)    that work; called by whole blocks, `threads` threads in all
//
// A pass may have a mask (masking.cuh).
//
// Maps run backwards, since the reduction before them ran forwards and left the array's end in L2.
#pragma once

#include <algorithm>

#include "batch_norm/staged/columns.cuh"
#include "batch_norm/staged/masking.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"

namespace syncnorm::kernels::batch_norm {

struct TailBlocks {
  unsigned blocks;
  unsigned recording_blocks;  // the first of those
};

template <typename Pass, typename Loaded, typename Pending, typename Constants>
__device__ void apply_pass(const Pass& pass, const Loaded& loaded, const Pending& mask,
                           const Constants& constants, int64_t offset) {
  if constexpr (kMasked<Pass>) {
    pass.apply(loaded, constants, offset, mask.counted(pass, offset));
  } else {
    pass.apply(loaded, constants, offset);
  }
}

// Tail blocks run `record`, and map the elements after the last whole vector or folded row. They
// come first in the grid, so that they delay no other block.
template <typename Pass>
__device__ void run_tail_block(const Pass& pass, const Plan& plan, TailBlocks tail) {
  const int64_t thread = int64_t{blockIdx.x} * plan.threads() + thread_rank();
  warm_up(pass, plan);
  await_previous_kernel();
  launch_dependents();
  if (blockIdx.x < tail.recording_blocks) {
    pass.record(plan.shape, static_cast<int>(thread), tail.recording_blocks * plan.threads());
  }
  if (const int64_t offset = plan.covered + thread; offset < plan.shape.elements()) {
    const typename Pass::Constants constants[1] = {
        pass.constants(plan.shape, channel_of(plan, offset))};
    PendingMask<Pass, 1> mask;
    mask.load(pass, offset);
    apply_pass(pass, pass.template load<1>(offset), mask, constants, offset);
  }
}

template <typename Pass, int Lanes>
__global__ void __launch_bounds__(kMaxThreads)
    map_columns_kernel(const __grid_constant__ Pass pass, const __grid_constant__ Plan plan,
                       const TailBlocks tail) {
  __shared__ ColumnConstants<Pass, Lanes> shared_constants;
  if (blockIdx.x < tail.blocks) return run_tail_block(pass, plan, tail);

  const ColumnTile tile(plan, blockIdx.x - tail.blocks, Lanes, kTakesSamples<Pass>);
  const int64_t step = plan.teams * plan.width;
  const int64_t rows_from_end = int64_t{tile.split} * kMapBatch * plan.teams + threadIdx.y + 1;
  int64_t offset = plan.covered - rows_from_end * plan.width + tile.first_column;
  offset = threadIdx.x * Lanes < tile.columns ? offset + threadIdx.x * Lanes : -1;
  const int64_t start = tile.first_element(plan);

  warm_up(pass, plan);
  await_previous_kernel();
  launch_dependents();
  typename Pass::template Loaded<Lanes> batch[kMapBatch];
  PendingMask<Pass, Lanes> masks[kMapBatch];
#pragma unroll
  for (int i = 0; i < kMapBatch; ++i) {
    if (offset < i * step) continue;
    batch[i] = pass.template load<Lanes>(start + offset - i * step);
    masks[i].load(pass, start + offset - i * step);
  }
  typename Pass::Constants constants[Lanes];
  shared_constants.share(pass, plan, tile, constants);
#pragma unroll
  for (int i = 0; i < kMapBatch; ++i) {
    if (offset >= i * step)
      apply_pass(pass, batch[i], masks[i], constants, start + offset - i * step);
  }
}

// Entries in a block's table of constants: the planes that its run of elements can touch, and one
// more for the neighbour that a ragged plane's last vector looks up.
__host__ __device__ inline int planes_in_run(const Plan& plan) {
  return plan.by_plane.divide(plan.team * plan.batch * plan.lanes).quotient + 3;
}

// A block takes a run of consecutive elements. If `Ragged`, a vector can straddle two channels.
// With a mask too, ptxas would spill loads in flight to fit two blocks, unless told that one will
// do.
template <typename Pass, int Lanes, bool Ragged>
__global__ void __launch_bounds__(kMaxThreads, Ragged&& kMasked<Pass> ? 1 : 0)
    map_planes_kernel(const __grid_constant__ Pass pass, const __grid_constant__ Plan plan,
                      const TailBlocks tail) {
  using Constants = typename Pass::Constants;
  extern __shared__ double2 dynamic_shared[];
  auto* const table = reinterpret_cast<Constants*>(dynamic_shared);
  if (blockIdx.x < tail.blocks) return run_tail_block(pass, plan, tail);

  const int run = plan.team * plan.batch * Lanes;
  const int64_t start = int64_t{gridDim.x - 1 - blockIdx.x} * run;
  const int length = min(int64_t{run}, plan.covered - start);
  const auto position = [&](int i) -> int { return (i * plan.team + threadIdx.x) * Lanes; };

  warm_up(pass, plan);
  await_previous_kernel();
  launch_dependents();
  typename Pass::template Loaded<Lanes> batch[kMapBatch];
  PendingPlaneMask<Pass, Lanes, Ragged> masks[kMapBatch];
#pragma unroll
  for (int i = 0; i < kMapBatch; ++i) {
    if (position(i) >= length) continue;
    batch[i] = pass.template load<Lanes>(start + position(i));
    masks[i].load(pass, start + position(i));
  }

  const auto [first_plane, first_offset] = plan.by_plane.divide(start);
  const int entries = planes_in_run(plan);
#pragma unroll 1
  for (int entry = threadIdx.x; entry < entries; entry += plan.team) {
    const int64_t channel = plan.by_channels.divide(first_plane + entry).remainder;
    table[entry] = pass.constants(plan.shape, channel);
  }
  // Within one run, a longer plane is no different from one of the run's length. That keeps the
  // positions small enough for a multiplication to divide them exactly.
  const unsigned plane = min(plan.shape.plane, int64_t{run});
  const unsigned first_left = min(plan.shape.plane - first_offset, int64_t{plane});
  const unsigned inverse_plane = ~0u / plane + 1;
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kMapBatch; ++i) {
    if (position(i) >= length) break;
    const unsigned shifted = position(i) + plane - first_left;
    const unsigned entry = __umulhi(shifted, inverse_plane);
    const int lanes_left = (entry + 1) * plane - shifted;
    const Constants own = table[entry];
    const Constants next = table[entry + 1];
    Constants constants[Lanes];
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) {
      constants[lane] = own;
      if (Ragged && lane > 0 && lane >= lanes_left) constants[lane] = next;
    }
    apply_pass(pass, batch[i], masks[i], constants, start + position(i));
  }
}

template <typename Pass>
auto map_kernel(const Plan& plan) {
  constexpr int kLanes = kVectorLanes<typename Pass::Element>;
  if (plan.traversal == Traversal::kColumns) {
    return plan.lanes == 1 ? map_columns_kernel<Pass, 1> : map_columns_kernel<Pass, kLanes>;
  }
  if (plan.lanes == 1) return map_planes_kernel<Pass, 1, false>;
  return plan.ragged() ? map_planes_kernel<Pass, kLanes, true>
                       : map_planes_kernel<Pass, kLanes, false>;
}

template <typename Pass>
void load_map() {
  constexpr int kLanes = kVectorLanes<typename Pass::Element>;
  load_kernels(map_columns_kernel<Pass, 1>, map_columns_kernel<Pass, kLanes>,
               map_planes_kernel<Pass, 1, false>, map_planes_kernel<Pass, kLanes, true>,
               map_planes_kernel<Pass, kLanes, false>);
}

template <typename Pass>
void map(const Pass& pass, const Plan& plan, const Queue& queue) {
  const int64_t recording_blocks = ceil_div(pass.record_threads(plan.shape), plan.threads());
  const int64_t tail_blocks =
      std::max(recording_blocks, ceil_div(plan.shape.elements() - plan.covered, plan.threads()));
  if (tail_blocks + plan.blocks() == 0) return;
  const int table_entries = plan.traversal == Traversal::kPlanes ? planes_in_run(plan) : 0;
  launch(map_kernel<Pass>(plan), tail_blocks + plan.blocks(), dim3(plan.team, plan.teams),
         table_entries * sizeof(typename Pass::Constants), queue, pass, plan,
         TailBlocks{static_cast<unsigned>(tail_blocks), static_cast<unsigned>(recording_blocks)});
}

}  // namespace syncnorm::kernels::batch_norm
