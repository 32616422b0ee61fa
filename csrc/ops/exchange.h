#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <vector>

namespace syncnorm {

// The exchange: one all-reduce over the named process group, in place.
inline void sum_over_ranks(const at::Tensor& message, const std::string& group_name) {
  std::vector<at::Tensor> tensors{message};
  c10d::AllreduceOptions options;
  // NCCL then runs on the current stream: no side stream, no events, and no work to wait for.
  options.asyncOp = false;
  if (const auto work = c10d::resolve_process_group(group_name)->allreduce(tensors, options)) {
    work->wait();
  }
}

}  // namespace syncnorm
