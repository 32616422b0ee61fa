// Both passes in one launch. The traverser, the shared-memory cache and the cross-block reduction
// move the data; a Direction has `tag` and `mismatch_flag`, and says what to compute:
//
//   Element, Accumulator, kMain, Constants
//   Parameters, parameters(shape, index, leads)   what a channel's owner loads, and doesn't await
//   Channel, channel(parameters)         what the first pass needs of a channel; may be empty
//   is_fused(), sources(), side_in_first_pass(), side_in_second_pass()
//   terms<Fused>(vectors, channels, access, out)   each lane's term; true if it changed main[0]
//   scaled(channel, sums)                sums of terms, as those of the message
//   publish(index, channel, sums)        with this rank's sums
//   constants(channel, parameters, means), apply<Fused>(vectors, constants), result()
//   conclude(shape, index, parameters, means)   in a group's leading block; returns a Proposal
//   tracks(), commit(finalizer, ready)
//
// A block runs its instructions once and with few warps, at several cycles each. So what counts is
// how many lie between the last load and the first store.
#pragma once

#include <type_traits>

#include "batch_norm/message.cuh"
#include "batch_norm/on_chip/finalizer.cuh"
#include "batch_norm/on_chip/shared_cache.cuh"
#include "batch_norm/on_chip/traversals.cuh"
#include "common/launch.cuh"

namespace syncnorm::kernels::batch_norm::on_chip {

// What a launch needs: to know its epoch, and a finalizer block after the workers.
struct Needs {
  bool epoch;
  bool finalizer;
};

// A block's work on one part of a group.
template <typename Direction, typename Traverser>
class Worker {
  using Element = typename Direction::Element;
  using Channel = typename Direction::Channel;
  using Parameters = typename Direction::Parameters;
  using Constants = typename Direction::Constants;
  using Accumulator = typename Direction::Accumulator;
  using Cache = SharedCache<Array<Element>, Direction::kMain, Traverser>;
  static constexpr int kLanes = Traverser::kLanes;
  static constexpr bool kSharesChannels = !std::is_empty_v<Channel>;
  static_assert(sizeof(Channel) + sizeof(Constants) <= kTableEntryBytes);

 public:
  __device__ Worker(const Direction& direction, const Plan& plan, const Workspace& workspace,
                    Needs needs, char* shared, BlockState& state, int block, bool is_finalizer)
      : direction_(direction),
        plan_(plan),
        workspace_(workspace),
        needs_(needs),
        shared_(shared),
        state_(state),
        group_(plan.by_parts.divide(block).quotient),
        own_part_(block - group_ * plan.parts),
        is_finalizer_(is_finalizer),
        cross_block_(plan, workspace, state, group_, own_part_, is_finalizer) {}

  // False if the cross-block reduction has stalled.
  __device__ bool try_fast_path() { return work_on<false>(own_part_, needs_.epoch) == kDone; }

  // Starts afresh, and waits or steals parts until done. The block's state must hold the epoch.
  __device__ void run_slow_path() {
    for (int part = own_part_;;) {
      const int outcome = work_on<true>(part, false);
      if (outcome == kFallBack || (outcome == kDone && part == own_part_)) return;
      // A stolen part has overwritten this block's own in the cache, so that is read again.
      part = outcome == kDone ? own_part_ : outcome;
    }
  }

 private:
  // Returns the cross-block reduction's outcome. Only the block's own part is mapped.
  template <bool SlowPath>
  __device__ int work_on(int part, bool must_arrive) {
    const Traverser traverser(plan_, group_, part);
    const Cache cache(plan_, traverser, direction_.sources(), shared_);
    if (!SlowPath) cache.prefetch_first_round();
    await_previous_kernel();
    const Parameters parameters = start(cache, must_arrive);
    const auto* const items = sum(traverser, cache);

    const LaneGroup lanes(plan_.lane_bits, cross_block_.channels());
    ChannelMeans means{};
    TagSums tags{};
    const int outcome = cross_block_.template reduce<SlowPath>(
        lanes, part, add_up(lanes, items), direction_.tag,
        [&](int index, double2 sums) {
          direction_.publish(cross_block_.first_channel() + index, channel(index), sums);
        },
        [&](double2 sums, const HeaderSums& headers) {
          means = means_of(sums, headers.count), tags = headers.tags;
          constants()[spread<kLanes>(lanes.channel)] =
              direction_.constants(channel(lanes.channel), parameters, means);
        });
    if (outcome == kDone && part == own_part_) {
      if (!is_finalizer_) launch_dependents();
      if (own_part_ == 0 && lanes.owns()) conclude(lanes.channel, parameters, means, tags);
      map(traverser, cache);
    }
    return outcome;
  }

  __device__ Constants* constants() const {
    return reinterpret_cast<Constants*>(shared_ + plan_.table_offset);
  }
  __device__ Channel* channels() const {
    return reinterpret_cast<Channel*>(constants() + spread<kLanes>(plan_.group_channels));
  }
  __device__ Channel channel(int index) const {
    return kSharesChannels ? channels()[spread<kLanes>(index)] : Channel{};
  }

  // The small loads go first, or they would wait behind all the vectors of the multiprocessor.
  __device__ Parameters start(const Cache& cache, bool must_arrive) const {
    const bool arrives = must_arrive && own_thread() == plan_.threads - 1;
    const Epoch arrivals = arrives ? Transport::arrive(workspace_) : 0;
    const LaneGroup lanes(plan_.lane_bits, cross_block_.channels());
    const int index = cross_block_.first_channel() + lanes.channel;
    Parameters parameters{};
    if (lanes.owns()) parameters = direction_.parameters(plan_.shape, index, own_part_ == 0);
    cache.start_first_pass();
    if constexpr (kSharesChannels) {
      if (lanes.owns()) channels()[spread<kLanes>(lanes.channel)] = direction_.channel(parameters);
    }
    if (arrives) {
      state_.epoch = Transport::epoch_from(arrivals);
      cross_block_.claim_own_part();
    }
    if (kSharesChannels) __syncthreads();
    return parameters;
  }

  // Each pass is compiled twice, so that a plain layer's loop has no branch for the options.
  template <typename Pass>
  __device__ void with_fusion(Pass pass) const {
    direction_.is_fused() ? pass(std::true_type{}) : pass(std::false_type{});
  }

  __device__ const auto* sum(const Traverser& traverser, const Cache& cache) const {
    typename Traverser::template Sums<Accumulator> sums;
    const auto pass = [&](auto fused) {
      Channel own[kLanes];
      if constexpr (kSharesChannels) traverser.look_up(channels(), own);
      cache.first_pass(decltype(fused)::value && direction_.side_in_first_pass(),
                       group_ < plan_.prefetching_groups, plan_.to_successor,
                       [&](int step, const VectorAccess& access, auto& vectors) {
                         typename Accumulator::Term terms[kLanes];
                         const bool changed = direction_.template terms<decltype(fused)::value>(
                             vectors, own, access, terms);
                         sums.add(step, terms, access.mask);
                         return changed;
                       });
    };
    kSharesChannels ? with_fusion(pass) : pass(std::false_type{});
    return sums.merge(traverser, shared_ + plan_.scratch_offset);
  }

  // Returns the block's sums for a channel to the thread that owns it.
  template <typename Item>
  __device__ double2 add_up(const LaneGroup& lanes, const Item* items) const {
    if (!lanes.warp_in_use) return {};
    const int channel_index = lanes.in_use ? lanes.channel : 0;
    items += spread<kLanes>(channel_index, plan_.merge_items);
    return direction_.scaled(channel(channel_index), lanes.add_up(items, plan_.merge_items));
  }

  __device__ void conclude(int index, const Parameters& parameters, const ChannelMeans& means,
                           const TagSums& tags) const {
    const int in_tensor = cross_block_.first_channel() + index;
    if (in_tensor == 0 && workspace_.ranks > 1)
      report_mismatch(tags, direction_.tag, direction_.mismatch_flag);
    Proposal proposal = direction_.conclude(plan_.shape, in_tensor, parameters, means);
    proposal.valid &= tags_agree(tags);
    if (needs_.finalizer) propose(workspace_, {workspace_, state_.epoch}, in_tensor, proposal);
  }

  __device__ void map(const Traverser& traverser, const Cache& cache) const {
    with_fusion([&](auto fused) {
      Constants own[kLanes];
      traverser.look_up(constants(), own);
      cache.second_pass(decltype(fused)::value && direction_.side_in_second_pass(),
                        [&](const VectorAccess& access, const auto& vectors) {
                          store(direction_.template apply<decltype(fused)::value>(vectors, own),
                                access);
                        });
    });
  }

  __device__ void store(const Pack<Element, kLanes>& pack, const VectorAccess& access) const {
    Element* const target = static_cast<Element*>(direction_.result()) + access.offset;
    if (access.mask != kAllLanes<kLanes>) return store_lanes(pack, target, access.mask);
    store_vector(pack.words, target, plan_.evict_result);
  }

  const Direction& direction_;
  const Plan& plan_;
  const Workspace& workspace_;
  const Needs needs_;
  char* const shared_;
  BlockState& state_;
  const int group_, own_part_;
  const bool is_finalizer_;
  CrossBlockSum</*MayHavePeers=*/true> cross_block_;
};

// Not inlined, or its loops would raise the fast path's register count.
template <typename Direction, typename Traverser>
__device__ __noinline__ void run_slow_path(const Direction& direction, const Plan& plan,
                                           const Workspace& workspace, Needs needs, char* shared,
                                           BlockState& state) {
  const bool is_finalizer = blockIdx.x == plan.workers();
  const int first = is_finalizer ? 0 : blockIdx.x, end = is_finalizer ? plan.workers() : first + 1;
  for (int block = first; block < end; ++block) {
    Worker<Direction, Traverser>(direction, plan, workspace, needs, shared, state, block,
                                 is_finalizer)
        .run_slow_path();
    __syncthreads();
  }
  Finalizer finalizer(plan, workspace, state.epoch);
  if (is_finalizer) direction.commit(finalizer, finalizer.poll());
}

template <typename Direction, typename Traverser>
__global__ void __launch_bounds__(kResidentThreads, 1)
    on_chip_kernel(const __grid_constant__ Direction direction, const __grid_constant__ Plan plan,
                   const __grid_constant__ Workspace workspace, const Needs needs) {
  extern __shared__ SharedLine on_chip_memory[];
  __shared__ BlockState state;
  char* const shared = reinterpret_cast<char*>(on_chip_memory);
  // With peers, the next kernel must wait: its blocks would take the room that a fallback frees.
  if (workspace.ranks == 1) launch_dependents();
  warm_up(direction, plan, workspace);

  if (__builtin_expect(blockIdx.x < plan.workers(), true)) {
    Worker<Direction, Traverser> worker(direction, plan, workspace, needs, shared, state,
                                        blockIdx.x, false);
    if (worker.try_fast_path()) return;
  } else {
    await_previous_kernel();
    if (own_thread() == 0) state.epoch = Transport::epoch_from(Transport::arrive(workspace));
    __syncthreads();
    Finalizer finalizer(plan, workspace, state.epoch);
    if (finalizer.await_workers([&](bool ready) { direction.commit(finalizer, ready); })) return;
  }
  run_slow_path<Direction, Traverser>(direction, plan, workspace, needs, shared, state);
}

template <typename Direction>
void load_direction() {
  constexpr int kLanes = kVectorLanes<typename Direction::Element>;
  load_kernels(on_chip_kernel<Direction, ColumnTraverser<kLanes>>,
               on_chip_kernel<Direction, PlaneTraverser<kLanes, false>>,
               on_chip_kernel<Direction, PlaneTraverser<kLanes, true>>);
}

template <typename Direction>
void run(const Direction& direction, const Plan& plan, const Workspace& workspace,
         const Queue& queue) {
  constexpr int kLanes = kVectorLanes<typename Direction::Element>;
  const auto kernel =
      plan.traversal == Traversal::kColumns ? on_chip_kernel<Direction, ColumnTraverser<kLanes>>
      : plan.shape.plane % kLanes == 0 ? on_chip_kernel<Direction, PlaneTraverser<kLanes, false>>
                                       : on_chip_kernel<Direction, PlaneTraverser<kLanes, true>>;
  const bool has_finalizer = workspace.ranks > 1 || direction.tracks();
  allow_shared_bytes(reinterpret_cast<const void*>(kernel), plan.shared_bytes, queue.limits.device);
  launch(kernel, plan.workers() + has_finalizer, plan.threads, plan.shared_bytes, queue, direction,
         plan, workspace, Needs{has_finalizer || plan.parts > 1, has_finalizer});
}

}  // namespace syncnorm::kernels::batch_norm::on_chip
