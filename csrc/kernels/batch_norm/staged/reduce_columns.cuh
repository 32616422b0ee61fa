// Per-channel sums over a matrix whose columns each belong to one channel. See reduce.cuh.
#pragma once

#include "batch_norm/staged/columns.cuh"
#include "batch_norm/staged/counting.cuh"
#include "common/cluster.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"

namespace syncnorm::kernels::batch_norm {

// A block merges its threads' sums in float32 in groups of this many, and the groups in float64.
constexpr int kMergeGroup = 8;

// The block's dynamic shared memory. Threads that are side by side use adjacent entries.
template <typename Accumulator>
struct ColumnScratch {
  using Sums = decltype(std::declval<Accumulator>().totals(0.f));
  int groups;
  int gather_entries;  // in a cluster: an Mbarrier, then double2 [split][column]
  int group_entries;   // Sums [group][lane][threadIdx.x]
  int thread_entries;  // Accumulator [lane][threadIdx.y][threadIdx.x], then float [threadIdx.y]
  int bytes;

  __host__ __device__ explicit ColumnScratch(const Plan& plan)
      : groups((plan.teams + kMergeGroup - 1) / kMergeGroup),
        gather_entries(plan.cluster > 1 ? 1 + plan.cluster * plan.team * plan.lanes : 0),
        group_entries(plan.lanes * groups * plan.team),
        thread_entries(plan.lanes * plan.threads()),
        bytes(gather_entries * sizeof(double2) + group_entries * sizeof(Sums) +
              thread_entries * sizeof(Accumulator) + plan.teams * sizeof(float)) {}
};

// Gathers the sums of a cluster's blocks in its last one. Every thread makes each call but `send`.
class ClusterGather {
 public:
  __device__ ClusterGather(const Plan& plan, const ColumnTile& tile, double2* shared)
      : plan_(plan),
        tile_(tile),
        mbarrier_(*reinterpret_cast<Mbarrier*>(shared)),
        sums_(shared + 1) {}

  __device__ void init() const {
    if (thread_rank() == 0) {
      mbarrier_.init();
      mbarrier_.expect(plan_.cluster * tile_.columns * sizeof(double2));
    }
    cluster_arrive();
  }

  // After cluster_wait.
  __device__ void send(int column, double2 sums) const {
    float4 bits;
    memcpy(&bits, &sums, sizeof(bits));
    mbarrier_.send(plan_.cluster - 1, reinterpret_cast<float4*>(slot(tile_.split, column)), bits);
  }

  // `emit(column, sums)`, once a column of the cluster.
  template <typename Emit>
  __device__ void collect(Emit emit) const {
    if (tile_.split != plan_.cluster - 1 || thread_rank() >= tile_.columns) return;
    mbarrier_.await(0);
    for (int column = thread_rank(); column < tile_.columns; column += plan_.threads()) {
      double2 totals{};
      unrolled<kMaxCluster>([&](int split) {
        if (split < plan_.cluster) totals += *slot(split, column);
      });
      emit(column, totals);
    }
  }

 private:
  __device__ double2* slot(int split, int column) const {
    return sums_ + split * tile_.columns + column;
  }

  const Plan& plan_;
  const ColumnTile& tile_;
  Mbarrier& mbarrier_;
  double2* const sums_;
};

// Adds up a block's accumulators down each column, and calls `emit(column, sums)` once a column.
template <typename Accumulator, int Lanes, typename Emit>
__device__ void merge_columns(const Plan& plan, const ColumnTile& tile,
                              const Accumulator (&own)[Lanes], float own_count, double2* shared,
                              Emit emit) {
  const ColumnScratch<Accumulator> scratch(plan);
  using Sums = typename ColumnScratch<Accumulator>::Sums;
  auto* const group_sums = reinterpret_cast<Sums*>(shared + scratch.gather_entries);
  auto* const thread_sums = reinterpret_cast<Accumulator*>(group_sums + scratch.group_entries);
  auto* const counts = reinterpret_cast<float*>(thread_sums + scratch.thread_entries);

#pragma unroll
  for (int lane = 0; lane < Lanes; ++lane) {
    thread_sums[lane * plan.threads() + thread_rank()] = own[lane];
  }
  if (threadIdx.x == 0) counts[threadIdx.y] = own_count;
  __syncthreads();

  for (int task = threadIdx.y; task < Lanes * scratch.groups; task += plan.teams) {
    const int lane = task % Lanes;
    const int group = task / Lanes;
    Accumulator merged;
    float count = 0.f;
#pragma unroll
    for (int member = 0; member < kMergeGroup; ++member) {
      const int row = group * kMergeGroup + member;
      if (row < plan.teams) {
        const Accumulator sums = thread_sums[(lane * plan.teams + row) * plan.team + threadIdx.x];
        merged.absorb(count, sums, counts[row]);
        count += counts[row];
      }
    }
    group_sums[(group * Lanes + lane) * plan.team + threadIdx.x] = merged.totals(count);
  }
  __syncthreads();

  for (int lane = threadIdx.y; lane < Lanes; lane += plan.teams) {
    const int column = threadIdx.x * Lanes + lane;
    if (column >= tile.columns) break;
    Sums sums{};
#pragma unroll 4
    for (int group = 0; group < scratch.groups; ++group) {
      sums += group_sums[(group * Lanes + lane) * plan.team + threadIdx.x];
    }
    emit(column, sums);
  }
}

// `partials` is [channel][the channel's columns][split], or null to publish from here.
template <typename Pass, int Lanes>
__global__ void __launch_bounds__(kMaxColumnReductionThreads, kResidentColumnBlocks)
    reduce_columns_kernel(const __grid_constant__ Pass pass, const __grid_constant__ Plan plan,
                          Totals<Pass>* const partials) {
  using Accumulator = ColumnAccumulator<Pass>;
  __shared__ ColumnConstants<Pass, Lanes> shared_constants;

  extern __shared__ double2 column_scratch[];

  const bool clustered = !kMasked<Pass> && plan.cluster > 1;
  const auto [cluster, rank] = plan.by_splits.divide(blockIdx.x);
  const ColumnTile tile(plan, clustered ? rank * plan.tiles + cluster : blockIdx.x, Lanes,
                        kTakesSamples<Pass>);
  const ClusterGather gather(plan, tile, column_scratch);
  const int64_t step = plan.splits * plan.teams * plan.width;
  const int64_t start = tile.first_element(plan);
  const int64_t end = threadIdx.x * Lanes < tile.columns ? start + plan.covered : 0;
  int64_t offset = start + (int64_t{tile.split} * plan.teams + threadIdx.y) * plan.width +
                   tile.first_column + threadIdx.x * Lanes;

  typename Pass::template Loaded<Lanes> batch[Pass::kColumnBatch];
  PendingMask<Pass, Lanes> masks[Pass::kColumnBatch];
  int count = 0;
  const auto load_batch = [&] {
    const bool streamed = count < plan.streamed_steps;
#pragma unroll
    for (int i = 0; i < Pass::kColumnBatch; ++i) {
      if (offset + i * step >= end) break;
      batch[i] = pass.template load<Lanes>(offset + i * step, streamed);
      masks[i].load(pass, offset + i * step);
    }
  };

  launch_dependents();
  if (clustered) gather.init();
  warm_up(pass, plan);
  unrolled<Pass::kColumnBatch>(
      [&](int i) { pass.prefetch(offset + i * step, offset + i * step < end); });
  await_previous_kernel();
  load_batch();
  typename Pass::Constants constants[Lanes];
  shared_constants.share(pass, plan, tile, constants);

  Accumulator sums[Lanes];
  LaneMask seeded = 0;  // under a mask, each lane waits for its first term that counts
  const auto recentre = [&] { unrolled<Lanes>([&](int lane) { sums[lane].recentre(count); }); };
  // False at the end. No load may follow an unused vector, or ptxas has each wait for the last.
  const auto add_batch = [&] {
#pragma unroll
    for (int i = 0; i < Pass::kColumnBatch; ++i) {
      if (offset + i * step >= end) return false;
      typename Accumulator::Term terms[Lanes];
      const LaneMask counted = take_terms(pass, batch[i], masks[i], constants, offset + i * step,
                                          kAllLanes<Lanes>, terms);
      if (const LaneMask fresh = counted & ~seeded; kMasked<Pass> && fresh) {
        unrolled<Lanes>([&](int lane) {
          if (fresh >> lane & 1) sums[lane].seed(terms[lane]);
        });
        seeded |= fresh;
      }
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane) {
        if (!kMasked<Pass> && i == 0 && count == 0) sums[lane].seed(terms[lane]);
        sums[lane].add(terms[lane], counted >> lane & 1);
      }
      ++count;
    }
    return true;
  };
  while (add_batch()) {
    offset += Pass::kColumnBatch * step;
    load_batch();
    recentre();
  }
  if (count % Pass::kColumnBatch != 0) recentre();

  const auto publish = [&](int column, Totals<Pass> totals) {
    const int64_t channel = tile.first_channel(plan) + tile.first_column + column;
    pass.publish(plan.shape, channel, shared_constants.of(column), totals);
  };
  if (clustered) cluster_wait();
  merge_columns(plan, tile, sums, count, column_scratch, [&](int column, Totals<Pass> totals) {
    if constexpr (!kMasked<Pass>) {
      if (clustered) return gather.send(column, totals);
    }
    if (!partials) return publish(column, totals);
    const auto [fold, unfolded] = plan.by_row.divide(tile.first_column + column);
    const int64_t in_all_samples = tile.first_channel(plan) + unfolded;
    partials[(in_all_samples * plan.folds + fold) * plan.splits + tile.split] = totals;
  });
  if constexpr (!kMasked<Pass>) {
    if (clustered) gather.collect(publish);
  }
}

}  // namespace syncnorm::kernels::batch_norm
