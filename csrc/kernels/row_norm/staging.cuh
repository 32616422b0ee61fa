// What the backward kernel keeps in shared memory: the rows in flight, and the parameters.
#pragma once

#include "common/launch.cuh"
#include "row_norm/share.cuh"

namespace syncnorm::kernels::row_norm {

template <Format F>
using BackwardShare = Share<F, backward_chunks(F)>;

// One stage of the ring: a row of each array. A thread reads back only what it copied in itself,
// so the ring needs no barrier.
//
// Here and in the tables each warp has a region of its own, so that all of a thread's places lie at
// constant offsets from one address. More addresses would be spilled from the registers.
template <Format F>
class Stage {
 public:
  using Columns = BackwardShare<F>;
  static constexpr int kLanes = Columns::kLanes, kChunks = Columns::kChunks;

  __device__ Stage(const Plan& plan, char* shared, int stage) {
    const unsigned rank = thread_rank(), lane = rank % kWarpSize;
    char* const region = shared + plan.ring_offset + stage * plan.stage_bytes +
                         (rank - lane) * plan.thread_stage_bytes;
    statistics_ = reinterpret_cast<float2*>(region) + lane;
    slots_ = reinterpret_cast<Slot*>(region + kWarpSize * sizeof(float2)) + lane;
  }

  __device__ void fetch(int stream, const Rows& array, const Columns& share) const {
    if constexpr (kLanes == 1) {  // an asynchronous copy takes at least four bytes
      typename Columns::Loaded loaded;
      share.load(array, loaded);
      unrolled<kChunks>([&](int chunk) { slot(stream, chunk) = loaded[chunk].words[0]; });
    } else {
      with_row_type<F>(array.dtype, [&](auto element) {
        const auto* const source = share.template start<decltype(element)>(array);
        unrolled<kChunks>([&](int chunk) {
          start_copy<kLanes * sizeof(element)>(&slot(stream, chunk), source + share.offset(chunk),
                                               share.has(chunk));
        });
      });
    }
  }

  __device__ void fetch_statistics(const float* statistics, bool centred, int64_t row) const {
    start_copy<sizeof(float2)>(statistics_, statistics + 2 * row, centred);
    start_copy<sizeof(float)>(&statistics_->y, statistics + row, !centred);
  }

  // The mean and the inverse deviation.
  __device__ float2 statistics(bool centred) const {
    const float2 both = *statistics_;
    return {centred ? both.x : 0.f, both.y};
  }

  __device__ void read(int stream, DType dtype, int chunk, float (&values)[kLanes]) const {
    const Slot stored = slot(stream, chunk);
    Chunk<kLanes> loaded;
    memcpy(loaded.words, &stored, sizeof(stored));
    with_row_type<F>(dtype, [&](auto element) {
      unrolled<kLanes>([&](int l) { values[l] = loaded.template get<decltype(element)>(l); });
    });
  }

 private:
  using Slot = std::conditional_t<kLanes == 1, uint32_t, uint4>;

  __device__ Slot& slot(int stream, int chunk) const {
    return slots_[(stream * kChunks + chunk) * kWarpSize];
  }

  float2* statistics_;
  Slot* slots_;
};

// Waits until the oldest of `stages` stages in flight, at least two, has arrived.
__device__ inline void await_oldest_stage(int stages) {
  static_assert(kMaxStages == 4);
  if (stages == 2) await_copy_groups<1>();
  if (stages == 3) await_copy_groups<2>();
  await_copy_groups<3>();
}

// A parameter's values for the block's slice, in float32.
template <Format F>
class Table {
 public:
  static constexpr int kLanes = kLanesOf<F>, kChunks = BackwardShare<F>::kChunks;

  __device__ Table(const Plan& plan, char* shared, int table) {
    const unsigned warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    entries_ = reinterpret_cast<Entry*>(shared + plan.tables_offset) +
               (warp * plan.tables + table) * kChunks * kEntriesInChunk * kWarpSize + lane;
  }

  using Loaded = typename BackwardShare<F>::Loaded;

  // Issues the loads, and uses none of them.
  __device__ static void load(const ChannelVector& vector, const BackwardShare<F>& share,
                              Loaded& loaded) {
    if (!vector.data) return;
    with_any_type(vector.dtype, [&](auto element) {
      unrolled<kChunks>(
          [&](int c) { loaded[c] = share.template read<decltype(element)>(vector, c); });
    });
  }

  __device__ void fill(const ChannelVector& vector, const Loaded& loaded, float offset,
                       float if_absent) const {
    float values[kChunks][kLanes];
    with_any_type(vector.dtype, [&](auto element) {
      BackwardShare<F>::for_each_register([&](int c, int l) {
        const float value = loaded[c].template get<decltype(element)>(l) + offset;
        values[c][l] = vector.data ? value : if_absent;
      });
    });
    write(values);
  }

  __device__ void write(const float (&values)[kChunks][kLanes]) const {
    unrolled<kChunks * kEntriesInChunk>([&](int i) {
      Entry entry;
      memcpy(&entry, &values[i / kEntriesInChunk][i % kEntriesInChunk * 4], sizeof(entry));
      entries_[i * kWarpSize] = entry;
    });
  }

  __device__ void read(int chunk, float (&values)[kLanes]) const {
    unrolled<kEntriesInChunk>([&](int i) {
      const Entry entry = entries_[(chunk * kEntriesInChunk + i) * kWarpSize];
      memcpy(&values[i * 4], &entry, sizeof(entry));
    });
  }

 private:
  using Entry = std::conditional_t<kLanes == 1, float, float4>;
  static constexpr int kEntriesInChunk = (kLanes + 3) / 4;

  Entry* entries_;
};

}  // namespace syncnorm::kernels::row_norm
