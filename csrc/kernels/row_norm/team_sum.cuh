// Sums over the threads that share a row: part of a warp, several warps, or a cluster of blocks.
#pragma once

#include "common/cluster.cuh"
#include "common/pack.cuh"
#include "row_norm/plan.h"

namespace syncnorm::kernels::row_norm {

// Over each group of `lanes` lanes, a power of two; if there are more, over the warp.
template <bool Both>
__device__ float2 sum_lanes(float2 sums, unsigned lanes = kWarpSize) {
#pragma unroll
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    sums.x += __shfl_xor_sync(~0u, sums.x, distance);
    if (Both) sums.y += __shfl_xor_sync(~0u, sums.y, distance);
  }
  return sums;
}

// Every thread of the block constructs one, and calls one of its functions equally often, at least
// once. Each call waits for the other warps once.
class TeamSum {
 public:
  __device__ TeamSum(const Plan& plan, void* shared)
      : plan_(plan), mbarriers_(static_cast<Mbarrier*>(shared)) {
    if (plan.cluster == 1) return;
    if (threadIdx.x < 2) mbarriers_[threadIdx.x].init();
    cluster_arrive();
  }

  // Without `Both`, only the first of the pair is summed.
  template <bool Both>
  __device__ float2 of(float2 own) {
    if (plan_.parts == 1) return sum_lanes<Both>(own, plan_.team);
    return sum_parts<Both>(exchange(sum_lanes<Both>(own)), [](float2 part) { return part; });
  }

  // The same for a block that stays for many rows, and has at most 16 warps. Its teams don't wait
  // for each other, so that one computes while another sums.
  template <bool Both>
  __device__ float2 of_own_team(float2 own) {
    if (!Both) own.y = 0.f;
    if (plan_.parts == 1 || plan_.cluster > 1) return of<Both>(own);
    own = sum_lanes<Both>(own);
    float2* const parts = buffer<float2>(calls_++ % 2);
    if (threadIdx.x % kWarpSize == 0) parts[threadIdx.x / kWarpSize] = own;
    sync_warps(1 + threadIdx.y, plan_.team);
    float2 read[4];
    unrolled<4>([&](int i) {
      const unsigned part = threadIdx.x % 4 + 4 * i;
      read[i] = part < plan_.parts ? parts[part] : float2{};
    });
    return sum_lanes<Both>({(read[0].x + read[1].x) + (read[2].x + read[3].x),
                            (read[0].y + read[1].y) + (read[2].y + read[3].y)},
                           4);
  }

  struct Moments {
    float correction;  // the row's mean, less this warp's shift
    float variance;
  };

  // `own` holds the sums of d^2 and of d over this thread's `count` values, where d = x - shift.
  // The shift is the same for a team's threads in one warp, and near their mean.
  __device__ Moments moments(float shift, float2 own, unsigned count) {
    const float inverse = plan_.inverse_width;
    if (plan_.parts == 1) {
      const float2 sums = sum_lanes<true>(own, plan_.team);
      const float correction = sums.y * inverse;
      return {correction, fmaf(-correction, correction, sums.x * inverse)};
    }
    const float2 sums = sum_lanes<true>(own);
    const float values = __reduce_add_sync(~0u, count);
    const float4* const parts = exchange(float4{sums.x, sums.y, shift, values});
    // First the mean and then the squares about it, since the warps' means may lie far apart.
    const float correction = inverse * sum_parts<false>(parts, [&](float4 part) {
                                         return float2{fmaf(part.w, part.z - shift, part.y)};
                                       }).x;
    const float squares = sum_parts<false>(parts, [&](float4 part) {
                            const float gap = part.z - shift - correction;
                            return float2{fmaf(gap, fmaf(part.w, gap, 2.f * part.y), part.x)};
                          }).x;
    return {correction, squares * inverse};
  }

 private:
  template <typename Part>
  __device__ Part* buffer(unsigned turn) const {
    return reinterpret_cast<Part*>(mbarriers_ + 2) +
           (turn * plan_.teams + threadIdx.y) * plan_.parts;
  }

  // Returns the parts of all the team's warps. Calls take turns with two buffers: no warp gets two
  // calls ahead of another, since each call needs every warp's part.
  template <typename Part>
  __device__ const Part* exchange(Part own) {
    const unsigned lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    const unsigned turn = calls_ % 2;
    Part* const parts = buffer<Part>(turn);
    if (plan_.cluster == 1) {
      if (lane == 0) parts[warp] = own;
      __syncthreads();
    } else {
      Mbarrier& mbarrier = mbarriers_[turn];
      const unsigned rank = blockIdx.x & (plan_.cluster - 1);
      if (calls_ == 0) cluster_wait();
      if (threadIdx.x == 0) mbarrier.expect(plan_.parts * sizeof(Part));
      if (lane < plan_.cluster) mbarrier.send(lane, parts + warp * plan_.cluster + rank, own);
      mbarrier.await(calls_ / 2);
    }
    ++calls_;
    return parts;
  }

  // Each group of `part_lanes` lanes sums all the parts, so few parts need few shuffles.
  template <bool Both, typename Part, typename Term>
  __device__ float2 sum_parts(const Part* parts, Term term) const {
    float2 total{};
#pragma unroll 1
    for (unsigned i = threadIdx.x & (plan_.part_lanes - 1); i < plan_.parts; i += kWarpSize) {
      const float2 value = term(parts[i]);
      total = {total.x + value.x, total.y + value.y};
    }
    return sum_lanes<Both>(total, plan_.part_lanes);
  }

  const Plan& plan_;
  Mbarrier* const mbarriers_;
  uint32_t calls_ = 0;
};

}  // namespace syncnorm::kernels::row_norm
