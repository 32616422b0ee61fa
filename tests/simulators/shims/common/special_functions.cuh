// Takes the place of the kernels' PTX. These flush subnormals as it does, but round better.
#pragma once

#include <cmath>

namespace syncnorm::kernels {

inline float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? 0.f : value; }

inline float fast_exp2(float value) { return flushed(exp2f(value)); }
inline float fast_reciprocal(float value) { return flushed(1.f / flushed(value)); }

}  // namespace syncnorm::kernels
