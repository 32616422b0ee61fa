// Holds a result against its value in float64, allowing for float32 arithmetic and one rounding.
#pragma once

#include <cstdio>

#include "tensor.h"

constexpr double kArithmetic = 16 * 0x1p-24;  // relative to the terms that make up a result

// A value, and the size of the terms that it came from.
struct Expected {
  double value = 0., terms = 0.;

  void add(double term, double size) { value += term, terms += size; }
};

inline double rounding_of(double value, Tensor::DType dtype) {
  const double size = fabs(value);
  return dtype == Tensor::DType::kBFloat16  ? size * 0x1p-8
         : dtype == Tensor::DType::kFloat16 ? fmax(size * 0x1p-11, 0x1p-25)
                                            : size * 0x1p-24;
}

inline void require_close(const char* name, int64_t index, double actual, Expected expected,
                          double rounding = 0.) {
  const bool close = fabs(actual - expected.value) <= rounding + kArithmetic * expected.terms;
  if (!close) fprintf(stderr, "%s[%ld] is %.9g, not %.9g\n", name, index, actual, expected.value);
  REQUIRE(close);
}

inline void require_close(const char* name, int64_t index, const Tensor& actual,
                          Expected expected) {
  require_close(name, index, actual[index], expected, rounding_of(expected.value, actual.dtype));
}
