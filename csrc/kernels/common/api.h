// The types that cross from the operators into the kernel library. No torch and no CUDA header.
#pragma once

#include <cstdint>
#include <stdexcept>

// Everything else is hidden, the statically linked CUDA runtime included.
#define SYNCNORM_API __attribute__((visibility("default")))

namespace syncnorm::kernels {

enum class DType { kFloat32, kFloat16, kBFloat16 };

// A new DType must be added here, which changes the kDTypeCount that every other dispatch asserts.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"
constexpr int bytes_or_zero(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return 4;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
  }
  return 0;
}
#pragma GCC diagnostic pop

constexpr int count_dtypes(int n = 0) { return bytes_or_zero(DType{n}) ? count_dtypes(n + 1) : n; }
constexpr int kDTypeCount = count_dtypes();

constexpr DType checked(DType dtype) {
  return bytes_or_zero(dtype) ? dtype : throw std::invalid_argument("syncnorm: unknown dtype");
}

constexpr int element_bytes(DType dtype) { return bytes_or_zero(checked(dtype)); }

// The widest load or store that one thread can issue.
constexpr int kVectorBytes = 16;

constexpr int lanes_of(DType dtype) { return kVectorBytes / element_bytes(dtype); }

// One value a channel, or a column of a row norm. A null `data` means that the vector is absent.
struct ChannelVector {
  void* data = nullptr;
  int64_t stride = 1;
  DType dtype = DType::kFloat32;
};

constexpr int kMaxCluster = 8;  // the most blocks that every GPU with clusters can join

struct DeviceLimits {
  int multiprocessors;
  bool dependent_launch;  // a kernel may be scheduled while the one before it still runs
  int shared_bytes;       // the most that one block can have
  // By cluster size, a power of two: how many run at once if each block fills a multiprocessor.
  int resident_clusters[kMaxCluster + 1];
  int device;  // its index
  int l2_bytes;
};

struct Queue {
  void* stream;  // a cudaStream_t of the current device
  DeviceLimits limits;
  // The handle may mean another stream in a later call: its owner may destroy the stream, and
  // cudaStreamPerThread is one handle for every thread's own.
  bool is_external = false;
};

// `device` must be current. Throws std::runtime_error, with the remedy, if the kernels can't run.
SYNCNORM_API DeviceLimits device_limits(int device);

}  // namespace syncnorm::kernels
