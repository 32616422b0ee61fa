// The GPUs of a group, each with its end of the peer exchange.
#pragma once

#include "batch_norm/comm/mismatch.h"
#include "batch_norm/comm/workspace.h"
#include "gpu.h"

using namespace syncnorm::kernels;
using namespace syncnorm::kernels::batch_norm;

class Rank {
 public:
  explicit Rank(int ranks) : receive_buffer_(receive_buffer_bytes(ranks)) {
    for (int each = 0; each < 2; ++each) {
      auto* const memory =
          static_cast<WorkspaceLayout*>(memory_[each].place(sizeof(WorkspaceLayout)));
      (each ? local_workspace : workspace) = {memory, 0, 1, {memory->local_receive_buffer}};
    }
  }

  MismatchFlag mismatch_flag() { return {&halted, &report}; }

  Gpu gpu;
  Workspace workspace, local_workspace;
  PeerFailure failure{};
  Report report{};
  int halted = 0;

 private:
  friend struct Ranks;
  FencedMemory memory_[2]{FencedMemory(sizeof(WorkspaceLayout)),
                          FencedMemory(sizeof(WorkspaceLayout))};
  FencedMemory receive_buffer_;
};

constexpr uint64_t kNoTimeout = uint64_t{1} << 60;

struct Ranks : std::deque<Rank> {
  explicit Ranks(int count, uint64_t timeout_ns = kNoTimeout) {
    for (int rank = 0; rank < count; ++rank) emplace_back(count);
    for (int rank = 0; count > 1 && rank < count; ++rank) {
      Rank& own = at(rank);
      own.workspace.rank = rank;
      own.workspace.ranks = count;
      own.workspace.timeout_ns = timeout_ns;
      own.workspace.failure = &own.failure;
      auto* const receive_buffer =
          static_cast<Slot*>(own.receive_buffer_.place(receive_buffer_bytes(count)));
      for (Rank& other : *this) other.workspace.receive_buffers[rank] = receive_buffer;
    }
  }
};
