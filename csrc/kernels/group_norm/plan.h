// How a direction of group norm is divided among launches, blocks and threads.
#pragma once

#include "group_norm/problem.h"

namespace syncnorm::kernels::group_norm {

struct Plan {
  Problem problem;
  int64_t scratch_bytes;
};

}  // namespace syncnorm::kernels::group_norm
