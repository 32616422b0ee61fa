// Which vectors of its block's part a thread reads, in each traversal. A Traverser provides:
//
//   at(step)             the thread's vector
//   look_up(table, own)  each lane's entry of a table of the group's channels
//   Sums<Accumulator>    add(step, terms, mask); then merge(traverser, scratch), which the whole
//                        block calls, and which returns plan.merge_items sums for each channel
//
// The parts take turns along the array, so that the GPU reads one stretch of memory at a time.
#pragma once

#include "batch_norm/accumulators.cuh"
#include "batch_norm/on_chip/plan.h"
#include "batch_norm/plane_cursors.cuh"
#include "common/signal.cuh"

namespace syncnorm::kernels::batch_norm::on_chip {

// Where a channel's entries start in shared memory. A gap after each vector's channels keeps
// neighbouring threads in different banks.
template <int Lanes>
__device__ int spread(unsigned channel, int entries = 1) {
  return channel * entries + channel / Lanes;
}

// A thread keeps one vector of columns, and so its channels, down the rows.
template <int Lanes>
class ColumnTraverser {
 public:
  static constexpr int kLanes = Lanes;

  __device__ ColumnTraverser(const Plan& plan, int group, int part) : plan_(plan) {
    const auto [row, vector] = plan.by_team.divide(own_thread());
    vector_ = vector;
    first_row_ = part * plan.teams;
    const uint32_t column = (group * plan.team + vector) * Lanes;
    count_ = row < plan.teams && column < plan.width ? count_in(row) : 0;
    start_ = (first_row_ + row) * plan.width + column;
  }

  __device__ VectorAccess at(int step) const {
    return {start_ + step * (plan_.stride * plan_.width), kAllLanes<Lanes>, step < count_};
  }

  template <typename Entry>
  __device__ void look_up(const Entry* table, Entry (&own)[Lanes]) const {
    if (is_one_to_one()) {
      unrolled<Lanes>([&](int lane) { own[lane] = table[vector_ * (Lanes + 1) + lane]; });
    } else {
      unrolled<Lanes>([&](int lane) {
        const int unfolded = plan_.by_row.divide(vector_ * Lanes + lane).remainder;
        own[lane] = table[spread<Lanes>(plan_.by_plane.divide(unfolded).quotient)];
      });
    }
  }

  template <typename Accumulator>
  class Sums {
    using Item = typename Accumulator::Compact;

   public:
    __device__ void add(int step, const typename Accumulator::Term (&terms)[Lanes], LaneMask) {
      if (step == 0) unrolled<Lanes>([&](int lane) { lanes_[lane].seed(terms[lane]); });
      unrolled<Lanes>([&](int lane) { lanes_[lane].add(terms[lane]); });
      if (step % 8u == 7) recentre(step + 1);
    }

    __device__ const Item* merge(const ColumnTraverser& traverser, void* scratch) {
      if (traverser.count_ > 0) recentre(traverser.count_);
      const Item* const items = traverser.plan_.narrow ? merge_by_shuffles(traverser, scratch)
                                                       : merge_in_shared_memory(traverser, scratch);
      __syncthreads();
      return items;
    }

   private:
    __device__ void recentre(float count) {
      unrolled<Lanes>([&](int lane) { lanes_[lane].recentre(count); });
    }

    // Two threads of one column swap halves of their first 2 * Kept lanes, and merge them.
    template <int Kept>
    __device__ void halve(int distance, float& count, int& first_lane) {
      const bool upper = own_thread() & distance;
      const float other_count = shuffle_xor(count, distance);
      unrolled<Kept>([&](int lane) {
        const Accumulator lower_half = lanes_[lane], upper_half = lanes_[lane + Kept];
        lanes_[lane] = upper ? upper_half : lower_half;
        lanes_[lane].absorb(count, shuffle_xor(upper ? lower_half : upper_half, distance),
                            other_count);
      });
      count += other_count;
      first_lane += upper ? Kept : 0;
    }

    __device__ Item* merge_by_shuffles(const ColumnTraverser& traverser, void* scratch) {
      auto* const items = static_cast<Item*>(scratch);
      float count = traverser.count_;
      int first_lane = 0;
      halve<Lanes / 2>(2 * kNarrowTeam, count, first_lane);
      halve<Lanes / 4>(kNarrowTeam, count, first_lane);
      const unsigned thread = own_thread();
      const int group = (thread / kWarpSize * kNarrowTeam + thread % kNarrowTeam) >>
                        (__ffs(traverser.plan_.team) - 1);
      unrolled<Lanes / 4>([&](int i) {
        const int column = traverser.vector_ * Lanes + first_lane + i;
        items[traverser.first_item_of(column) + group] = lanes_[i].compact(count);
      });
      return items;
    }

    __device__ Item* merge_in_shared_memory(const ColumnTraverser& traverser, void* scratch) const {
      const Plan& plan = traverser.plan_;
      auto* const by_thread = static_cast<Accumulator*>(scratch);
      auto* const items = reinterpret_cast<Item*>(by_thread + plan.threads * Lanes);
      constexpr int kWords = sizeof(lanes_) / sizeof(uint4);
      uint4 words[kWords];
      memcpy(words, lanes_, sizeof(words));
      unrolled<kWords>(
          [&](int i) { static_cast<uint4*>(scratch)[own_thread() * kWords + i] = words[i]; });
      __syncthreads();

      const int columns = plan.team * Lanes;
#pragma unroll 1
      for (int task = own_thread(); task < plan.merge_groups * columns; task += plan.threads) {
        const auto [group, column] = plan.by_columns.divide(task);
        Accumulator members[kMergeRows], merged;
        unrolled<kMergeRows>([&, group = group, column = column](int i) {
          members[i] = by_thread[min(group * kMergeRows + i, plan.teams - 1) * columns + column];
        });
        float count = 0.f;
        unrolled<kMergeRows>([&, group = group](int i) {
          const int row = group * kMergeRows + i;
          const int more = row < plan.teams ? traverser.count_in(row) : 0;
          if (more > 0) merged.absorb(count, members[i], more);
          count += more;
        });
        items[traverser.first_item_of(column) + group] = merged.compact(count);
      }
      return items;
    }

    Accumulator lanes_[Lanes];
  };

 private:
  __device__ bool is_one_to_one() const { return plan_.merge_items == plan_.merge_groups; }

  __device__ int count_in(int row) const {
    return plan_.steps - (first_row_ + row + (plan_.steps - 1) * plan_.stride >= plan_.extent);
  }

  __device__ int first_item_of(int column) const {
    if (is_one_to_one()) return spread<Lanes>(column, plan_.merge_items);
    const auto [fold, unfolded] = plan_.by_row.divide(column);
    const auto [channel, within] = plan_.by_plane.divide(unfolded);
    return spread<Lanes>(channel, plan_.merge_items) +
           (within * plan_.folds + fold) * plan_.merge_groups;
  }

  const Plan& plan_;
  int vector_, first_row_, count_;
  uint32_t start_;
};

// A team takes one channel's vectors in turn, running on from each of its planes into the next.
// With `OneRow` there is no next, which spares half of the instructions that find a vector.
template <int Lanes, bool Ragged, bool OneRow = false>
class PlaneTraverser {
 public:
  static constexpr int kLanes = Lanes;

  __device__ PlaneTraverser(const Plan& plan, int group, int part) : plan_(plan) {
    const auto [own_team, member] = plan.by_team.divide(own_thread());
    channel_ = min(own_team, plan.teams - 1);
    first_ = own_team < plan.channels_in(group) ? part * plan.team + member : plan.extent;
    start_ = (group * plan.teams + channel_) * static_cast<uint32_t>(plan.shape.plane);
  }

  __device__ VectorAccess at(int step) const {
    const int index = first_ + step * plan_.stride;
    const auto [row, vector] =
        OneRow ? SmallDivisor::Result{0, index} : plan_.by_plane_vectors.divide(index);
    if constexpr (!Ragged) {
      const uint32_t to_next_plane = plan_.width - plan_.plane_span;
      return {start_ + row * to_next_plane + static_cast<uint32_t>(index) * Lanes, kAllLanes<Lanes>,
              index < plan_.extent};
    }
    const uint32_t plane_start = start_ + row * plan_.width;
    const auto access = ragged_access<Lanes>(plane_start, plan_.shape.plane, vector * Lanes);
    return {static_cast<uint32_t>(access.offset), access.mask,
            access.wanted && index < plan_.extent};
  }

  template <typename Entry>
  __device__ void look_up(const Entry* table, Entry (&own)[Lanes]) const {
    const Entry entry = table[spread<Lanes>(channel_)];
    unrolled<Lanes>([&](int lane) { own[lane] = entry; });
  }

  template <typename Accumulator>
  class Sums {
    using Item = typename Accumulator::Compact;

   public:
    __device__ void add(int step, const typename Accumulator::Term (&terms)[Lanes], LaneMask mask) {
      // A plane is longer than a vector, so it owns the first lane or the last.
      const bool first = Ragged ? values_ == 0 : step == 0;
      if (first) sums_.seed(mask & 1 ? terms[0] : terms[Lanes - 1]);
      unrolled<Lanes>([&](int lane) { sums_.add(terms[lane], mask >> lane & 1); });
      values_ += __popc(mask);
      if (first || step % 4u == 3) sums_.recentre(values_);  // the seed may have been an outlier
    }

    __device__ const Item* merge(const PlaneTraverser& traverser, void* scratch) {
      const Plan& plan = traverser.plan_;
      auto* const items = static_cast<Item*>(scratch);
      float values = values_;
      if (values_ > 0) sums_.recentre(values);
#pragma unroll
      for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
        if (distance >= plan.team) continue;
        const float other_values = shuffle_down(values, distance);
        sums_.absorb(values, shuffle_down(sums_, distance), other_values);
        values += other_values;
      }
      const unsigned thread = own_thread();
      const unsigned merged = min(plan.team, kWarpSize);  // a power of two
      if ((thread & (merged - 1)) == 0 && thread < static_cast<unsigned>(plan.team * plan.teams)) {
        const int item = thread >> (__ffs(merged) - 1);
        items[spread<Lanes>(traverser.channel_, 0) + item] = sums_.compact(values);
      }
      __syncthreads();
      return items;
    }

   private:
    Accumulator sums_;
    int values_ = 0;
  };

 private:
  const Plan& plan_;
  int channel_, first_;
  uint32_t start_;
};

}  // namespace syncnorm::kernels::batch_norm::on_chip
