// An array in a simulated GPU's memory. It starts as NaN, so an element left unwritten shows.
#pragma once

#include "checker.h"
#include "common/pack.cuh"
#include "fenced_memory.h"

// From -1 to 1.
inline float noise() { return random_below(1 << 24) * 0x1p-23f - 1.f; }

class Tensor {
 public:
  using DType = syncnorm::kernels::DType;

  Tensor(int64_t size, DType dtype, int alignment = 1)
      : size(size),
        dtype(dtype),
        bytes_(size * element_bytes(dtype)),
        memory_(bytes_ + alignment),
        data_(memory_.place((bytes_ + alignment - 1) / alignment * alignment)) {
    poison();
  }

  void* data() const { return data_; }
  syncnorm::kernels::ChannelVector vector() const { return {data_, 1, dtype}; }
  std::string bits() const { return {static_cast<char*>(data_), bytes_}; }

  double operator[](int64_t index) const {
    float value;
    with_element_type(dtype, [&]<typename T>(T) { value = float(static_cast<T*>(data_)[index]); });
    return value;
  }
  void set(int64_t index, float value) {
    with_element_type(dtype, [&]<typename T>(T) { static_cast<T*>(data_)[index] = T(value); });
  }
  void poison() { memset(data_, kPoison, bytes_); }

  template <typename Value>
  void fill(Value value_at) {
    for (int64_t index = 0; index < size; ++index) set(index, value_at(index));
  }

  bool is_all_nan() const {
    for (int64_t index = 0; index < size; ++index) {
      if (!std::isnan((*this)[index])) return false;
    }
    return true;
  }

  const int64_t size;
  const DType dtype;

 private:
  size_t bytes_;
  FencedMemory memory_;
  void* data_;
};
