// Takes the place of the kernels' PTX. Only the plans' simulator has clusters. Its blocks run in
// turn and use the same shared memory, so a block finds there what those before it have sent.
#pragma once

#include <cuda_runtime.h>

#include "common/memory.cuh"

namespace syncnorm::kernels {

struct Mbarrier {
  uint64_t barrier;

  void init() {}
  void expect(uint32_t) {}
  template <typename Value>
  void send(uint32_t, Value* slot, Value value) {
    *slot = value;
  }
  void await(uint32_t) {}
};

inline void sync_warps(unsigned, unsigned) { __syncthreads(); }
inline void cluster_arrive() {}
inline void cluster_wait() {}

}  // namespace syncnorm::kernels
