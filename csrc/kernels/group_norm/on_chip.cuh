// A direction in one launch, which reads its inputs once. It runs on the traversers, the
// shared-memory cache and the cross-block reduction of batch norm's on-chip kernel. But a block
// pools its channels' sums first, so that few sums cross between blocks. See direction.cuh and
// plan.h.
#pragma once

#include "batch_norm/on_chip/cross_block.cuh"
#include "batch_norm/on_chip/shared_cache.cuh"
#include "batch_norm/on_chip/traversals.cuh"
#include "common/launch.cuh"
#include "group_norm/direction.cuh"

namespace syncnorm::kernels::group_norm {

using batch_norm::Workspace;
using on_chip::BlockState;
using on_chip::LaneGroup;

// A block's work on one part of a tile.
template <typename Direction, typename Traverser>
class Worker {
  using Source = ArrayFor<typename Direction::Element>;
  using Parameters = typename Direction::Parameters;
  using Constants = typename Direction::Constants;
  using Accumulator = typename Direction::Accumulator;
  using Cache = on_chip::SharedCache<Source, Direction::kMain, Traverser>;
  static constexpr int kLanes = Traverser::kLanes;
  static constexpr bool kOverPlanes = !std::is_same_v<Traverser, on_chip::ColumnTraverser<kLanes>>;
  static_assert(sizeof(Parameters) == sizeof(float4) && sizeof(Constants) == sizeof(float4));
  static_assert(sizeof(float4) + sizeof(double2) + sizeof(float2) <= on_chip::kTableEntryBytes);

 public:
  __device__ Worker(const Direction& direction, const OnChipPlan& plan, const Workspace& workspace,
                    char* shared, BlockState& state)
      : direction_(direction),
        plan_(plan),
        workspace_(workspace),
        shared_(shared),
        state_(state),
        number_(plan.tiles.by_parts.divide(blockIdx.x).quotient),
        own_part_(blockIdx.x - number_ * plan.tiles.parts),
        sample_(plan.by_sample_tiles.divide(number_).quotient),
        tile_(number_ - sample_ * plan.tiles.groups),
        cross_block_(plan.pooled, workspace, state, number_, own_part_, false) {}

  // False if the cross-block reduction has stalled.
  __device__ bool try_fast_path() { return work_on<false>(own_part_) == on_chip::kDone; }

  // Starts afresh, and waits or steals parts until done.
  __device__ void run_slow_path() {
    for (int part = own_part_;;) {
      const int outcome = work_on<true>(part);
      if (outcome == on_chip::kDone && part == own_part_) return;
      part = outcome == on_chip::kDone ? own_part_ : outcome;
    }
  }

 private:
  // Returns the cross-block reduction's outcome. Only the block's own part is mapped.
  template <bool SlowPath>
  __device__ int work_on(int part) {
    const Traverser traverser(plan_.tiles, tile_, part);
    const Cache cache(plan_.tiles, traverser, sources(), shared_);
    if (!SlowPath) cache.prefetch_first_round();
    await_previous_kernel();
    // Over columns, or with parts, a next kernel that started now would take the room unevenly.
    if (kOverPlanes && plan_.tiles.parts == 1) launch_dependents();
    start(cache, !SlowPath && plan_.uses_workspace());
    pool_in_block(sum(traverser, cache), part);

    const LaneGroup groups(plan_.pooled.lane_bits, plan_.pooled.group_channels);
    const int first = groups.channel * plan_.group_channels;
    const bool exists = first < plan_.tiles.channels_in(tile_);
    const double2 own_sums =
        groups.warp_in_use ? groups.add_up(weighted() + first, exists ? plan_.group_channels : 0)
                           : double2{};
    const int outcome = cross_block_.template reduce<SlowPath>(
        groups, part, own_sums, 0, [](int, double2) {},
        [&](double2 sums, const auto&) {
          if (exists) weighted()[first] = sums;
          pooled()[groups.channel] = direction_.pooled(sums);
        });
    if (outcome != on_chip::kDone || part != own_part_) return outcome;
    launch_dependents();

    if (const LaneGroup lanes = channel_lanes(); lanes.owns()) {
      const float2 of_group = pooled()[plan_.by_group_channels.divide(lanes.channel).quotient];
      entry<Constants>(lanes.channel) =
          direction_.constants(entry<Parameters>(lanes.channel), of_group);
    }
    __syncthreads();
    if (direction_.result.data) map(traverser, cache);
    if constexpr (Direction::kIsBackward) {
      if (plan_.share > 0 && sample_ == direction_.sizes.samples - 1) add_up_terms();
    } else if (own_part_ == 0) {
      keep_pooled();
    }
    return outcome;
  }

  __device__ int64_t first_element(int sample) const {
    return sample * plan_.tiles.shape.elements();
  }

  __device__ on_chip::Sources<Source, Direction::kMain> sources() const {
    const auto own = [&](int i) { return direction_.sources[i].from(first_element(sample_)); };
    if constexpr (Direction::kMain == 1) {
      return {{own(0)}, {nullptr, {}}};
    } else {
      return {{own(0), own(1)}, {nullptr, {}}};
    }
  }

  __device__ LaneGroup channel_lanes() const {
    return {plan_.tiles.lane_bits, plan_.tiles.channels_in(tile_)};
  }

  __device__ Channel channel(int in_tile) const {
    const int index = tile_ * plan_.tiles.group_channels + in_tile;
    const int group = plan_.by_group_channels.divide(index).quotient;
    return {sample_, index, sample_ * direction_.sizes.groups + group};
  }

  // The table has each channel's parameters, and later its constants. Each channel's weighted sums
  // follow it, and then each group's pooled values. A group's total later takes its first channel's
  // place.
  template <typename Entry>
  __device__ Entry* table() const {
    return reinterpret_cast<Entry*>(shared_ + plan_.tiles.table_offset);
  }
  template <typename Entry>
  __device__ Entry& entry(int in_tile) const {
    return table<Entry>()[on_chip::spread<kLanes>(in_tile)];
  }
  __device__ double2* weighted() const { return &entry<double2>(plan_.tiles.group_channels); }
  __device__ float2* pooled() const {
    return reinterpret_cast<float2*>(weighted() + plan_.tiles.group_channels);
  }

  // The small loads go first, or they would wait behind all the vectors of the multiprocessor.
  __device__ void start(const Cache& cache, bool must_arrive) const {
    const bool arrives = must_arrive && own_thread() == plan_.tiles.threads - 1;
    const auto arrivals = arrives ? batch_norm::Transport::arrive(workspace_) : 0;
    const LaneGroup lanes = channel_lanes();
    decltype(direction_.load({})) loaded{};
    if (lanes.owns()) loaded = direction_.load(channel(lanes.channel));
    cache.start_first_pass();
    if (lanes.owns()) entry<Parameters>(lanes.channel) = loaded.get();
    if (Direction::kIsBackward) __syncthreads();
    if (arrives) {
      state_.epoch = batch_norm::Transport::epoch_from(arrivals);
      cross_block_.claim_own_part();
    }
  }

  // The elements from this tile to the one that will take its place on the GPU. None if there is no
  // such tile, or a smaller one.
  __device__ uint32_t to_successor() const {
    const on_chip::Plan& tiles = plan_.tiles;
    const int number = number_ + plan_.tiles_at_once;
    const auto [sample, tile] = plan_.by_sample_tiles.divide(number);
    if (number >= plan_.pooled.groups || tiles.channels_in(tile) < tiles.channels_in(tile_)) {
      return 0;
    }
    return first_element(sample - sample_) +
           (tile - tile_) * tiles.group_channels * tiles.shape.plane;
  }

  // A pass that activates is compiled twice. Most group norms have SiLU, and its loop is faster
  // with no other kind's code in the way.
  template <bool Activates, typename Pass>
  __device__ void with_activation(Pass pass) const {
    constexpr auto kSilu = Activation::Kind::kSilu;
    if (Activates && direction_.options.activation.kind == kSilu) return pass({kSilu});
    pass(direction_.options.activation);
  }

  __device__ const auto* sum(const Traverser& traverser, const Cache& cache) const {
    typename Traverser::template Sums<Accumulator> sums;
    Parameters own[kLanes];
    if constexpr (Direction::kIsBackward) traverser.look_up(table<Parameters>(), own);
    const uint32_t distance = to_successor();
    with_activation<Direction::kIsBackward>([&](Activation activation) {
      cache.first_pass(false, distance > 0, distance,
                       [&](int step, const auto& access, auto& loaded) {
                         typename Accumulator::Term terms[kLanes];
                         direction_.terms(activation, loaded.main, own, terms);
                         sums.add(step, terms, access.mask);
                         return direction_.cache_terms(terms, loaded.main);
                       });
    });
    return sums.merge(traverser, shared_ + plan_.tiles.scratch_offset);
  }

  template <typename Item>
  __device__ void pool_in_block(const Item* items, int part) const {
    if (const LaneGroup lanes = channel_lanes(); lanes.warp_in_use) {
      const int count = plan_.tiles.merge_items;
      items += on_chip::spread<kLanes>(lanes.in_use ? lanes.channel : 0, count);
      const double2 sums = lanes.add_up(items, count);
      if (lanes.owns()) {
        const Parameters parameters = entry<Parameters>(lanes.channel);
        weighted()[lanes.channel] = direction_.weighted(parameters, sums);
        if constexpr (Direction::kIsBackward) {
          keep_terms(lanes.channel, part, direction_.parameter_terms(parameters.invstd, sums));
        }
      }
    }
    __syncthreads();
  }

  // A channel's packets follow those of the cross-block reduction.
  __device__ batch_norm::Packet* packets_of(int index) const {
    const int before =
        plan_.pooled.shape.channels + index * static_cast<int>(direction_.sizes.samples);
    return workspace_.memory->partials + before * plan_.tiles.parts;
  }

  __device__ void keep_terms(int in_tile, int part, double2 terms) const {
    const int index = channel(in_tile).index, place = sample_ * plan_.tiles.parts + part;
    if (plan_.share == 0) return direction_.keep_terms(index, place, terms);
    batch_norm::Transport(workspace_, state_.epoch).write(packets_of(index) + place, terms);
  }

  // The wait ends: other samples' blocks have started earlier, and send before they wait for
  // anything. Each of this tile's parts has been summed, by its own block or by one that stole it.
  __device__ void add_up_terms() const {
    const int first = own_part_ * plan_.share;
    const LaneGroup lanes(plan_.share_lane_bits,
                          min(plan_.share, plan_.tiles.channels_in(tile_) - first));
    if (!lanes.warp_in_use) return;
    const int index = channel(first + lanes.channel).index;
    const int packets = lanes.in_use ? direction_.sizes.samples * plan_.tiles.parts : 0;
    const int count = (packets - lanes.index + lanes.size - 1) >> plan_.share_lane_bits;
    const batch_norm::Transport transport(workspace_, state_.epoch);
    constexpr int kBatch = kMostPacketsInThread / (kOverPlanes ? 2 : 1);  // as registers allow
    double2 sums;
    while (!transport.sum<kBatch>(packets_of(index) + lanes.index, lanes.size, count,
                                  plan_.pooled.max_polls, sums)) {
    }
    sums = on_chip::add_across(sums, lanes.size);
    if (lanes.owns()) direction_.publish(index, sums);
  }

  __device__ void map(const Traverser& traverser, const Cache& cache) const {
    Constants own[kLanes];
    traverser.look_up(table<Constants>(), own);
    const Source result = direction_.result.from(first_element(sample_));
    with_activation<!Direction::kIsBackward>([&](Activation activation) {
      cache.second_pass(false, [&](const auto& access, const auto& loaded) {
        float values[kLanes];
        direction_.apply(activation, loaded.main, own, values);
        result.store(values, access.offset, access.mask, plan_.tiles.evict_result);
      });
    });
  }

  // After the map, which would otherwise wait for it.
  __device__ void keep_pooled() const {
    const int first = own_thread() * plan_.group_channels;
    if (first >= plan_.tiles.channels_in(tile_)) return;
    direction_.keep_pooled(channel(first).group, weighted()[first]);
  }

  const Direction& direction_;
  const OnChipPlan& plan_;
  const Workspace& workspace_;
  char* const shared_;
  BlockState& state_;
  const int number_;  // of the tile, over all samples
  const int own_part_, sample_, tile_;
  on_chip::CrossBlockSum</*MayHavePeers=*/false> cross_block_;
};

// Not inlined, or its loops would raise the fast path's register count.
template <typename Direction, typename Traverser>
__device__ __noinline__ void run_slow_path(const Direction& direction, const OnChipPlan& plan,
                                           const Workspace& workspace, char* shared,
                                           BlockState& state) {
  Worker<Direction, Traverser>(direction, plan, workspace, shared, state).run_slow_path();
}

template <typename Direction, typename Traverser, int ResidentBlocks>
__global__ void __launch_bounds__(kMaxThreads, ResidentBlocks)
    on_chip_kernel(const __grid_constant__ Direction direction,
                   const __grid_constant__ OnChipPlan plan,
                   const __grid_constant__ Workspace workspace) {
  extern __shared__ SharedLine on_chip_memory[];
  __shared__ BlockState state;
  char* const shared = reinterpret_cast<char*>(on_chip_memory);
  warm_up(direction, plan, workspace);
  if (Worker<Direction, Traverser>(direction, plan, workspace, shared, state).try_fast_path()) {
    return;
  }
  run_slow_path<Direction, Traverser>(direction, plan, workspace, shared, state);
}

template <typename Direction>
void run_on_chip(const Direction& direction, const OnChipPlan& plan, const Queue& queue) {
  constexpr int kLanes = kVectorLanes<typename Direction::Element>;
  constexpr int kColumnBlocks = resident_full_blocks(Traversal::kColumns);
  constexpr int kPlaneBlocks = resident_full_blocks(Traversal::kPlanes);
  const on_chip::Plan& tiles = plan.tiles;
  const auto kernel =
      tiles.traversal == Traversal::kColumns
          ? on_chip_kernel<Direction, on_chip::ColumnTraverser<kLanes>, kColumnBlocks>
      : tiles.shape.plane % kLanes == 0
          ? on_chip_kernel<Direction, on_chip::PlaneTraverser<kLanes, false, true>, kPlaneBlocks>
          : on_chip_kernel<Direction, on_chip::PlaneTraverser<kLanes, true, true>, kPlaneBlocks>;
  const int device = queue.limits.device;
  allow_shared_bytes(reinterpret_cast<const void*>(kernel), tiles.shared_bytes, device);
  const batch_norm::Lease lease = plan.uses_workspace() ? batch_norm::local_workspace(device, queue)
                                                        : batch_norm::Lease{{{}, 0, 1}};
  launch(kernel, plan.pooled.workers(), tiles.threads, tiles.shared_bytes, queue, direction, plan,
         lease.workspace);
}

}  // namespace syncnorm::kernels::group_norm
