// The device memory through which the blocks of a launch, and the ranks of a peer exchange, pass
// their sums. It counts the launches on the device, and a launch's number is its *epoch*. So
// nothing has to be cleared between launches, and CUDA graphs can be replayed. Launches that share
// a workspace must run one after another.
#pragma once

#include <cstddef>
#include <optional>

#include "common/launch_order.h"

namespace syncnorm::kernels::batch_norm {

constexpr int kMaxPeers = 16;
constexpr int kWorkspaceChannels = 8192;
constexpr int kWorkspacePartials = 1 << 17;
constexpr int kPacketBatch = 4;  // in flight in one thread

using Epoch = unsigned long long;

// Two doubles, flagged as in NCCL's LL protocol: each 8 bytes hold half of one and the low bits of
// the epoch. A reader can tell from those that the data has arrived, so no fence is needed.
struct alignas(32) Packet {
  static constexpr int kSecondHalf = 1;  // its distance from the first, in vectors
  uint32_t words[8];
};

// The first half of a packet whose second lies in another array. A warp's store then fills whole
// lines, as in NCCL, where one with gaps would cross the link between GPUs in many small writes.
struct alignas(16) SplitPacket {
  static constexpr int kSecondHalf = kWorkspaceChannels;
  uint32_t words[4];
};

// Two floats, flagged likewise.
struct alignas(16) FloatPacket {
  uint32_t words[4];
};

// What one rank sends in one launch. The header holds its count, its tag and its channel count.
struct alignas(128) Slot {
  SplitPacket channels[kWorkspaceChannels], second_halves[kWorkspaceChannels];
  Packet header;
};

// A rank's receive buffer is Slot[2][ranks], and launches alternate between its halves. Two are
// enough, since no rank finishes a launch before every other has sent its packets for that launch.
constexpr size_t receive_buffer_bytes(int ranks) { return 2 * ranks * sizeof(Slot); }

struct WorkspaceLayout {
  unsigned long long arrivals;          // see Transport::arrive
  unsigned long long fallback_flag;     // see on_chip::FallbackFlag
  uint32_t claims[kWorkspacePartials];  // the epoch in which each on-chip part was last taken
  Packet partials[kWorkspacePartials];
  FloatPacket proposals[kWorkspaceChannels];
  Slot local_receive_buffer[2];
};

struct PeerFailure {
  enum class Kind { kNone, kMissing, kOtherWidth };
  Kind kind;
  int tag, channels;
  int rank;           // within the group
  int rank_channels;  // of kOtherWidth
};

struct Workspace {
  WorkspaceLayout* memory;
  int rank, ranks;
  Slot* receive_buffers[kMaxPeers];
  uint64_t timeout_ns;
  PeerFailure* failure;  // a PeerComm's is in pinned host memory; null with no group
};

// A workspace for one launch. Keep it until that has been queued, and no longer.
struct Lease {
  Workspace workspace;
  LaunchOrder::Turn turn;
};

// For a launch on this queue that has no peers. `device` must be current.
SYNCNORM_API Lease local_workspace(int device, const Queue& queue);

// One rank's end of a peer exchange. The device must be current in every call.
class SYNCNORM_API PeerComm {
 public:
  // `receive_buffers` are every rank's, zeroed and mapped here; a lone rank needs none.
  PeerComm(int rank, int ranks, void* const* receive_buffers, double timeout_seconds);
  PeerComm(const PeerComm&) = delete;

  // Also orders the queue's next launch after the last one, if that went to another stream.
  Lease workspace_for(const Queue& queue) { return {workspace_, order_.next_turn(queue)}; }

  // Ask while holding a lease.
  bool was_captured() const { return order_.was_captured(); }

  // A failure is permanent, because the ranks' epochs no longer match after one.
  std::optional<PeerFailure> failure() const;

 private:
  Workspace workspace_;
  LaunchOrder order_;
};

// Replaces a stage's message with its sum over the ranks, or with NaN after a failure.
SYNCNORM_API void exchange_with_peers(double* message, int channels, int tag,
                                      const Workspace& workspace, const Queue& queue);

}  // namespace syncnorm::kernels::batch_norm
