// A thread's running sums over a channel. Counts are passed in, since a thread's lanes share one.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace syncnorm::kernels::batch_norm {

// Sums of x and x^2, taken about a shift that follows the running mean. Raw float32 sums would
// cancel when the mean is large, and a fixed shift would when it happened to be an outlier.
struct Moments {
  using Term = float;
  using Compact = double2;  // the least that holds the totals
  float shift = 0.f;
  float sum = 0.f;      // of x - shift
  float squares = 0.f;  // of (x - shift)^2

  __device__ void seed(float x) { shift = x; }

  __device__ void add(float x, bool included = true) {
    const float centred = included ? x - shift : 0.f;
    sum += centred;
    squares = fmaf(centred, centred, squares);
  }

  __device__ void recentre(float count) {
    const float mean = shift + __fdividef(sum, count);
    const float moved = mean - shift;  // what the rounded mean moved by; `sum` keeps the rest
    const float remainder = fmaf(-count, moved, sum);
    squares = fmaf(-moved, sum + remainder, squares);
    sum = remainder;
    shift = mean;
  }

  __device__ void absorb(float count, const Moments& other, float other_count) {
    if (count == 0.f) shift = other.shift;
    const float gap = other.shift - shift;
    const float other_sum = fmaf(other_count, gap, other.sum);
    squares += fmaf(gap, other.sum + other_sum, other.squares);
    sum += other_sum;
  }

  // float64 has the digits to drop the shift, and plain sums are what an all-reduce can merge.
  __device__ double2 totals(float count) const {
    const double centre = shift;
    const double total = fma(double{count}, centre, double{sum});
    return {total, fma(centre, total + sum, double{squares})};
  }
  __device__ Compact compact(float count) const { return totals(count); }
};

// Sums of a and a * b.
struct ProductSums {
  using Term = float2;
  using Compact = float2;
  float sum = 0.f;
  float products = 0.f;

  __device__ void seed(float2) {}
  __device__ void recentre(float) {}

  __device__ void add(float2 term, bool included = true) {
    if (!included) return;
    sum += term.x;
    products = fmaf(term.x, term.y, products);
  }

  __device__ void absorb(float, const ProductSums& other, float) {
    sum += other.sum;
    products += other.products;
  }

  __device__ double2 totals(float) const { return {sum, products}; }
  __device__ Compact compact(float) const { return {sum, products}; }
};

__device__ inline void operator+=(double2& total, double2 more) {
  total.x += more.x;
  total.y += more.y;
}

template <typename Value, typename Shuffle>
__device__ Value shuffled_by_words(Value value, Shuffle shuffle) {
  uint32_t words[sizeof(Value) / sizeof(uint32_t)];
  memcpy(words, &value, sizeof(Value));
#pragma unroll
  for (uint32_t& word : words) word = shuffle(word);
  memcpy(&value, words, sizeof(Value));
  return value;
}

template <typename Value>
__device__ Value shuffle_down(Value value, int distance) {
  return shuffled_by_words(value,
                           [=](uint32_t word) { return __shfl_down_sync(~0u, word, distance); });
}

template <typename Value>
__device__ Value shuffle_xor(Value value, int distance) {
  return shuffled_by_words(value,
                           [=](uint32_t word) { return __shfl_xor_sync(~0u, word, distance); });
}

}  // namespace syncnorm::kernels::batch_norm
