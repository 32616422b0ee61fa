// Both passes in one launch. The walks, the stash and the meeting own the memory traffic; a
// Direction has `tag` and `mismatch_flag`, and says what to compute:
//
//   Element, Accumulator, kMain, Constants
//   Parameters, parameters(shape, index, leads)   what a channel's owner loads, and doesn't await
//   Channel, channel(parameters)         what the first pass needs of a channel; may be empty
//   is_fused(), sources(), side_in_first_pass(), second_sources<Fused>()
//   terms<Fused>(vectors, channels, access, out)   each lane's term; true if it changed main[0]
//   scaled(channel, sums)                sums of terms, as those of the message
//   report(index, channel, sums)         with this rank's sums
//   constants(channel, parameters, means), apply<Fused>(vectors, constants), result()
//   conclude(shape, index, parameters, means)   in a group's leading block; returns a Proposal
//   tracks(), commit(clerk, ready)
//
// A block runs its instructions once and with few warps, at several cycles each. So what counts is
// how many lie between the last load and the first store.
#pragma once

#include <type_traits>

#include "batch_norm/message.cuh"
#include "batch_norm/on_chip/clerk.cuh"
#include "batch_norm/on_chip/stash.cuh"
#include "batch_norm/on_chip/walks.cuh"
#include "common/launch.cuh"

namespace syncnorm::kernels::batch_norm::on_chip {

// What a launch needs of its workspace.
struct Staff {
  bool numbered;
  bool has_clerk;
};

// A block's work on one part of a group.
template <typename Direction, typename Path>
class Worker {
  using Element = typename Direction::Element;
  using Channel = typename Direction::Channel;
  using Parameters = typename Direction::Parameters;
  using Constants = typename Direction::Constants;
  using Accumulator = typename Direction::Accumulator;
  using OwnStash = Stash<Element, Direction::kMain, Path>;
  static constexpr int kLanes = Path::kLanes;
  static constexpr bool kSharesChannels = !std::is_empty_v<Channel>;
  static_assert(sizeof(Channel) + sizeof(Constants) <= kTableEntryBytes);

 public:
  __device__ Worker(const Direction& direction, const Plan& plan, const Workspace& workspace,
                    Staff staff, char* shared, Board& board, int block, bool is_clerk)
      : direction_(direction),
        plan_(plan),
        workspace_(workspace),
        staff_(staff),
        shared_(shared),
        board_(board),
        group_(plan.by_parts.divide(block).quotient),
        own_part_(block - group_ * plan.parts),
        is_clerk_(is_clerk),
        meeting_(plan, workspace, board, group_, own_part_, is_clerk) {}

  // False if the meeting has stalled.
  __device__ bool try_to_finish() {
    return work_on<false>(own_part_, staff_.numbered) == Meeting::kOver;
  }

  // Starts afresh, and does whatever it takes. The board must have the launch's number.
  __device__ void persist() {
    for (int part = own_part_;;) {
      const int outcome = work_on<true>(part, false);
      if (outcome == Meeting::kLeave || (outcome == Meeting::kOver && part == own_part_)) return;
      // Helping has displaced this block's own part, so that is read again afterwards.
      part = outcome == Meeting::kOver ? own_part_ : outcome;
    }
  }

 private:
  // Returns the meeting's outcome. Only the block's own part is mapped.
  template <bool Persists>
  __device__ int work_on(int part, bool must_arrive) {
    const Path walk(plan_, group_, part);
    const OwnStash stash(plan_, walk, direction_.sources(), shared_);
    if (!Persists) stash.prefetch_first_round();
    await_previous_kernel();
    const Parameters parameters = start(stash, must_arrive);
    const auto* const items = sum(walk, stash);

    const Desk desk(plan_, meeting_.channels());
    ChannelMeans means{};
    TagSums tags{};
    const int outcome = meeting_.template wait<Persists>(
        desk, part, add_up(desk, items), direction_.tag,
        [&](int index, double2 sums) {
          direction_.report(meeting_.first_channel() + index, channel(index), sums);
        },
        [&](double2 sums, const Roll& roll) {
          means = means_of(sums, roll.count), tags = roll.tags;
          constants()[spread<kLanes>(desk.channel)] =
              direction_.constants(channel(desk.channel), parameters, means);
        });
    if (outcome == Meeting::kOver && part == own_part_) {
      if (!is_clerk_) admit_next_kernel();
      if (own_part_ == 0 && desk.owns()) conclude(desk.channel, parameters, means, tags);
      map(walk, stash);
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
  __device__ Parameters start(const OwnStash& stash, bool must_arrive) const {
    const bool arrives = must_arrive && own_thread() == plan_.threads - 1;
    const Mail::Number arrivals = arrives ? Mail::arrive(workspace_) : 0;
    const Desk desk(plan_, meeting_.channels());
    const int index = meeting_.first_channel() + desk.channel;
    Parameters parameters{};
    if (desk.owns()) parameters = direction_.parameters(plan_.shape, index, own_part_ == 0);
    stash.start_first_pass(direction_.side_in_first_pass());
    if constexpr (kSharesChannels) {
      if (desk.owns()) channels()[spread<kLanes>(desk.channel)] = direction_.channel(parameters);
    }
    if (arrives) {
      board_.number = Mail::number_from(arrivals);
      meeting_.claim_own_part();
    }
    if (kSharesChannels) __syncthreads();
    return parameters;
  }

  // Each pass is compiled twice, so that a plain layer's loop has no branch for the options.
  template <typename Pass>
  __device__ void with_fusion(Pass pass) const {
    direction_.is_fused() ? pass(std::true_type{}) : pass(std::false_type{});
  }

  __device__ const auto* sum(const Path& walk, const OwnStash& stash) const {
    typename Path::template Sums<Accumulator> sums;
    const auto pass = [&](auto fused) {
      Channel own[kLanes];
      if constexpr (kSharesChannels) walk.look_up(channels(), own);
      stash.first_pass(decltype(fused)::value && direction_.side_in_first_pass(),
                       group_ < plan_.prefetching_groups,
                       [&](int step, const VectorAccess& access, auto& vectors) {
                         typename Accumulator::Term terms[kLanes];
                         const bool changed = direction_.template terms<decltype(fused)::value>(
                             vectors, own, access, terms);
                         sums.add(step, terms, access.mask);
                         return changed;
                       });
    };
    kSharesChannels ? with_fusion(pass) : pass(std::false_type{});
    return sums.merge(walk, shared_ + plan_.scratch_offset);
  }

  // The block's sums, for the owners.
  template <typename Item>
  __device__ double2 add_up(const Desk& desk, const Item* items) const {
    if (!desk.warp_in_use) return {};
    const int channel_index = desk.in_use ? desk.channel : 0;
    items += spread<kLanes>(channel_index, plan_.merge_items);
    double2 total{};
#pragma unroll 1
    for (int first = desk.lane; first < plan_.merge_items; first += kPacketBatch * desk.lanes) {
      Item batch[kPacketBatch] = {};
      unrolled<kPacketBatch>([&](int i) {
        if (first + i * desk.lanes < plan_.merge_items) batch[i] = items[first + i * desk.lanes];
      });
      for (const Item& item : batch) total += double2{item.x, item.y};
    }
    return direction_.scaled(channel(channel_index), add_across(total, desk.lanes));
  }

  __device__ void conclude(int index, const Parameters& parameters, const ChannelMeans& means,
                           const TagSums& tags) const {
    const int in_tensor = meeting_.first_channel() + index;
    if (in_tensor == 0 && workspace_.ranks > 1)
      report_mismatch(tags, direction_.tag, direction_.mismatch_flag);
    Proposal proposal = direction_.conclude(plan_.shape, in_tensor, parameters, means);
    proposal.sound &= tags_agree(tags);
    if (staff_.has_clerk) propose(workspace_, Mail(workspace_, board_.number), in_tensor, proposal);
  }

  __device__ void map(const Path& walk, const OwnStash& stash) const {
    with_fusion([&](auto fused) {
      Constants own[kLanes];
      walk.look_up(constants(), own);
      stash.second_pass(direction_.template second_sources<decltype(fused)::value>(),
                        [&](const VectorAccess& access, const auto& vectors) {
                          store(direction_.template apply<decltype(fused)::value>(vectors, own),
                                access);
                        });
    });
  }

  __device__ void store(const Pack<Element, kLanes>& pack, const VectorAccess& access) const {
    Element* const target = static_cast<Element*>(direction_.result()) + access.offset;
    if (access.mask != kAllLanes<kLanes>) return store_lanes(pack, target, access.mask);
    store_vector(pack.words, target, plan_.result_passes);
  }

  const Direction& direction_;
  const Plan& plan_;
  const Workspace& workspace_;
  const Staff staff_;
  char* const shared_;
  Board& board_;
  const int group_, own_part_;
  const bool is_clerk_;
  Meeting meeting_;
};

// Apart from the kernel, whose registers its loops would otherwise claim.
template <typename Direction, typename Path>
__device__ __noinline__ void persist(const Direction& direction, const Plan& plan,
                                     const Workspace& workspace, Staff staff, char* shared,
                                     Board& board) {
  const bool is_clerk = blockIdx.x == plan.workers();
  const int first = is_clerk ? 0 : blockIdx.x, end = is_clerk ? plan.workers() : first + 1;
  for (int block = first; block < end; ++block) {
    Worker<Direction, Path>(direction, plan, workspace, staff, shared, board, block, is_clerk)
        .persist();
    __syncthreads();
  }
  Clerk clerk(plan, workspace, board.number);
  if (is_clerk) direction.commit(clerk, clerk.look());
}

template <typename Direction, typename Path>
__global__ void __launch_bounds__(kResidentThreads, 1)
    on_chip_kernel(const __grid_constant__ Direction direction, const __grid_constant__ Plan plan,
                   const __grid_constant__ Workspace workspace, const Staff staff) {
  extern __shared__ uint4 on_chip_memory[];
  __shared__ Board board;
  char* const shared = reinterpret_cast<char*>(on_chip_memory);
  // The next kernel's blocks would take the room that leaving makes, so with peers they wait.
  if (workspace.ranks == 1) admit_next_kernel();
  warm_up(direction, plan, workspace);

  if (__builtin_expect(blockIdx.x < plan.workers(), true)) {
    Worker<Direction, Path> worker(direction, plan, workspace, staff, shared, board, blockIdx.x,
                                   false);
    if (worker.try_to_finish()) return;
  } else {
    await_previous_kernel();
    if (own_thread() == 0) board.number = Mail::number_from(Mail::arrive(workspace));
    __syncthreads();
    Clerk clerk(plan, workspace, board.number);
    if (clerk.await_workers([&](bool ready) { direction.commit(clerk, ready); })) return;
  }
  persist<Direction, Path>(direction, plan, workspace, staff, shared, board);
}

template <typename Direction>
void run(const Direction& direction, const Plan& plan, const Workspace& workspace,
         const Queue& queue) {
  constexpr int kLanes = kVectorLanes<typename Direction::Element>;
  const auto kernel =
      plan.traversal == Traversal::kColumns ? on_chip_kernel<Direction, ColumnWalk<kLanes>>
      : plan.shape.plane % kLanes == 0      ? on_chip_kernel<Direction, PlaneWalk<kLanes, false>>
                                            : on_chip_kernel<Direction, PlaneWalk<kLanes, true>>;
  const bool has_clerk = workspace.ranks > 1 || direction.tracks();
  allow_shared_bytes(reinterpret_cast<const void*>(kernel), plan.shared_bytes);
  launch(kernel, plan.workers() + has_clerk, plan.threads, plan.shared_bytes, queue, direction,
         plan, workspace, Staff{has_clerk || plan.parts > 1, has_clerk});
}

}  // namespace syncnorm::kernels::batch_norm::on_chip
