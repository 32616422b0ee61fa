// The device's side of workspace.h: sending letters, and waiting for them a bounded time.
#pragma once

#include "batch_norm/accumulators.cuh"
#include "batch_norm/comm/mismatch.cuh"
#include "batch_norm/comm/workspace.h"
#include "common/arithmetic.h"
#include "common/pack.cuh"
#include "common/signal.cuh"

namespace syncnorm::kernels::batch_norm {

// What the ranks' headers add up to.
struct Roll {
  double count;
  TagSums tags;
};

// One launch's use of a workspace.
class Mail {
 public:
  using Number = unsigned long long;
  static constexpr Number kFailed = ~Number{0};  // the verdict from a failure on

  // One thread of every block calls this once. The blocks' shares add up to one launch, and any
  // fewer of them to less, so all make the same number of what they get.
  __device__ static Number arrive(const Workspace& workspace) {
    const Number share = blockIdx.x == 0 ? (1 << kBlockBits) - (gridDim.x - 1) : 1;
    return start_atomic_add(&workspace.memory->arrivals, share);
  }

  // The launch's, from 1. Apart from `arrive`, so that a thread needn't wait for the answer there.
  __device__ static Number number_from(Number arrivals) { return (arrivals >> kBlockBits) + 1; }

  __device__ Mail(const Workspace& workspace, Number number)
      : workspace_(workspace), number_(number) {}

  __device__ Number number() const { return number_; }

  // An old letter could pass for new only in a place left unused for exactly 2^32 launches.
  __device__ uint32_t stamp() const { return static_cast<uint32_t>(number_); }

  __device__ void post(Packet* target, double2 values) const {
    uint32_t words[4];
    memcpy(words, &values, sizeof(words));
    auto* const halves = reinterpret_cast<uint4*>(target);
    poke(halves, {words[0], stamp(), words[1], stamp()});
    poke(halves + 1, {words[2], stamp(), words[3], stamp()});
  }

  // Adds up `count` letters, `stride` apart, in order. False if one is missing after `tries` looks.
  __device__ bool sum(const Packet* letters, int stride, int count, int tries,
                      double2& total) const {
    total = {};
    for (int first = 0; first < count; first += kPacketBatch) {
      uint4 halves[kPacketBatch][2] = {};
      for (bool arrived = false; !arrived;) {
        unrolled<kPacketBatch>([&](int i) {
          if (first + i >= count) return;
          const auto* const source = reinterpret_cast<const uint4*>(letters + (first + i) * stride);
          halves[i][0] = peek(source), halves[i][1] = peek(source + 1);
        });
        arrived = true;
        unrolled<kPacketBatch>([&](int i) {
          if (first + i < count) arrived &= is_stamped(halves[i][0]) & is_stamped(halves[i][1]);
        });
        if (!arrived && --tries <= 0) return false;
      }
      unrolled<kPacketBatch>([&](int i) {
        if (first + i >= count) return;
        const uint32_t words[4] = {halves[i][0].x, halves[i][0].z, halves[i][1].x, halves[i][1].z};
        double2 values;
        memcpy(&values, words, sizeof(words));
        total += values;
      });
    }
    return true;
  }

  __device__ void send_channel(int channel, double2 sums) const {
#pragma unroll 1
    for (int rank = 0; rank < workspace_.ranks; ++rank) {
      post(&slot(rank, workspace_.rank).channels[channel], sums);
    }
  }

  __device__ void send_header(double count, int tag, int channels) const {
    const double identity = static_cast<int64_t>(channels) << kTagBits | tag;
#pragma unroll 1
    for (int rank = 0; rank < workspace_.ranks; ++rank) {
      post(&slot(rank, workspace_.rank).header, {count, identity});
    }
  }

  // In the order of the ranks, so that all of them get the same bits.
  __device__ bool receive_channel(int channel, int tries, double2& total) const {
    return sum(&slot(workspace_.rank, 0).channels[channel], sizeof(Slot) / sizeof(Packet),
               workspace_.ranks, tries, total);
  }

  // For a whole warp, all of which gets the result. Another width is a failure.
  __device__ bool receive_headers(int tag, int channels, int tries, Roll& roll) const {
    const int rank = own_thread() % kMaxPeers;
    const bool exists = rank < workspace_.ranks;
    double2 header;
    bool sound = sum(&slot(workspace_.rank, exists ? rank : 0).header, 1, exists, tries, header);
    const auto identity = static_cast<int64_t>(header.y);
    if (const int width = identity >> kTagBits; exists && sound && width != channels) {
      fail({PeerFailure::Kind::kOtherWidth, tag, channels, rank, width});
      sound = false;
    }
    if (__any_sync(~0u, !sound)) return false;
    // Whole numbers, so the order in which they are added makes no difference.
    roll = {header.x, sums_of_tag(identity % (1 << kTagBits))};
#pragma unroll 1
    for (int distance = kMaxPeers / 2; distance > 0; distance /= 2) {
      const Roll other = shuffle_xor(roll, distance);
      roll = {roll.count + other.count,
              {roll.tags.ranks + other.tags.ranks, roll.tags.tags + other.tags.tags,
               roll.tags.squares + other.tags.squares}};
    }
    return true;
  }

  // For one thread, once a wait for these channels has expired. True if it is to end in failure.
  __device__ bool gives_up(uint64_t waited, int tag, int channels, int first, int end) const {
    if (peek(&workspace_.memory->verdict) == kFailed) return true;
    if (waited < workspace_.timeout_ns) return false;
#pragma unroll 1
    for (int rank = 0; rank < workspace_.ranks; ++rank) {
      const Slot& from_rank = slot(workspace_.rank, rank);
      bool complete = has_arrived(from_rank.header);
#pragma unroll 1
      for (int channel = first; complete && channel < end; ++channel) {
        complete = has_arrived(from_rank.channels[channel]);
      }
      if (!complete && rank != workspace_.rank) {
        fail({PeerFailure::Kind::kMissing, tag, channels, rank});
        return true;
      }
    }
    return false;
  }

 private:
  static constexpr int kTagBits = 20, kBlockBits = 20;
  static_assert(kWorkspacePartials < 1 << kBlockBits);

  __device__ Slot& slot(int receiver, int sender) const {
    return workspace_.receive_buffers[receiver][stamp() % 2 * workspace_.ranks + sender];
  }

  __device__ bool is_stamped(uint4 half) const { return (half.y == stamp()) & (half.w == stamp()); }

  __device__ bool has_arrived(const Packet& letter) const {
    const auto* const halves = reinterpret_cast<const uint4*>(&letter);
    return is_stamped(peek(halves)) && is_stamped(peek(halves + 1));
  }

  __device__ void fail(PeerFailure failure) const {
    if (atomicExch(&workspace_.memory->verdict, kFailed) == kFailed) return;
    const PeerFailure::Kind kind = failure.kind;
    failure.kind = PeerFailure::Kind::kNone;  // the host takes the rest to be there once this is
    *workspace_.failure = failure;
    __threadfence_system();
    poke(&workspace_.failure->kind, kind);
  }

  const Workspace& workspace_;
  Number number_;
};

}  // namespace syncnorm::kernels::batch_norm
