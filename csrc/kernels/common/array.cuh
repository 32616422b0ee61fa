// A tensor's elements, as a kernel for T reads and writes them.
#pragma once

#include "common/pack.cuh"

namespace syncnorm::kernels {

template <typename T>
struct Array {
  using Element = T;
  static constexpr int kLanes = kVectorLanes<T>;

  T* data;

  __host__ __device__ Array(const void* elements, DType /*of T*/ = {})
      : data(static_cast<T*>(const_cast<void*>(elements))) {}

  __device__ Array from(int64_t offset) const { return {opaque(data + offset)}; }

  __device__ void prefetch(int64_t offset, bool wanted) const {
    prefetch_to_l2(data + offset, wanted);
  }

  __device__ void start_copy(uint4* shared_target, int64_t offset, bool wanted) const {
    start_last_copy(shared_target, data + offset, wanted);
  }

  template <int Lanes, typename... Hint>
  __device__ Pack<T, Lanes> load(int64_t offset, Hint... hint) const {
    return Pack<T, Lanes>::load(data, offset, hint...);
  }

  // Of what `load` returned, or `start_copy` copied.
  template <int Lanes>
  __device__ void unpack(const Pack<T, Lanes>& loaded, float (&values)[Lanes]) const {
    unrolled<Lanes>([&](int lane) { values[lane] = loaded[lane]; });
  }

  template <int Lanes>
  __device__ void store(const float (&values)[Lanes], int64_t offset,
                        LaneMask mask = kAllLanes<Lanes>, bool evict_first = false) const {
    const auto pack = Pack<T, Lanes>::round(values);
    if constexpr (Lanes > 1) {
      if (mask == kAllLanes<Lanes>) return store_vector(pack.words, data + offset, evict_first);
    }
    store_lanes(pack, data + offset, mask);
  }
};

// The same for any dtype, with float32's four lanes, so that mixes need no kernels of their own.
// Loaded 16-bit elements lie in the first half of a pack.
struct AnyArray {
  using Element = float;
  static constexpr int kLanes = kVectorLanes<float>;

  char* data;
  DType dtype;

  __host__ __device__ AnyArray(const void* elements, DType dtype)
      : data(static_cast<char*>(const_cast<void*>(elements))), dtype(dtype) {}

  __device__ AnyArray from(int64_t offset) const { return {opaque(at(offset)), dtype}; }

  __device__ void prefetch(int64_t offset, bool wanted) const {
    prefetch_to_l2(at(offset), wanted);
  }

  __device__ void start_copy(uint4* shared_target, int64_t offset, bool wanted) const {
    start_last_copy(shared_target, at(offset), wanted && is_wide());
    kernels::start_copy<kVectorBytes / 2>(shared_target, at(offset), wanted && !is_wide());
  }

  template <int Lanes, typename... Hint>
  __device__ Pack<float, Lanes> load(int64_t offset, Hint... hint) const {
    if (is_wide()) return Pack<float, Lanes>::load(data, offset, hint...);
    uint32_t words[kLanes];
    load_words<2 * Lanes>(words, at(offset));
    Pack<float, Lanes> loaded;
    memcpy(&loaded, words, Lanes > 1 ? 2 * Lanes : sizeof(float));
    return loaded;
  }

  template <int Lanes>
  __device__ void unpack(const Pack<float, Lanes>& loaded, float (&values)[Lanes]) const {
    uint32_t words[Lanes];
    memcpy(words, &loaded, sizeof(words));
    with_any_type(dtype, [&](auto type) {
      unrolled<Lanes>([&](int lane) { values[lane] = unpack_lane<decltype(type)>(words, lane); });
    });
  }

  template <int Lanes>
  __device__ void store(const float (&values)[Lanes], int64_t offset,
                        LaneMask mask = kAllLanes<Lanes>, bool evict_first = false) const {
    if (is_wide()) return Array<float>(data).store(values, offset, mask, evict_first);
    float padded[kLanes] = {};
    unrolled<Lanes>([&](int lane) { padded[lane] = values[lane]; });
    uint32_t words[kLanes / 2];
    unrolled<kLanes / 2>([&](int word) {
      words[word] = dtype == DType::kFloat16 ? pack_word<__half>(padded, word)
                                             : pack_word<__nv_bfloat16>(padded, word);
    });
    if (mask == kAllLanes<Lanes>) return store_words<2 * Lanes>(words, at(offset), true);
    unrolled<Lanes>([&](int lane) {
      const uint32_t element = words[lane / 2] >> (lane % 2 * 16);
      store_words<2>(&element, at(offset + lane), mask >> lane & 1);
    });
  }

 private:
  static_assert(kDTypeCount == 3);

  __device__ bool is_wide() const { return dtype == DType::kFloat32; }
  __device__ char* at(int64_t offset) const { return data + offset * (is_wide() ? 4 : 2); }
};

// What a kernel for T takes, where that for float32 serves every mix of dtypes.
template <typename T>
using ArrayFor = std::conditional_t<std::is_same_v<T, float>, AnyArray, Array<T>>;

}  // namespace syncnorm::kernels
