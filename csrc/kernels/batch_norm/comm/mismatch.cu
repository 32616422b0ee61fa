#include <map>
#include <mutex>

#include "batch_norm/comm/mismatch.cuh"
#include "common/capture.cuh"

namespace syncnorm::kernels::batch_norm {
namespace {

__device__ int halted = 0;

// Never freed: a CUDA graph may hold these addresses.
MismatchFlag new_mismatch_flag() {
  const RelaxedCapture relaxed;
  MismatchFlag mismatch_flag{};
  check_cuda(cudaGetSymbolAddress(reinterpret_cast<void**>(&mismatch_flag.halted), halted));
  check_cuda(cudaHostAlloc(&mismatch_flag.report, sizeof(Report), cudaHostAllocMapped));
  *mismatch_flag.report = {};
  return mismatch_flag;
}

__global__ void check_tags_kernel(TagSums* sums, int own_tag, const MismatchFlag mismatch_flag) {
  await_previous_kernel();
  report_mismatch(*sums, own_tag, mismatch_flag);
  if (is_halted(mismatch_flag)) sums->ranks = -1.;
}

}  // namespace

MismatchFlag mismatch_flag_of(int device) {
  static std::mutex mutex;
  static std::map<int, MismatchFlag> known;
  const std::lock_guard lock(mutex);
  auto found = known.find(device);
  if (found == known.end()) found = known.emplace(device, new_mismatch_flag()).first;
  return found->second;
}

std::optional<Mismatch> take_mismatch(const MismatchFlag& mismatch_flag, const Queue& queue) {
  if (!__atomic_load_n(&mismatch_flag.report->pending, __ATOMIC_ACQUIRE)) return std::nullopt;
  const Mismatch mismatch = mismatch_flag.report->mismatch;
  const auto stream = static_cast<cudaStream_t>(queue.stream);
  if (!capture_of(stream).graph) {  // else the reset would never run
    __atomic_store_n(&mismatch_flag.report->pending, 0, __ATOMIC_SEQ_CST);
    check_cuda(cudaMemsetAsync(mismatch_flag.halted, 0, sizeof(int), stream));
  }
  return mismatch;
}

void check_tags(TagSums* sums, int own_tag, const MismatchFlag& mismatch_flag, const Queue& queue) {
  launch(check_tags_kernel, 1, 1, 0, queue, sums, own_tag, mismatch_flag);
}

}  // namespace syncnorm::kernels::batch_norm
