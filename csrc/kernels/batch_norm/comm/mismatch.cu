#include "batch_norm/comm/mismatch.cuh"
#include "batch_norm/preload.h"
#include "common/capture.cuh"

namespace syncnorm::kernels::batch_norm {
namespace {

__device__ int halted = 0;

// Never freed: a CUDA graph may hold these addresses.
MismatchFlag new_flag(int /*device*/) {
  const RelaxedCapture relaxed;
  MismatchFlag flag{};
  check_cuda(cudaGetSymbolAddress(reinterpret_cast<void**>(&flag.halted), halted));
  check_cuda(cudaHostAlloc(&flag.report, sizeof(Report), cudaHostAllocMapped));
  *flag.report = {};
  return flag;
}

__global__ void check_tags_kernel(TagSums* sums, int own_tag, const MismatchFlag flag) {
  await_previous_kernel();
  report_mismatch(*sums, own_tag, flag);
  if (is_halted(flag)) sums->ranks = -1.;
}

}  // namespace

MismatchFlag mismatch_flag_of(int device) { return once_per_device<new_flag>(device); }

std::optional<Mismatch> take_mismatch(const MismatchFlag& flag, const Queue& queue) {
  if (!__atomic_load_n(&flag.report->pending, __ATOMIC_ACQUIRE)) return std::nullopt;
  const Mismatch mismatch = flag.report->mismatch;
  const auto stream = static_cast<cudaStream_t>(queue.stream);
  if (!capture_of(stream).graph) {  // else the reset would never run
    __atomic_store_n(&flag.report->pending, 0, __ATOMIC_SEQ_CST);
    check_cuda(cudaMemsetAsync(flag.halted, 0, sizeof(int), stream));
  }
  return mismatch;
}

void check_tags(TagSums* sums, int own_tag, const MismatchFlag& flag, const Queue& queue) {
  launch(check_tags_kernel, 1, 1, 0, queue, sums, own_tag, flag);
}

void load_tag_check() { load_kernels(check_tags_kernel); }

}  // namespace syncnorm::kernels::batch_norm
