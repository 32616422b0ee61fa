// For each *outer* index, a sum over *inner* ones, of a term that is made from a sum of partial
// sums. The stages add up a group's channels so, and the parameters' gradients a channel's samples.
// The order is fixed. A Sum provides:
//
//   partials                        [outer][inner][count], pairs of floats or doubles
//   load(outer, inner)              issues the loads that `term` needs
//   term(outer, inner, loaded, sums)
//   publish(outer, sums)
#pragma once

#include "batch_norm/accumulators.cuh"
#include "common/arithmetic.h"
#include "common/launch.cuh"
#include "common/pack.cuh"

namespace syncnorm::kernels::group_norm {

constexpr int kNestedThreads = 512, kNestedBatch = 4;

struct Nesting {
  int64_t outer, inner, count;
};

// blockDim.x threads add up one term's partial sums, blockDim.y such teams take an outer index's
// terms in turn, and a block has blockDim.z outer indices. All three are powers of two.
template <typename Sum>
__global__ void __launch_bounds__(kNestedThreads)
    nested_sum_kernel(const __grid_constant__ Sum sum, const Nesting sizes) {
  using batch_norm::shuffle_down;
  using batch_norm::operator+=;
  __shared__ double2 warp_sums[kNestedThreads / kWarpSize];
  const int64_t outer = int64_t{blockIdx.x} * blockDim.z + threadIdx.z;
  const int threads = blockDim.x * blockDim.y;
  const auto add_across = [](double2& sums, int from, int to) {
#pragma unroll 1
    for (int distance = from; distance < to; distance *= 2) sums += shuffle_down(sums, distance);
  };
  launch_dependents();
  warm_up(sum);
  await_previous_kernel();

  double2 total{};
#pragma unroll 1
  for (int64_t first_inner = 0; first_inner < sizes.inner; first_inner += blockDim.y) {
    const int64_t inner = first_inner + threadIdx.y;
    const bool exists = outer < sizes.outer && inner < sizes.inner;
    const auto loaded = sum.load(exists ? outer : 0, exists ? inner : 0);
    const auto* const partials = sum.partials + (outer * sizes.inner + inner) * sizes.count;
    double2 sums{};
#pragma unroll 1
    for (int64_t at = threadIdx.x; exists && at < sizes.count; at += kNestedBatch * blockDim.x) {
      std::decay_t<decltype(*partials)> batch[kNestedBatch] = {};
      unrolled<kNestedBatch>([&](int i) {
        if (at + i * blockDim.x < sizes.count) batch[i] = partials[at + i * blockDim.x];
      });
      for (const auto& partial : batch) sums += double2{partial.x, partial.y};
    }
    add_across(sums, 1, blockDim.x);
    if (exists && threadIdx.x == 0) total += sum.term(outer, inner, loaded, sums);
  }
  add_across(total, blockDim.x, min(threads, kWarpSize));

  if (threads > kWarpSize) {
    const int warps = threads / kWarpSize;
    double2* const own = warp_sums + threadIdx.z * warps;
    if (thread_rank() % kWarpSize == 0) own[thread_rank() / kWarpSize] = total;
    __syncthreads();
    for (int warp = 1; thread_rank() == 0 && warp < warps; ++warp) total += own[warp];
  }
  if (thread_rank() == 0 && outer < sizes.outer) sum.publish(outer, total);
}

template <typename Sum>
void nested_sum(const Sum& sum, const Nesting& sizes, const Queue& queue) {
  constexpr unsigned kLeastInner = 16, kBlockThreads = 128, kMostOuter = 64;  // CUDA's limit on z
  const int64_t gpu_threads = int64_t{4} * kNestedThreads * queue.limits.multiprocessors;
  dim3 threads(1, 1, 1);
  const auto team = [&] { return threads.x * threads.y; };
  while (threads.x * kNestedBatch < sizes.count && threads.x < kWarpSize) threads.x *= 2;
  while (threads.y < sizes.inner && team() < kNestedThreads &&
         (threads.y < kLeastInner || sizes.outer * team() < gpu_threads)) {
    threads.y *= 2;
  }
  while (team() * threads.z < kBlockThreads && threads.z < kMostOuter) threads.z *= 2;
  launch(nested_sum_kernel<Sum>, ceil_div(sizes.outer, threads.z), threads, 0, queue, sum, sizes);
}

}  // namespace syncnorm::kernels::group_norm
