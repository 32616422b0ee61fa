// Per-channel sums over [rows][channels][plane], a team of threads to a channel. See reduce.cuh.
#pragma once

#include "batch_norm/plane_cursors.cuh"
#include "batch_norm/staged/counting.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"

namespace syncnorm::kernels::batch_norm {

// Vectors of each tensor in flight. With more, fewer threads fit, and small inputs take longer.
// Four of four tensors would spill, and so would four with a ragged plane's words of a mask.
template <typename Pass, bool Ragged>
constexpr int kPlaneBatch = Pass::kTensors < 4 && !(Ragged && kMasked<Pass>) ? 4 : 3;

// `partials` is [channel][split], or null to publish from here.
template <typename Pass, typename Cursor>
__global__ void __launch_bounds__(kMaxThreads)
    reduce_planes_kernel(const __grid_constant__ Pass pass, const __grid_constant__ Plan plan,
                         Totals<Pass>* const partials) {
  using Accumulator = typename Pass::Accumulator;
  constexpr int kLanes = Cursor::kLanes;
  constexpr bool kRagged = !std::is_same_v<Cursor, PlaneCursor<kLanes, false>>;
  constexpr int kBatch = kPlaneBatch<Pass, kRagged>;
  __shared__ Totals<Pass> warp_sums[kMaxThreads / kWarpSize];

  const auto [tile, split] = plan.by_splits.divide(blockIdx.x);
  const int64_t channel = tile * plan.teams + threadIdx.y;
  Cursor cursor(plan, channel, split * plan.team + threadIdx.x);

  launch_dependents();
  warm_up(pass, plan);
  Cursor ahead = cursor;
  unrolled<kBatch>([&](int) {
    const VectorAccess access = ahead.next();
    pass.prefetch(access.offset, access.wanted);
  });
  await_previous_kernel();
  const auto channel_constants = pass.constants(plan.shape, min(channel, plan.shape.channels - 1));
  typename Pass::Constants constants[kLanes];
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) constants[lane] = channel_constants;

  Accumulator sums;
  int values = 0;
  while (!cursor.done()) {
    VectorAccess accesses[kBatch];
    typename Pass::template Loaded<kLanes> batch[kBatch];
    PendingPlaneMask<Pass, kLanes, kRagged> masks[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      accesses[i] = cursor.next();
      if (!accesses[i].wanted) continue;
      batch[i] = pass.template load<kLanes>(accesses[i].offset);
      masks[i].load(pass, accesses[i].offset);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!accesses[i].wanted) continue;
      typename Accumulator::Term terms[kLanes];
      const LaneMask mask = take_terms(pass, batch[i], masks[i], constants, accesses[i].offset,
                                       accesses[i].mask, terms);
      if constexpr (kMasked<Pass>) {
        if (mask == 0) continue;
        if (values == 0) {
          unrolled<kLanes>([&](int lane) {
            if (mask >> lane & 1) sums.seed(terms[lane]);
          });
        }
      } else if (values == 0) {
        // A plane is longer than a vector, so it owns the first lane or the last.
        sums.seed(mask & 1 ? terms[0] : terms[kLanes - 1]);
      }
      const auto add = [&](LaneMask lanes) {
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) sums.add(terms[lane], lanes >> lane & 1);
        values += __popc(lanes);
      };
      // Most vectors have no padding, and need no choice in each lane.
      kMasked<Pass>&& mask == kAllLanes<kLanes> ? add(kAllLanes<kLanes>) : add(mask);
      // The seed may have been an outlier.
      if ((i == 0 || kMasked<Pass>) && values <= kLanes) sums.recentre(values);
    }
    if (values > 0) sums.recentre(values);
  }

#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    const int other_values = shuffle_down(values, distance);
    sums.absorb(values, shuffle_down(sums, distance), other_values);
    values += other_values;
  }
  const int warps = plan.team / kWarpSize;
  Totals<Pass>* const team_sums = warp_sums + threadIdx.y * warps;
  if (threadIdx.x % kWarpSize == 0)
    team_sums[threadIdx.x / kWarpSize] = totals_of<Pass>(sums, values);
  __syncthreads();

  if (threadIdx.x != 0 || channel >= plan.shape.channels) return;
  Totals<Pass> totals{};
#pragma unroll 4
  for (int warp = 0; warp < warps; ++warp) totals += team_sums[warp];
  if (partials) {
    partials[channel * plan.splits + split] = totals;
  } else {
    pass.publish(plan.shape, channel, channel_constants, totals);
  }
}

}  // namespace syncnorm::kernels::batch_norm
