// Two sums for each channel, in any layout. The kernels do the indexing; a Pass says what to sum:
//
//   Element, Accumulator, Constants, Loaded<Lanes>
//   kColumnBatch                              Loaded values in flight in a thread, over columns
//   kTensors                                  how many it reads, at most
//   constants(shape, channel)                 what the channel's elements have in common
//   prefetch(offset, wanted)                  asks L2 for what a load there will read
//   load<Lanes>(offset, hint...)              issues the loads, and uses none; see Pack::load
//   terms(loaded, constants, offset, mask, out)   each lane's term of the sums
//   publish(shape, channel, constants, sums)  called once a channel
//
// A pass may have a mask (masking.cuh). Its sums then come with their count.
//
// Partial sums are merged in a fixed order, within a cluster or else by a second kernel. Merging
// them through global memory, as on_chip/ does, takes longer than that kernel.
#pragma once

#include <algorithm>

#include "batch_norm/staged/reduce_columns.cuh"
#include "batch_norm/staged/reduce_planes.cuh"

namespace syncnorm::kernels::batch_norm {

constexpr int kFinishWarps = 4;
constexpr int kFinishBatch = 8;

// This thread's share of the sums over the channel's elements that lie past plan.covered.
template <typename Pass>
__device__ Totals<Pass> sum_uncovered(const Pass& pass, const Plan& plan, int64_t channel,
                                      const typename Pass::Constants& channel_constants) {
  const Shape& shape = plan.shape;
  const typename Pass::Constants constants[1] = {channel_constants};
  Totals<Pass> totals{};
  for (int64_t row = plan.by_row.divide(plan.covered).quotient; row < shape.rows; ++row) {
    const int64_t start = row * shape.row_elements() + channel * shape.plane;
    for (int64_t offset = max(start, plan.covered) + threadIdx.x; offset < start + shape.plane;
         offset += kWarpSize) {
      typename Pass::Accumulator::Term term[1];
      const auto loaded = pass.template load<1>(offset);
      PendingMask<Pass, 1> mask;
      mask.load(pass, offset);
      if (!take_terms(pass, loaded, mask, constants, offset, kAllLanes<1>, term)) continue;
      typename Pass::Accumulator single;
      single.seed(term[0]);
      single.add(term[0]);
      totals += totals_of<Pass>(single, 1);
    }
  }
  return totals;
}

// A warp to a channel.
template <typename Pass>
__global__ void __launch_bounds__(kFinishWarps* kWarpSize)
    finish_kernel(const __grid_constant__ Pass pass, const __grid_constant__ Plan plan,
                  const Totals<Pass>* const partials) {
  const int64_t channel = int64_t{blockIdx.x} * kFinishWarps + threadIdx.y;
  const int64_t count = plan.partials_per_channel();
  launch_dependents();
  warm_up(pass, plan);
  await_previous_kernel();
  if (channel >= plan.shape.channels) return;

  const auto constants = pass.constants(plan.shape, channel);
  Totals<Pass> totals{};
  for (int64_t first = threadIdx.x; first < count; first += kFinishBatch * kWarpSize) {
    Totals<Pass> batch[kFinishBatch] = {};
#pragma unroll
    for (int i = 0; i < kFinishBatch; ++i) {
      const int64_t index = first + i * kWarpSize;
      if (index < count) batch[i] = partials[channel * count + index];
    }
#pragma unroll
    for (const Totals<Pass> partial : batch) totals += partial;
  }
  if (plan.covered < plan.shape.elements()) totals += sum_uncovered(pass, plan, channel, constants);

#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    totals += shuffle_down(totals, distance);
  }
  if (threadIdx.x == 0) pass.publish(plan.shape, channel, constants, totals);
}

template <typename Pass>
auto reduction_kernel(const Plan& plan) {
  constexpr int kLanes = kVectorLanes<typename Pass::Element>;
  if (plan.traversal == Traversal::kColumns) {
    return plan.lanes == 1 ? reduce_columns_kernel<Pass, 1> : reduce_columns_kernel<Pass, kLanes>;
  }
  if (plan.lanes == 1) return reduce_planes_kernel<Pass, PlaneCursor<1, false>>;
  if (!plan.ragged()) return reduce_planes_kernel<Pass, PlaneCursor<kLanes, false>>;
  return RowCursor<kLanes>::suits(plan) ? reduce_planes_kernel<Pass, RowCursor<kLanes>>
                                        : reduce_planes_kernel<Pass, PlaneCursor<kLanes, true>>;
}

template <typename Pass>
void load_reduction() {
  constexpr int kLanes = kVectorLanes<typename Pass::Element>;
  load_kernels(reduce_columns_kernel<Pass, 1>, reduce_columns_kernel<Pass, kLanes>,
               reduce_planes_kernel<Pass, PlaneCursor<1, false>>,
               reduce_planes_kernel<Pass, PlaneCursor<kLanes, false>>,
               reduce_planes_kernel<Pass, PlaneCursor<kLanes, true>>,
               reduce_planes_kernel<Pass, RowCursor<kLanes>>, finish_kernel<Pass>);
}

// The fewest for any of these cursors.
template <typename Pass, typename... Cursors>
int query_resident_threads(int /*device*/) {
  return kMinPlaneThreads * std::min({resident_blocks(
                                reinterpret_cast<const void*>(reduce_planes_kernel<Pass, Cursors>),
                                kMinPlaneThreads)...});
}

// Either cursor may get ragged planes, since that depends on the plan.
template <typename Pass>
int resident_threads(const Plan& layout, int device) {
  constexpr int kLanes = kVectorLanes<typename Pass::Element>;
  using Scalar = PlaneCursor<1, false>;
  using Whole = PlaneCursor<kLanes, false>;
  using Ragged = PlaneCursor<kLanes, true>;
  if (layout.lanes == 1) return once_per_device<query_resident_threads<Pass, Scalar>>(device);
  if (!layout.ragged()) return once_per_device<query_resident_threads<Pass, Whole>>(device);
  return once_per_device<query_resident_threads<Pass, Ragged, RowCursor<kLanes>>>(device);
}

template <typename Pass>
Plan plan_reduction_of(const Problem& problem, DeviceLimits limits) {
  if (kMasked<Pass>) limits.resident_clusters[kMaxCluster] = 0;  // a cluster passes on no counts
  Choice choice = choose_reduction(problem, limits, resident_threads<Pass>);
  choice.counts = kMasked<Pass>;
  choice.streamed = streamed_share(problem, limits, Pass::kTensors);
  return plan_reduction(problem, choice);
}

// The first kernel. Without `partials`, it publishes the sums.
template <typename Pass>
void launch_reduction(const Pass& pass, const Plan& plan, Totals<Pass>* partials,
                      const Queue& queue) {
  if (plan.blocks() == 0) return;
  const int shared_bytes = plan.traversal == Traversal::kColumns
                               ? ColumnScratch<ColumnAccumulator<Pass>>(plan).bytes
                               : 0;
  launch(reduction_kernel<Pass>(plan), Grid(plan.blocks(), plan.cluster),
         dim3(plan.team, plan.teams), shared_bytes, queue, pass, plan, partials);
}

template <typename Pass>
void reduce(const Pass& pass, const Plan& plan, double* partial_doubles, const Queue& queue) {
  if (plan.finishes_in_one_kernel()) return launch_reduction(pass, plan, nullptr, queue);
  auto* const partials = reinterpret_cast<Totals<Pass>*>(partial_doubles);
  launch_reduction(pass, plan, partials, queue);
  launch(finish_kernel<Pass>, ceil_div(plan.shape.channels, kFinishWarps),
         dim3(kWarpSize, kFinishWarps), 0, queue, pass, plan, partials);
}

}  // namespace syncnorm::kernels::batch_norm
