// Moving elements between global memory and float32 registers, one or 16 bytes at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/api.h"
#include "common/memory.cuh"

namespace syncnorm::kernels {

template <typename T>
constexpr int kVectorLanes = kVectorBytes / sizeof(T);

template <int Count, typename Body>
__device__ void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < Count; ++i) body(i);
}

// Word `word` of an array of T that holds `values`, rounded.
template <typename T>
__device__ uint32_t pack_word(const float* values, int word) {
  uint32_t packed;
  if constexpr (std::is_same_v<T, float>) {
    packed = __float_as_uint(values[word]);
  } else if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(values[2 * word], values[2 * word + 1]);
    memcpy(&packed, &pair, sizeof(pair));
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    const __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * word], values[2 * word + 1]);
    memcpy(&packed, &pair, sizeof(pair));
  }
  return packed;
}

template <typename T>
__device__ float unpack_lane(const uint32_t* words, int lane) {
  if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(words[lane]);
  } else if constexpr (std::is_same_v<T, __half>) {
    return __half2float(__ushort_as_half(words[lane / 2] >> (lane % 2 * 16)));
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    return __uint_as_float(lane % 2 ? words[lane / 2] & 0xffff0000u : words[lane / 2] << 16);
  }
}

// 16 bytes, kept as the words they arrived in: unpacking at the load would make the thread wait
// for each load before it issues the next.
template <typename T, int Lanes>
struct Pack {
  static_assert(Lanes == kVectorLanes<T>);
  uint32_t words[4];

  __device__ static Pack load(const void* array, int64_t offset) {
    Pack pack;
    load_words<kVectorBytes>(pack.words, static_cast<const T*>(array) + offset);
    return pack;
  }

  __device__ static Pack load(const void* array, int64_t offset, bool evict_first) {
    Pack pack;
    load_vector(pack.words, static_cast<const T*>(array) + offset, evict_first);
    return pack;
  }

  __device__ static Pack round(const float (&values)[Lanes]) {
    Pack pack;
    unrolled<4>([&](int word) { pack.words[word] = pack_word<T>(values, word); });
    return pack;
  }

  __device__ float operator[](int lane) const { return unpack_lane<T>(words, lane); }

  // Left to itself, the compiler splits some uint4 stores into four.
  __device__ void store(T* target) const {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3]));
  }
};

template <typename T>
struct Pack<T, 1> {
  T value;

  __device__ static Pack load(const void* array, int64_t i, bool /*evict_first*/ = false) {
    return {static_cast<const T*>(array)[i]};
  }
  __device__ static Pack round(const float (&values)[1]) { return {T(values[0])}; }
  __device__ float operator[](int) const { return float(value); }
  __device__ void store(T* target) const { *target = value; }
};

// Bit i is set where lane i of a pack takes part.
using LaneMask = uint32_t;

template <int Lanes>
constexpr LaneMask kAllLanes = (1u << Lanes) - 1;

template <typename T, int Lanes>
__device__ void store_lanes(const Pack<T, Lanes>& pack, T* target, LaneMask mask) {
  if (mask == kAllLanes<Lanes>) return pack.store(target);
  unrolled<Lanes>([&](int lane) {
    if (mask >> lane & 1) target[lane] = T(pack[lane]);
  });
}

// Calls `body` with a value of the C++ type that `dtype` names. Every thread takes one branch.
#pragma nv_exec_check_disable  // `body` is for the host alone, or for the device alone
template <typename Body>
__host__ __device__ void with_any_type(DType dtype, Body body) {
  static_assert(kDTypeCount == 3);
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat16) return body(__half{});
  body(__nv_bfloat16{});
}

// The same on the host, where an unknown dtype throws.
template <typename Body>
void with_element_type(DType dtype, Body body) {
  with_any_type(checked(dtype), body);
}

}  // namespace syncnorm::kernels
