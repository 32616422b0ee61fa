// Two ways to divide the vectors of one channel's planes among its threads, both in address order.
// A *ragged* plane, one that isn't whole vectors, is read as the aligned vectors that it touches,
// with the neighbouring channels' lanes masked.
#pragma once

#include "batch_norm/staged/plan.h"
#include "common/pack.cuh"

namespace syncnorm::kernels::batch_norm {

struct VectorAccess {
  int64_t offset;
  LaneMask mask;
  bool wanted;  // false: there is nothing to load, whatever the mask
};

// The aligned vector that is `position` elements on from the one in which a plane starts.
template <int Lanes>
__device__ VectorAccess ragged_access(int64_t plane_start, int plane, int position) {
  const int within = position - static_cast<int>(plane_start & (Lanes - 1));
  const int first_lane = max(-within, 0);
  const int end_lane = min(max(plane - within, 0), Lanes);
  return {plane_start + within, ~(~0u << end_lane) & (~0u << first_lane), end_lane > 0};
}

// Threads take consecutive vectors, running on from one plane into the channel's next.
template <int Lanes, bool Ragged>
class PlaneCursor {
  using Position = std::conditional_t<Ragged, int, int64_t>;  // see kMaxRaggedPlane

 public:
  static constexpr int kLanes = Lanes;

  __device__ PlaneCursor(const Plan& plan, int64_t channel, unsigned thread)
      : plane_(plan.shape.plane),
        span_(plan.plane_vectors * Lanes),
        row_(plan.shape.row_elements()),
        end_(plan.covered) {
    const auto step = plan.by_plane_vectors.divide(plan.splits * plan.team);
    const auto first = plan.by_plane_vectors.divide(thread);
    position_step_ = step.remainder * Lanes;
    start_step_ = step.quotient * row_;
    position_ = first.remainder * Lanes;
    start_ = channel < plan.shape.channels ? first.quotient * row_ + channel * plane_ : end_;
  }

  __device__ bool done() const { return start_ >= end_; }

  __device__ VectorAccess next() {
    VectorAccess access{start_ + position_, kAllLanes<Lanes>, !done()};
    if constexpr (Ragged) {
      access = ragged_access<Lanes>(start_, plane_, position_);
      access.wanted &= access.offset < end_;
    }
    position_ += position_step_;
    start_ += start_step_;
    if (position_ >= span_) {
      position_ -= span_;
      start_ += row_;
    }
    return access;
  }

 private:
  Position plane_, span_;
  int64_t row_, end_;
  Position position_, position_step_;
  int64_t start_, start_step_;  // of the current plane
};

// Each thread keeps one vector of the plane, down the rows, so its mask is worked out only once.
// On small ragged planes, working it out for every vector takes longer than the loads do.
template <int Lanes>
class RowCursor {
 public:
  static constexpr int kLanes = Lanes;

  // Every row must be aligned alike, and the threads left over by whole planes must be few.
  static bool suits(const Plan& plan) {
    const int64_t threads = plan.splits * plan.team;
    return plan.folds == 1 && 4 * (threads % plan.plane_vectors) <= threads;
  }

  __device__ RowCursor(const Plan& plan, int64_t channel, unsigned thread) : end_(plan.covered) {
    const Shape& shape = plan.shape;
    const int64_t rows_at_once = plan.by_plane_vectors.divide(plan.splits * plan.team).quotient;
    const auto [row, vector] = plan.by_plane_vectors.divide(thread);
    const VectorAccess first = ragged_access<Lanes>(
        row * shape.row_elements() + channel * shape.plane, shape.plane, vector * Lanes);
    offset_ = first.wanted && row < rows_at_once && channel < shape.channels ? first.offset : end_;
    mask_ = first.mask;
    step_ = rows_at_once * shape.row_elements();
  }

  __device__ bool done() const { return offset_ >= end_; }

  __device__ VectorAccess next() {
    const VectorAccess access{offset_, mask_, !done()};
    offset_ += step_;
    return access;
  }

 private:
  int64_t offset_, step_, end_;
  LaneMask mask_;
};

}  // namespace syncnorm::kernels::batch_norm
