#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>
#include <limits>
#include <mutex>
#include <stdexcept>
#include <string>

#include "common/api.h"

// PTX with these inputs, left out for older GPUs, which have no clusters and no dependent launch.
#if __CUDA_ARCH__ >= 900
#define SYNCNORM_SM90_ASM(text, ...) asm volatile(text::__VA_ARGS__ : "memory")
#else
#define SYNCNORM_SM90_ASM(...)
#endif

namespace syncnorm::kernels {

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("syncnorm: CUDA error: ") + cudaGetErrorString(status));
  }
}

__device__ inline int thread_rank() { return threadIdx.y * blockDim.x + threadIdx.x; }

// Every kernel calls this before it touches global memory, other than to prefetch it: `launch` lets
// it start early. No load may be `__ldg` or `__restrict__`, because the compiler moves those above
// the wait.
__device__ inline void await_previous_kernel() { SYNCNORM_SM90_ASM("griddepcontrol.wait;"); }

// Lets the next kernel be scheduled, which hides its launch latency. It still waits for our writes,
// and so for those of the kernels that we wait for, even if this is called before that wait.
__device__ inline void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Brings a kernel's __grid_constant__ arguments into the constant caches, before
// await_previous_kernel. Each first use of 64 bytes would otherwise stall a short chain of work.
template <typename... Arguments>
__device__ void warm_up(const Arguments&... arguments) {
#if __CUDA_ARCH__ >= 900
  constexpr unsigned kLineWords = 16, kEarlyBlocks = 2048;  // later ones find the caches warm
  if (blockIdx.x >= kEarlyBlocks) return;
  uint32_t mixed = 0;
  const auto touch = [&](const auto& argument) {
    constexpr unsigned kLast = sizeof(argument) / sizeof(uint32_t) - 1;
    const auto* const words = reinterpret_cast<const uint32_t*>(&argument);
#pragma unroll
    for (unsigned word = 0; word < kLast + kLineWords; word += kLineWords) {
      mixed ^= words[min(word, kLast)];
    }
  };
  (touch(arguments), ...);
  if (mixed == 0x9e3779b1u) __nanosleep(0);  // any harmless use keeps the loads
#endif
}

constexpr int kMaxDevices = 128;  // torch numbers them in a signed byte

// Calls `Make(device)` the first time, and returns that result from then on, with no lock.
template <auto Make>
auto once_per_device(int device) {
  static std::mutex mutex;
  using Result = decltype(Make(device));
  static std::array<std::atomic<const Result*>, kMaxDevices> results;
  std::atomic<const Result*>& result = results.at(device);
  if (!result) {
    const std::lock_guard lock(mutex);
    if (!result) result = new Result(Make(device));
  }
  return *result;
}

// A kernel gets more than 48 KiB of shared memory only if it asks, once on each device.
// `device` must be current.
void allow_shared_bytes(const void* kernel, int bytes, int device);

// How many fit a multiprocessor of the current device, with no dynamic shared memory.
int resident_blocks(const void* kernel, int threads);

// Loads these onto the current device, as their first launches otherwise would.
template <typename... Kernels>
void load_kernels(Kernels... kernels) {
  cudaFuncAttributes attributes;
  (check_cuda(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernels))), ...);
}

inline cudaLaunchAttribute cluster_attribute(int size) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  return attribute;
}

struct Grid {
  Grid(int64_t blocks, int cluster = 1) : blocks(blocks), cluster(cluster) {}
  int64_t blocks;
  int cluster;  // consecutive blocks that run together and reach each other's shared memory
};

template <typename... Params, typename... Args>
void launch(void (*kernel)(Params...), Grid grid, dim3 threads, size_t shared_bytes,
            const Queue& queue, const Args&... args) {
  if (grid.blocks > std::numeric_limits<int>::max()) {
    throw std::runtime_error("syncnorm: the input needs more thread blocks than one launch has");
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = threads;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  config.attrs = attributes;
  if (queue.limits.dependent_launch) {
    cudaLaunchAttribute& early_start = attributes[config.numAttrs++];
    early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early_start.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) attributes[config.numAttrs++] = cluster_attribute(grid.cluster);
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...));
}

}  // namespace syncnorm::kernels
