// One exchange of known values at a group's set-up. A driver may grant access to a peer's memory
// although the writes never arrive, as with some IOMMU and PCIe settings.
#pragma once

#include <ATen/ops/zeros.h>

#include "batch_norm/comm/workspace.h"
#include "ops/batch_norm/call.h"
#include "ops/common/cuda_scope.h"

namespace syncnorm::batch_norm {

// Every rank of the group calls this at once. Returns one whose packets didn't come, if any. The
// receive buffers at `addresses` must be zeroed before, and again after.
inline std::optional<int64_t> test_peers(const Tensor& like, at::IntArrayRef addresses,
                                         int64_t rank, double seconds) {
  constexpr int kChannels = native::kWorkspaceChannels, kSums = 2 * kChannels;
  const int ranks = addresses.size();
  TORCH_CHECK(0 <= rank && rank < ranks && ranks <= native::kMaxPeers && seconds > 0,
              "syncnorm: a test exchange can't have rank ", rank, " of ", ranks, " wait ", seconds,
              " s");
  const CudaScope scope(like);
  const auto bytes = like.options().dtype(at::kByte);
  const Tensor memory = at::zeros({sizeof(native::WorkspaceLayout)}, bytes);
  const Tensor failure = at::zeros({sizeof(native::PeerFailure)}, bytes);
  native::Workspace workspace{.memory = static_cast<native::WorkspaceLayout*>(memory.data_ptr()),
                              .rank = static_cast<int>(rank),
                              .ranks = ranks,
                              .timeout_ns = static_cast<uint64_t>(std::min(seconds, 1e9) * 1e9),
                              .failure = static_cast<native::PeerFailure*>(failure.data_ptr())};
  for (int each = 0; each < ranks; ++each) {
    workspace.receive_buffers[each] = reinterpret_cast<native::Slot*>(addresses[each]);
  }

  // Whole numbers, whose sums are exact, with bits in both words of a double.
  const auto value = [](int index) { return (index + 1) * 0x100'0101p0; };
  const Tensor sent = at::zeros({kSums + native::kTrailerValues}, at::kDouble);
  for (int i = 0; i < kSums; ++i) sent.data_ptr<double>()[i] = value(i) * (rank + 1);
  const Tensor message = sent.to(like.device());
  native::exchange_with_peers(message.data_ptr<double>(), kChannels, 0, workspace, scope.queue);

  const Tensor sums = message.cpu(), report = failure.cpu();
  const auto& found = *static_cast<const native::PeerFailure*>(report.const_data_ptr());
  if (found.kind != native::PeerFailure::Kind::kNone) return found.rank;
  for (int i = 0; i < kSums; ++i) {
    TORCH_CHECK(sums.const_data_ptr<double>()[i] == value(i) * (ranks * (ranks + 1) / 2),
                "packets arrived with wrong values");
  }
  return std::nullopt;
}

}  // namespace syncnorm::batch_norm
