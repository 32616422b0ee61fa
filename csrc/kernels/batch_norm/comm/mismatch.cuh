// The device's side of mismatch.h.
#pragma once

#include "batch_norm/comm/mismatch.h"

namespace syncnorm::kernels::batch_norm {

// What one rank adds to a message.
__device__ inline TagSums sums_of_tag(int tag) {
  const double sent = tag >= kFirstNamedTag ? tag : 0;
  return {static_cast<double>(tag >= kFirstNamedTag), sent, sent * sent};
}

// The tags are equal if they have no variance. Equal products round alike, but inexact sums, which
// take over 8,192 ranks, prove nothing.
__device__ inline bool tags_agree(const TagSums& sums) {
  return sums.ranks * sums.squares == sums.tags * sums.tags || sums.squares >= 0x1p53;
}

__device__ inline bool is_halted(const MismatchFlag& flag) {
  return *static_cast<volatile int*>(flag.halted) != 0;
}

// For one thread of a launch.
__device__ inline void report_mismatch(const TagSums& sums, int own_tag, const MismatchFlag& flag) {
  if (tags_agree(sums) || own_tag < kFirstNamedTag || atomicExch(flag.halted, 1) != 0) return;
  flag.report->mismatch = {own_tag, sums};
  __threadfence_system();
  *static_cast<volatile int*>(&flag.report->pending) = 1;
}

}  // namespace syncnorm::kernels::batch_norm
