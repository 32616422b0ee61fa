// As much of CUDA as the kernels need to compile for the host. A simulator defines what is only
// declared here, as far as its kernels use it.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <set>
#include <utility>

#include "cuda_runtime_api.h"

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

struct alignas(8) float2 {
  float x, y;
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) double2 {
  double x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

template <typename T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
T max(T a, T b) {
  return a < b ? b : a;
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float value) { return fminf(fmaxf(value, 0.f), 1.f); }
inline float rsqrtf(float value) { return 1.f / sqrtf(value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

void __syncthreads();
unsigned __shfl_down_sync(unsigned mask, unsigned word, int distance);
// Only the row norms use these, and none of their addresses depends on the result.
inline float __shfl_xor_sync(unsigned, float value, int) { return value; }
inline unsigned __reduce_add_sync(unsigned, unsigned value) { return value; }

using std::isfinite;
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float fast_exp(float value) { return expf(value); }
#define __expf fast_exp  // glibc declares the name

// For kernels whose threads run concurrently. Other threads may run before this returns.
void yield_thread();

unsigned __shfl_xor_sync(unsigned mask, unsigned word, int distance);
int __any_sync(unsigned mask, int predicate);
int __syncthreads_and(int predicate);
int __syncthreads_or(int predicate);
inline void __threadfence_system() { yield_thread(); }

template <typename Word>
Word atomicExch(Word* target, std::type_identity_t<Word> word) {
  yield_thread();
  return std::exchange(*target, word);
}
template <typename Word>
Word atomicAdd(Word* target, std::type_identity_t<Word> word) {
  yield_thread();
  return std::exchange(*target, *target + word);
}
template <typename Word>
Word atomicMin(Word* target, std::type_identity_t<Word> word) {
  yield_thread();
  return std::exchange(*target, min(*target, word));
}
template <typename Word>
Word atomicMax(Word* target, std::type_identity_t<Word> word) {
  yield_thread();
  return std::exchange(*target, max(*target, word));
}

// The running block's. harness.py turns __shared__ declarations into calls of these.
void* dynamic_shared_memory();
void* static_shared_memory(size_t bytes);

struct cudaFuncAttributes {};
inline std::set<const void*> loaded_kernels;

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* kernel) {
  loaded_kernels.insert(kernel);
  return cudaSuccess;
}

enum cudaLaunchAttributeID {
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaLaunchAttributeClusterDimension,
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    dim3 clusterDim;
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

void emulate_launch(const cudaLaunchConfig_t& config, const void* kernel,
                    const std::function<void()>& run_thread);

template <typename... Params, typename... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...),
                               const Args&... args) {
  emulate_launch(*config, reinterpret_cast<const void*>(kernel), [=] { kernel(args...); });
  return cudaSuccess;
}
