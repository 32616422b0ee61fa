// Sums over the threads that share a row: part of a warp, several warps, or a cluster of blocks.
#pragma once

#include "common/cluster.cuh"
#include "rownorm/plan.h"

namespace syncnorm::kernels::rownorm {

// Every thread of the block constructs one, and calls it equally often, at least once. All of a
// team get the same bits.
class TeamSum {
 public:
  __device__ TeamSum(const Plan& plan, void* shared)
      : plan_(plan), mailboxes_(static_cast<Mailbox*>(shared)) {
    if (plan.cluster == 1) return;
    if (threadIdx.x < 2) mailboxes_[threadIdx.x].open();
    announce_mailboxes();
  }

  // Without `Both`, only the first of the pair is summed.
  template <bool Both>
  __device__ float2 of(float2 own) {
    if (plan_.team <= kWarpSize && plan_.cluster == 1) return across_lanes<Both>(own, plan_.team);
    own = across_lanes<Both>(own, kWarpSize);

    // Calls take turns with two buffers. No warp gets two calls ahead of another, since each call
    // needs every warp's part, so one wait a call is enough.
    const unsigned lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    const unsigned warps = plan_.team / kWarpSize, count = plan_.cluster * warps;
    const uint32_t turn = calls_ % 2;
    float2* const parts =
        reinterpret_cast<float2*>(mailboxes_ + 2) + (turn * plan_.teams + threadIdx.y) * count;
    if (plan_.cluster == 1) {
      if (lane == 0) parts[warp] = own;
      __syncthreads();
    } else {
      Mailbox& mailbox = mailboxes_[turn];
      const unsigned rank = blockIdx.x & (plan_.cluster - 1);
      if (calls_ == 0) await_mailboxes();
      if (threadIdx.x == 0) mailbox.expect(count * sizeof(float2));
      if (lane < plan_.cluster) mailbox.send(lane, parts + rank * warps + warp, own);
      mailbox.await(calls_ / 2);
    }
    ++calls_;

    float2 total{};
    if (count <= kFewParts) {
#pragma unroll
      for (unsigned part = 0; part < kFewParts; ++part) {
        if (part < count) add(total, parts[part]);
      }
      return total;
    }
#pragma unroll 1
    for (unsigned part = lane; part < count; part += kWarpSize) add(total, parts[part]);
    return across_lanes<Both>(total, kWarpSize);
  }

 private:
  static constexpr unsigned kFewParts = 5;  // reading them all is quicker than five shuffles

  __device__ static void add(float2& total, float2 part) {
    total.x += part.x;
    total.y += part.y;
  }

  template <bool Both>
  __device__ static float2 across_lanes(float2 sums, int lanes) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= lanes) break;
      sums.x += __shfl_xor_sync(~0u, sums.x, distance);
      if (Both) sums.y += __shfl_xor_sync(~0u, sums.y, distance);
    }
    return sums;
  }

  const Plan& plan_;
  Mailbox* const mailboxes_;
  uint32_t calls_ = 0;
};

}  // namespace syncnorm::kernels::rownorm
