#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/arithmetic.h"
#include "common/capture.cuh"

namespace syncnorm::kernels {
namespace {

// Built for the same architectures as every other kernel, so its attributes speak for them all.
__global__ void probe_kernel() {}

std::string dotted(int major, int minor) {
  return std::to_string(major) + "." + std::to_string(minor);
}

std::string cuda_version(int encoded) { return dotted(encoded / 1000, encoded % 1000 / 10); }

int checked_driver_version() {
  int driver = 0;
  check_cuda(cudaDriverGetVersion(&driver));
  if (driver / 1000 < CUDART_VERSION / 1000) {
    throw std::runtime_error(
        "syncnorm's kernels were built with CUDA " + cuda_version(CUDART_VERSION) +
        ", but the NVIDIA driver supports only " + cuda_version(driver) +
        ". Update the driver, or point CUDA_HOME at a toolkit that it supports "
        "and run `python -m syncnorm build --kernels`.");
  }
  return driver;
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

// Clusters can't span the chip's groups of multiprocessors, so large ones leave some unused.
int resident_clusters(int size, int shared_bytes, int device) {
  cudaLaunchAttribute cluster = cluster_attribute(size);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(size);
  config.blockDim = dim3(kWarpSize);
  config.dynamicSmemBytes = shared_bytes;
  config.attrs = &cluster;
  config.numAttrs = 1;
  allow_shared_bytes(reinterpret_cast<const void*>(probe_kernel), shared_bytes, device);
  int clusters = 0;
  if (cudaOccupancyMaxActiveClusters(&clusters, probe_kernel, &config) == cudaSuccess) {
    return clusters;
  }
  cudaGetLastError();  // a partition of a GPU may be too small for this size
  return 0;
}

DeviceLimits query_limits(int device) {
  const int driver = checked_driver_version();
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  const std::string capability =
      dotted(major, attribute(cudaDevAttrComputeCapabilityMinor, device));
  if (major < 8) {
    throw std::runtime_error("syncnorm needs compute capability 8.0 or newer, but this GPU has " +
                             capability + ".");
  }
  cudaFuncAttributes probe{};
  if (const cudaError_t status = cudaFuncGetAttributes(&probe, probe_kernel)) {
    cudaGetLastError();
    throw std::runtime_error(
        "syncnorm's kernels don't load on this GPU (" + std::string(cudaGetErrorString(status)) +
        "). If they were built for other GPUs, run `TORCH_CUDA_ARCH_LIST=" + capability +
        " python -m syncnorm build --kernels`.");
  }
  // Code compiled from sm_80's PTX has no wait for the previous kernel, even on a newer GPU.
  // A driver captures dependent launches from CUDA 12.3 on, and it may be older than the toolkit.
  DeviceLimits limits{attribute(cudaDevAttrMultiProcessorCount, device),
                      probe.ptxVersion >= 90 && driver >= 12030,
                      attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                      {},
                      device,
                      attribute(cudaDevAttrL2CacheSize, device)};
  limits.resident_clusters[1] = limits.multiprocessors;
  if (probe.ptxVersion >= 90 && attribute(cudaDevAttrClusterLaunch, device)) {
    for (int size = 2; size <= kMaxCluster; size *= 2) {
      limits.resident_clusters[size] = resident_clusters(size, limits.shared_bytes, device);
    }
  }
  return limits;
}

}  // namespace

void allow_shared_bytes(const void* kernel, int bytes, int device) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, int> granted;
  const std::lock_guard lock(mutex);
  int& allowed = granted[{kernel, device}];
  if (allowed >= bytes) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  allowed = bytes;
}

int resident_blocks(const void* kernel, int threads) {
  const RelaxedCapture relaxed;  // this may load the kernel
  int blocks = 0;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, 0));
  return blocks;
}

DeviceLimits device_limits(int device) { return once_per_device<query_limits>(device); }

}  // namespace syncnorm::kernels
