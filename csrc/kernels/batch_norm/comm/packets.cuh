// The device's side of workspace.h: sending packets, and waiting a bounded time for them.
#pragma once

#include "batch_norm/accumulators.cuh"
#include "batch_norm/comm/mismatch.cuh"
#include "batch_norm/comm/workspace.h"
#include "common/arithmetic.h"
#include "common/pack.cuh"
#include "common/signal.cuh"

namespace syncnorm::kernels::batch_norm {

// What the ranks' headers add up to.
struct HeaderSums {
  double count;
  TagSums tags;
};

// The time since its first reading. The GPU's clock may be set back, and a reading from before the
// start then becomes the start.
class Stopwatch {
 public:
  __device__ uint64_t elapsed_ns() {
    const uint64_t now = nanoseconds();
    if (now < start_) start_ = now;
    return now - start_;
  }

 private:
  uint64_t start_ = ~uint64_t{0};
};

// One launch's use of a workspace.
class Transport {
 public:
  static constexpr Epoch kFailed = ~Epoch{0};  // the fallback flag after a failure

  // One thread of every block calls this once. The blocks' increments add up to 2^kBlockBits, and
  // any fewer of them to less, so every block derives the same epoch from the value that it gets.
  __device__ static Epoch arrive(const Workspace& workspace) {
    const Epoch share = blockIdx.x == 0 ? (1 << kBlockBits) - (gridDim.x - 1) : 1;
    return start_atomic_add(&workspace.memory->arrivals, share);
  }

  // Epochs start at 1. This is apart from `arrive`, so that a thread needn't wait for the atomic.
  __device__ static Epoch epoch_from(Epoch arrivals) { return (arrivals >> kBlockBits) + 1; }

  __device__ Transport(const Workspace& workspace, Epoch epoch)
      : workspace_(workspace), epoch_(epoch) {}

  __device__ Epoch epoch() const { return epoch_; }

  // Packets carry this. Only one left untouched for exactly 2^32 launches could pass for new.
  __device__ uint32_t short_epoch() const { return static_cast<uint32_t>(epoch_); }

  template <typename AnyPacket>
  __device__ void write(AnyPacket* target, double2 values) const {
    uint32_t words[4];
    memcpy(words, &values, sizeof(words));
    auto* const halves = reinterpret_cast<uint4*>(target);
    store_volatile(halves, {words[0], short_epoch(), words[1], short_epoch()});
    store_volatile(halves + AnyPacket::kSecondHalf,
                   {words[2], short_epoch(), words[3], short_epoch()});
  }

  // Adds up `count` packets, `stride` apart, in order. False if one is missing after `tries` polls.
  template <int Batch = kPacketBatch, typename AnyPacket>
  __device__ bool sum(const AnyPacket* packets, int stride, int count, int tries,
                      double2& total) const {
    total = {};
    for (int first = 0; first < count; first += Batch) {
      uint4 halves[Batch][2] = {};
      for (bool arrived = false; !arrived;) {
        unrolled<Batch>([&](int i) {
          if (first + i >= count) return;
          const auto* const source = reinterpret_cast<const uint4*>(packets + (first + i) * stride);
          halves[i][0] = load_volatile(source);
          halves[i][1] = load_volatile(source + AnyPacket::kSecondHalf);
        });
        arrived = true;
        unrolled<Batch>([&](int i) {
          if (first + i < count) arrived &= is_current(halves[i][0]) & is_current(halves[i][1]);
        });
        if (!arrived && --tries <= 0) return false;
      }
      unrolled<Batch>([&](int i) {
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
      write(&slot(rank, workspace_.rank).channels[channel], sums);
    }
  }

  __device__ void send_header(double count, int tag, int channels) const {
    const double identity = static_cast<int64_t>(channels) << kTagBits | tag;
#pragma unroll 1
    for (int rank = 0; rank < workspace_.ranks; ++rank) {
      write(&slot(rank, workspace_.rank).header, {count, identity});
    }
  }

  // In the order of the ranks, so that all of them get the same bits.
  __device__ bool receive_channel(int channel, int tries, double2& total) const {
    return sum(&slot(workspace_.rank, 0).channels[channel], sizeof(Slot) / sizeof(SplitPacket),
               workspace_.ranks, tries, total);
  }

  // A whole warp calls this and gets the result. A rank with another channel count is a failure.
  __device__ bool receive_headers(int tag, int channels, int tries, HeaderSums& headers) const {
    const int rank = own_thread() % kMaxPeers;
    const bool exists = rank < workspace_.ranks;
    double2 header;
    bool valid = sum(&slot(workspace_.rank, exists ? rank : 0).header, 1, exists, tries, header);
    const auto identity = static_cast<int64_t>(header.y);
    if (const int width = identity >> kTagBits; exists && valid && width != channels) {
      fail({PeerFailure::Kind::kOtherWidth, tag, channels, rank, width});
      valid = false;
    }
    if (__any_sync(~0u, !valid)) return false;
    // Whole numbers, so the order in which they are added makes no difference.
    headers = {header.x, sums_of_tag(identity % (1 << kTagBits))};
#pragma unroll 1
    for (int distance = kMaxPeers / 2; distance > 0; distance /= 2) {
      const HeaderSums other = shuffle_xor(headers, distance);
      headers = {headers.count + other.count,
                 {headers.tags.ranks + other.tags.ranks, headers.tags.tags + other.tags.tags,
                  headers.tags.squares + other.tags.squares}};
    }
    return true;
  }

  // One thread calls this after polling these channels in vain. True if the exchange has failed.
  __device__ bool gives_up(uint64_t waited, int tag, int channels, int first, int end) const {
    if (load_volatile(&workspace_.memory->fallback_flag) == kFailed) return true;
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
    return workspace_.receive_buffers[receiver][short_epoch() % 2 * workspace_.ranks + sender];
  }

  __device__ bool is_current(uint4 half) const {
    return (half.y == short_epoch()) & (half.w == short_epoch());
  }

  template <typename AnyPacket>
  __device__ bool has_arrived(const AnyPacket& packet) const {
    const auto* const halves = reinterpret_cast<const uint4*>(&packet);
    return is_current(load_volatile(halves)) &&
           is_current(load_volatile(halves + AnyPacket::kSecondHalf));
  }

  __device__ void fail(PeerFailure failure) const {
    if (atomicExch(&workspace_.memory->fallback_flag, kFailed) == kFailed) return;
    const PeerFailure::Kind kind = failure.kind;
    failure.kind = PeerFailure::Kind::kNone;  // set last, since the host polls it
    *workspace_.failure = failure;
    __threadfence_system();
    store_volatile(&workspace_.failure->kind, kind);
  }

  const Workspace& workspace_;
  Epoch epoch_;
};

}  // namespace syncnorm::kernels::batch_norm
