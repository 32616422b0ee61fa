// Per-channel sums over [rows][channels][plane], a team of threads to a channel. See reduce.cuh.
#pragma once

#include "batchnorm/accumulators.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"

namespace syncnorm::kernels::batchnorm {

struct VectorAccess {
  int64_t offset;
  LaneMask mask;  // zero: nothing to load
};

// Deals the vectors of one channel's planes out to the threads that share it, in address order.
// A ragged plane isn't whole vectors: it is read as the aligned vectors that it touches, with the
// neighbouring channels' lanes masked.
template <int Lanes, bool Ragged>
class PlaneCursor {
  using Position = std::conditional_t<Ragged, int, int64_t>;  // see kMaxRaggedPlane

 public:
  __device__ PlaneCursor(const Plan& plan, int64_t channel, unsigned thread)
      : plane_(plan.shape.plane), row_(plan.shape.row_elements()), end_(plan.covered) {
    span_ = (plane_ + (Ragged ? 2 * (Lanes - 1) : 0)) / Lanes * Lanes;
    const unsigned threads = plan.splits * plan.team;
    const unsigned vectors = min(int64_t{span_} / Lanes, int64_t{threads} + 1);
    position_step_ = threads % vectors * Lanes;
    start_step_ = threads / vectors * row_;
    position_ = thread % vectors * Lanes;
    start_ = channel < plan.shape.channels ? thread / vectors * row_ + channel * plane_ : end_;
  }

  __device__ bool done() const { return start_ >= end_; }

  __device__ VectorAccess next() {
    const VectorAccess access = current();
    position_ += position_step_;
    start_ += start_step_;
    if (position_ >= span_) {
      position_ -= span_;
      start_ += row_;
    }
    return access;
  }

 private:
  __device__ VectorAccess current() const {
    if constexpr (!Ragged) {
      return {start_ + position_, done() ? 0 : kAllLanes<Lanes>};
    } else {
      const int within = position_ - static_cast<int>(start_ & (Lanes - 1));
      const int first_lane = max(-within, 0);
      const int end_lane = min(max(plane_ - within, 0), Lanes);
      const LaneMask mask = ~(~0u << end_lane) & (~0u << first_lane);
      return {start_ + within, start_ + within < end_ ? mask : 0};
    }
  }

  Position plane_;
  int64_t row_, end_;
  Position span_;  // elements in the vectors that a plane can touch
  Position position_, position_step_;
  int64_t start_, start_step_;  // of the current plane
};

// `partials` is [channel][split], or null to publish from here.
template <typename Pass, int Lanes, bool Ragged>
__global__ void __launch_bounds__(kMaxThreads)
    reduce_planes_kernel(const Pass pass, const Plan plan, double2* const partials) {
  using Accumulator = typename Pass::Accumulator;
  __shared__ double2 warp_sums[kMaxThreads / kWarpSize];

  const auto splits = static_cast<unsigned>(plan.splits);
  const int split = blockIdx.x % splits;
  const int64_t channel = int64_t{blockIdx.x / splits} * plan.teams + threadIdx.y;
  PlaneCursor<Lanes, Ragged> cursor(plan, channel, split * plan.team + threadIdx.x);
  const CachePolicy policy = CachePolicy::make(plan.evict_first);

  await_previous_kernel();
  admit_next_kernel();
  const auto channel_constants = pass.constants(plan.shape, min(channel, plan.shape.channels - 1));
  typename Pass::Constants constants[Lanes];
#pragma unroll
  for (int lane = 0; lane < Lanes; ++lane) constants[lane] = channel_constants;

  Accumulator sums;
  int values = 0;
  while (!cursor.done()) {
    VectorAccess accesses[Pass::kBatch];
    typename Pass::template Loaded<Lanes> batch[Pass::kBatch];
#pragma unroll
    for (int i = 0; i < Pass::kBatch; ++i) {
      accesses[i] = cursor.next();
      if (accesses[i].mask) batch[i] = pass.template load<Lanes>(accesses[i].offset, policy);
    }
#pragma unroll
    for (int i = 0; i < Pass::kBatch; ++i) {
      if (!accesses[i].mask) continue;
      const LaneMask mask = Ragged ? accesses[i].mask : kAllLanes<Lanes>;
      typename Accumulator::Term terms[Lanes];
      pass.terms(batch[i], constants, accesses[i].offset, mask, terms);
      // A plane is longer than a vector, so it owns the first lane or the last.
      if (values == 0) sums.seed(mask & 1 ? terms[0] : terms[Lanes - 1]);
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane) {
        if (mask >> lane & 1) sums.add(terms[lane]);
      }
      values += __popc(mask);
      if (i == 0 && values <= Lanes) sums.recentre(values);  // the seed may have been an outlier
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
  double2* const team_sums = warp_sums + threadIdx.y * warps;
  if (threadIdx.x % kWarpSize == 0) team_sums[threadIdx.x / kWarpSize] = sums.totals(values);
  __syncthreads();

  if (threadIdx.x != 0 || channel >= plan.shape.channels) return;
  double2 totals{};
  for (int warp = 0; warp < warps; ++warp) totals += team_sums[warp];
  if (partials) {
    partials[channel * plan.splits + split] = totals;
  } else {
    pass.publish(plan.shape, channel, channel_constants, totals);
  }
}

}  // namespace syncnorm::kernels::batchnorm
