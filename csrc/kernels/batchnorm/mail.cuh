// The device's side of station.h: sending letters, and waiting for them a bounded time.
#pragma once

#include "batchnorm/accumulators.cuh"
#include "batchnorm/station.h"
#include "batchnorm/watch.cuh"
#include "common/arithmetic.h"
#include "common/pack.cuh"
#include "common/signal.cuh"

namespace syncnorm::kernels::batchnorm {

// What the ranks' headers add up to.
struct Roll {
  double count;
  TagSums tags;
};

// One launch's use of a station.
class Mail {
 public:
  using Number = unsigned long long;
  static constexpr Number kFailed = ~Number{0};  // the verdict from a failure on

  // One thread of every block calls this once. The blocks' shares add up to one launch, and any
  // fewer of them to less, so all make the same number of what they get.
  __device__ static Number arrive(const Station& station) {
    const Number share = blockIdx.x == 0 ? (1 << kBlockBits) - (gridDim.x - 1) : 1;
    return start_atomic_add(&station.memory->arrivals, share);
  }

  // The launch's, from 1. Apart from `arrive`, so that a thread needn't wait for the answer there.
  __device__ static Number number_from(Number arrivals) { return (arrivals >> kBlockBits) + 1; }

  __device__ Mail(const Station& station, Number number) : station_(station), number_(number) {}

  __device__ Number number() const { return number_; }

  // An old letter could pass for new only in a place left unused for exactly 2^32 launches.
  __device__ uint32_t stamp() const { return static_cast<uint32_t>(number_); }

  __device__ void post(Letter* target, double2 values) const {
    uint32_t words[4];
    memcpy(words, &values, sizeof(words));
    auto* const halves = reinterpret_cast<uint4*>(target);
    poke(halves, {words[0], stamp(), words[1], stamp()});
    poke(halves + 1, {words[2], stamp(), words[3], stamp()});
  }

  // Adds up `count` letters, `stride` apart, in order. False if one is missing after `tries` looks.
  __device__ bool sum(const Letter* letters, int stride, int count, int tries,
                      double2& total) const {
    total = {};
    for (int first = 0; first < count; first += kLetterBatch) {
      uint4 halves[kLetterBatch][2] = {};
      for (bool arrived = false; !arrived;) {
        unrolled<kLetterBatch>([&](int i) {
          if (first + i >= count) return;
          const auto* const source = reinterpret_cast<const uint4*>(letters + (first + i) * stride);
          halves[i][0] = peek(source), halves[i][1] = peek(source + 1);
        });
        arrived = true;
        unrolled<kLetterBatch>([&](int i) {
          if (first + i < count) arrived &= is_stamped(halves[i][0]) & is_stamped(halves[i][1]);
        });
        if (!arrived && --tries <= 0) return false;
      }
      unrolled<kLetterBatch>([&](int i) {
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
    for (int rank = 0; rank < station_.ranks; ++rank) {
      post(&slot(rank, station_.rank).channels[channel], sums);
    }
  }

  __device__ void send_header(double count, int tag, int channels) const {
    const double identity = static_cast<int64_t>(channels) << kTagBits | tag;
#pragma unroll 1
    for (int rank = 0; rank < station_.ranks; ++rank) {
      post(&slot(rank, station_.rank).header, {count, identity});
    }
  }

  // In the order of the ranks, so that all of them get the same bits.
  __device__ bool receive_channel(int channel, int tries, double2& total) const {
    return sum(&slot(station_.rank, 0).channels[channel], sizeof(Slot) / sizeof(Letter),
               station_.ranks, tries, total);
  }

  // For a whole warp, all of which gets the result. Another width is a failure.
  __device__ bool receive_headers(int tag, int channels, int tries, Roll& roll) const {
    const int rank = own_thread() % kMaxPeers;
    const bool exists = rank < station_.ranks;
    double2 header;
    bool sound = sum(&slot(station_.rank, exists ? rank : 0).header, 1, exists, tries, header);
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
    if (peek(&station_.memory->verdict) == kFailed) return true;
    if (waited < station_.timeout_ns) return false;
#pragma unroll 1
    for (int rank = 0; rank < station_.ranks; ++rank) {
      const Slot& from_rank = slot(station_.rank, rank);
      bool complete = has_arrived(from_rank.header);
#pragma unroll 1
      for (int channel = first; complete && channel < end; ++channel) {
        complete = has_arrived(from_rank.channels[channel]);
      }
      if (!complete && rank != station_.rank) {
        fail({PeerFailure::Kind::kMissing, tag, channels, rank});
        return true;
      }
    }
    return false;
  }

 private:
  static constexpr int kTagBits = 20, kBlockBits = 20;
  static_assert(kStationPartials < 1 << kBlockBits);

  __device__ Slot& slot(int receiver, int sender) const {
    return station_.mailboxes[receiver][stamp() % 2 * station_.ranks + sender];
  }

  __device__ bool is_stamped(uint4 half) const { return (half.y == stamp()) & (half.w == stamp()); }

  __device__ bool has_arrived(const Letter& letter) const {
    const auto* const halves = reinterpret_cast<const uint4*>(&letter);
    return is_stamped(peek(halves)) && is_stamped(peek(halves + 1));
  }

  __device__ void fail(PeerFailure failure) const {
    if (atomicExch(&station_.memory->verdict, kFailed) == kFailed) return;
    const PeerFailure::Kind kind = failure.kind;
    failure.kind = PeerFailure::Kind::kNone;  // the host takes the rest to be there once this is
    *station_.failure = failure;
    __threadfence_system();
    poke(&station_.failure->kind, kind);
  }

  const Station& station_;
  Number number_;
};

}  // namespace syncnorm::kernels::batchnorm
