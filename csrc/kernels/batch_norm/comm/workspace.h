// Where the blocks of a launch meet, and the ranks of a peer exchange. It outlives the launches,
// and numbers them on the device, so that nothing has to be cleared and graphs can be replayed.
// Launches that share a workspace must run one after another.
#pragma once

#include <cstddef>
#include <optional>

#include "common/api.h"

namespace syncnorm::kernels::batch_norm {

constexpr int kMaxPeers = 16;
constexpr int kWorkspaceChannels = 8192;
constexpr int kWorkspacePartials = 1 << 17;
constexpr int kPacketBatch = 4;  // in flight in one thread

// Two doubles. Each 8 bytes hold half of one and the launch's stamp, so a reader can tell that
// they have arrived, and no fence is needed.
struct alignas(32) Packet {
  uint32_t words[8];
};

// Two floats, stamped likewise.
struct alignas(16) FloatPacket {
  uint32_t words[4];
};

// What one rank sends in one launch. The header holds its count, its tag and its channel count.
struct Slot {
  Packet header;
  Packet channels[kWorkspaceChannels];
};

// A rank's mailbox is Slot[2][ranks], which launches use in turn. No rank can be further ahead: to
// finish a launch it needs the letters that every other rank sends in that same launch.
constexpr size_t receive_buffer_bytes(int ranks) { return 2 * ranks * sizeof(Slot); }

struct WorkspaceLayout {
  unsigned long long arrivals;  // see Mail::arrive
  unsigned long long verdict;   // see Verdict
  uint32_t claims[kWorkspacePartials];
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
  PeerFailure* failure;  // in pinned host memory; null for a lone rank
};

// For launches on this queue that have no peers. `device` must be current.
SYNCNORM_API Workspace local_workspace(int device, const Queue& queue);

// One rank's end of a peer exchange. The device must be current in every call.
class SYNCNORM_API PeerComm {
 public:
  // `receive_buffers` are every rank's, zeroed and mapped here; a lone rank needs none.
  PeerComm(int rank, int ranks, void* const* receive_buffers, double timeout_seconds);
  PeerComm(const PeerComm&) = delete;

  // Also orders the queue's next launch after the last one, if that went to another stream.
  const Workspace& workspace_for(const Queue& queue);

  bool was_captured() const { return last_captured_.has_value(); }

  // After one, the ranks' launches no longer match, so it stays for good.
  std::optional<PeerFailure> failure() const;

 private:
  struct LastUse {
    void* stream;
    unsigned long long capture;
  };

  Workspace workspace_;
  std::optional<LastUse> last_eager_, last_captured_;
};

// Replaces a stage's message with its sum over the ranks, or with NaN after a failure.
SYNCNORM_API void exchange_with_peers(double* message, int channels, int tag,
                                      const Workspace& workspace, const Queue& queue);

}  // namespace syncnorm::kernels::batch_norm
