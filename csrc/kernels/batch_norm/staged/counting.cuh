// What a mask changes in a reduction: some lanes take no part, and the others must be counted.
#pragma once

#include "batch_norm/accumulators.cuh"
#include "batch_norm/staged/masking.cuh"

namespace syncnorm::kernels::batch_norm {

struct CountedTotals {
  double x, y, count;

  __device__ void operator+=(const CountedTotals& more) {
    x += more.x, y += more.y, count += more.count;
  }
};

// The sums over a channel or a part of one.
template <typename Pass>
using Totals = std::conditional_t<kMasked<Pass>, CountedTotals, double2>;

template <typename Pass>
__device__ Totals<Pass> totals_of(const typename Pass::Accumulator& sums, int count) {
  const double2 totals = sums.totals(count);
  if constexpr (kMasked<Pass>) {
    return {totals.x, totals.y, static_cast<double>(count)};
  } else {
    return totals;
  }
}

__device__ inline double count_of(const Shape& shape, double2) {
  return shape.values_per_channel();
}
__device__ inline double count_of(const Shape&, const CountedTotals& totals) {
  return totals.count;
}

// Calls `pass.terms`, and returns those of the lanes that are to be summed.
template <typename Pass, typename Loaded, typename Pending, typename Constants, typename Terms>
__device__ LaneMask take_terms(const Pass& pass, const Loaded& loaded, const Pending& mask,
                               const Constants& constants, int64_t offset, LaneMask lanes,
                               Terms& terms) {
  if constexpr (kMasked<Pass>) {
    const LaneMask counted = mask.counted(pass, offset);
    pass.terms(loaded, constants, offset, lanes, terms, counted);
    return counted & lanes;
  } else {
    pass.terms(loaded, constants, offset, lanes, terms);
    return lanes;
  }
}

// An accumulator for one column under a mask. It has its own count, and ignores the thread's.
template <typename Pass>
struct CountingAccumulator {
  using Term = typename Pass::Accumulator::Term;
  typename Pass::Accumulator sums;
  int count = 0;

  __device__ void seed(Term term) { sums.seed(term); }
  __device__ void recentre(float) { sums.recentre(max(count, 1)); }

  __device__ void add(Term term, bool included) {
    if (included) sums.add(term), ++count;
  }

  __device__ void absorb(float, const CountingAccumulator& other, float) {
    sums.absorb(count, other.sums, other.count);
    count += other.count;
  }

  __device__ CountedTotals totals(float) const { return totals_of<Pass>(sums, count); }
};

template <typename Pass>
using ColumnAccumulator =
    std::conditional_t<kMasked<Pass>, CountingAccumulator<Pass>, typename Pass::Accumulator>;

}  // namespace syncnorm::kernels::batch_norm
