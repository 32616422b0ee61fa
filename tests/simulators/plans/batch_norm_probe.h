// A pass for batch norm's staged kernels that touches no tensor, and records what it is asked to
// do.
#pragma once

#include <algorithm>
#include <vector>

#include "batch_norm/accumulators.cuh"
#include "batch_norm/staged/plan.h"
#include "checker.h"
#include "common/pack.cuh"
#include "emulator.h"

namespace syncnorm::kernels::batch_norm {

// How often each index was visited. Only a run of all threads can tell.
class Visits {
 public:
  Visits(int64_t size, Threads threads) : counts_(threads == Threads::kAll ? size : 0) {}

  void add(int64_t index) { ++counts_.at(index); }
  bool each_once() const {
    return std::ranges::all_of(counts_, [](int count) { return count == 1; });
  }

 private:
  std::vector<uint16_t> counts_;
};

template <typename T>
struct ProbePass {
  using Element = T;
  // These two set the size of shared memory, so they are no smaller than any real pass's.
  using Accumulator = Moments;
  struct Constants {
    Constants(int64_t channel = 0) : channel(channel) {}
    // A map copies these out of a table in shared memory, and must not read past its end.
    Constants(const Constants& other) : channel(other.channel) {
      require_within_launch_bytes(&other, sizeof(other));
    }
    Constants& operator=(const Constants&) = default;

    int64_t channel;
    int64_t padding[2] = {};
  };
  template <int Lanes>
  struct Loaded {
    int64_t offset;
  };
  static constexpr int kColumnBatch = 4, kTensors = 1;

  Problem problem;
  Threads threads;
  Visits* elements;
  Visits* published_channels;

  bool counts_visits() const { return threads == Threads::kAll && !in_dry_run(); }

  // Exact in float32, and so is a channel's sum in float64.
  static float value_in(int64_t channel) { return channel + 1.f; }

  Constants constants(const Shape&, int64_t channel) const {
    REQUIRE(0 <= channel && channel < problem.shape.channels);
    return channel;
  }

  // Real maps have no record, or one with a thread for each channel up to some limit.
  int64_t record_threads(const Shape& shape) const {
    return shape.rows % 2 ? 0 : std::min<int64_t>(shape.channels, 300);
  }

  void record(const Shape& shape, int thread, int all_threads) const {
    REQUIRE(thread < all_threads && all_threads >= record_threads(shape));
    if (!counts_visits()) return;
    for (int64_t channel = thread; channel < shape.channels; channel += all_threads) {
      published_channels->add(channel);
    }
  }

  void prefetch(int64_t offset, bool wanted) const {
    REQUIRE(!wanted || (0 <= offset && offset < problem.shape.elements()));
  }

  template <int Lanes>
  Loaded<Lanes> load(int64_t offset, bool /*evict_first*/ = false) const {
    REQUIRE(0 <= offset && offset + Lanes <= problem.shape.elements());
    REQUIRE(Lanes == 1 || (problem.aligned && offset * sizeof(T) % kVectorBytes == 0));
    return {offset};
  }

  template <int Lanes>
  void apply(const Loaded<Lanes>& loaded, const Constants (&constants)[Lanes], int64_t offset,
             LaneMask mask = kAllLanes<Lanes>) const {
    REQUIRE(loaded.offset == offset);
    if (!counts_visits()) return;
    for (int lane = 0; lane < Lanes; ++lane) {
      if (!(mask >> lane & 1)) continue;
      const int64_t element = offset + lane;
      REQUIRE(constants[lane].channel == element / problem.shape.plane % problem.shape.channels);
      elements->add(element);
    }
  }

  template <int Lanes>
  void terms(const Loaded<Lanes>& loaded, const Constants (&constants)[Lanes], int64_t offset,
             LaneMask mask, float (&out)[Lanes]) const {
    apply(loaded, constants, offset, mask);
    for (int lane = 0; lane < Lanes; ++lane) out[lane] = value_in(constants[lane].channel);
  }

  // The right total shows that each partial sum went to a slot of its own channel.
  void publish(const Shape& shape, int64_t channel, const Constants& constants,
               double2 sums) const {
    if (!counts_visits()) return;
    REQUIRE(constants.channel == channel);
    REQUIRE(sums.x == double{value_in(channel)} * shape.values_per_channel());
    published_channels->add(channel);
  }
};

}  // namespace syncnorm::kernels::batch_norm
