// What the plan sweeps share: bfloat16 arrays of noise, and timing by CUDA graph, and `main`.
#pragma once

#include <cuda_bf16.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include "common/arithmetic.h"
#include "common/launch.cuh"

namespace syncnorm::kernels {

constexpr int64_t kArenaElements = int64_t{1} << 29;
constexpr int64_t kRotatedElements = 100'000'000;  // 200 MB, so that L2 starts cold

__global__ void fill_with_noise(__nv_bfloat16* data) {
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  uint32_t hash = index * 0x9e3779b1u;
  hash = (hash ^ hash >> 15) * 0x85ebca6bu;
  data[index] = static_cast<float>(hash >> 8) / (1 << 22) - 2.f;
}

template <typename T>
T* allocate(int64_t count) {
  T* data = nullptr;
  check_cuda(cudaMalloc(&data, count * sizeof(T)));
  check_cuda(cudaMemset(data, 0, count * sizeof(T)));
  return data;
}

__global__ void find_largest_difference(const __nv_bfloat16* ours, const __nv_bfloat16* theirs,
                                        int64_t count, int* largest) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= count) return;
  const int bits = __float_as_int(fabsf(float(ours[index]) - float(theirs[index])));  // NaN wins
  if (bits > *largest) atomicMax(largest, bits);
}

// Holds results against the last one that was the reference.
class LargestDifference {
 public:
  float of(const __nv_bfloat16* result, int64_t count, bool is_reference) {
    if (is_reference) check_cuda(cudaMemcpy(expected_, result, 2 * count, cudaMemcpyDefault));
    check_cuda(cudaMemset(largest_, 0, sizeof(int)));
    find_largest_difference<<<ceil_div(count, 256), 256>>>(result, expected_, count, largest_);
    float difference;
    check_cuda(cudaMemcpy(&difference, largest_, sizeof(difference), cudaMemcpyDefault));
    return difference;
  }

 private:
  __nv_bfloat16* expected_ = allocate<__nv_bfloat16>(kArenaElements / 2);
  int* largest_ = allocate<int>(1);
};

class GraphTimer {
 public:
  GraphTimer() {
    for (__nv_bfloat16*& arena : arenas_) {
      arena = allocate<__nv_bfloat16>(kArenaElements);
      fill_with_noise<<<kArenaElements / 256, 256>>>(arena);
    }
    check_cuda(cudaStreamCreate(&stream_));
    for (cudaEvent_t& event : events_) check_cuda(cudaEventCreate(&event));
    queue_ = {stream_, device_limits(0)};
  }

  bool chosen_only = false;  // time only the plans that the library chooses

  const DeviceLimits& limits() const { return queue_.limits; }

  // The time of one `step(offset)`, which works on `elements` elements at that place in the arenas.
  template <typename Step>
  float microseconds(int64_t elements, Step step) {
    const int64_t pitch = ceil_div(elements, 256) * 256;
    const int64_t copies = std::max<int64_t>(2, ceil_div(kRotatedElements, pitch));
    if (copies * pitch > kArenaElements) throw std::runtime_error("the shape is too large");
    cudaGraph_t graph;
    check_cuda(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    for (int64_t copy = 0; copy < copies; ++copy) step(copy * pitch);
    check_cuda(cudaStreamEndCapture(stream_, &graph));
    return median_replay(graph) / copies;
  }

 protected:
  __nv_bfloat16* arenas_[4];  // x, dy, y, dx
  Queue queue_;

 private:
  static constexpr int kReplays = 5;

  float median_replay(cudaGraph_t graph) {
    cudaGraphExec_t executable;
    check_cuda(cudaGraphInstantiate(&executable, graph, 0));
    for (cudaEvent_t event : events_) {
      check_cuda(cudaGraphLaunch(executable, stream_));
      check_cuda(cudaEventRecord(event, stream_));
    }
    check_cuda(cudaStreamSynchronize(stream_));
    float milliseconds[kReplays];
    for (int i = 0; i < kReplays; ++i) {
      check_cuda(cudaEventElapsedTime(&milliseconds[i], events_[i], events_[i + 1]));
    }
    check_cuda(cudaGraphExecDestroy(executable));
    check_cuda(cudaGraphDestroy(graph));
    std::sort(milliseconds, milliseconds + kReplays);
    return milliseconds[kReplays / 2] * 1000;
  }

  cudaStream_t stream_;
  cudaEvent_t events_[kReplays + 1];
};

// Prints the CSV header, and calls `take(bench, argument)` for each argument but --chosen.
template <typename Bench>
int run_sweep(int argc, char** argv, const char* header,
              void take(Bench&, const std::string&)) try {
  Bench bench;
  std::puts(header);
  for (const std::string& argument : std::vector<std::string>(argv + 1, argv + argc)) {
    bench.chosen_only |= argument == "--chosen";
    if (argument != "--chosen") take(bench, argument);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
  return 1;
}

}  // namespace syncnorm::kernels
