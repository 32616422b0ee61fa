// A thread's vectors, in shared memory between the passes. Being private, they need no barrier.
//
// Both passes go in *rounds* of several steps. Few warps fit beside so much data, so other warps
// can't hide a load's latency, and the steps of a round wait for theirs together instead.
//
// The slots are a ring. Where there are more steps than slots, the last ones stay. The second pass
// runs backwards, and fills each slot that it has emptied with the step that L2 saw most recently.
#pragma once

#include "batch_norm/on_chip/plan.h"
#include "batch_norm/plane_cursors.cuh"
#include "common/signal.cuh"

namespace syncnorm::kernels::batch_norm::on_chip {

template <int Main>
struct Sources {
  const void* main[Main];
  const void* side;  // or null
};

template <typename T, int Main>
struct Vectors {
  Pack<T, kVectorLanes<T>> main[Main], side;
};

template <typename T, int Main, typename Traverser>
class SharedCache {
 public:
  __device__ SharedCache(const Plan& plan, const Traverser& traverser, const Sources<Main>& sources,
                         char* shared)
      : plan_(plan),
        traverser_(traverser),
        sources_(sources),
        own_(shared + own_thread() * kVectorBytes) {}

  // May come before the previous kernel has ended. Later rounds would only hold up the first.
  __device__ void prefetch_first_round() const { prefetch_round(0, 0); }

  __device__ void start_first_pass(bool with_side) const {
    unrolled<kRoundsAhead>([&](int i) { fetch_round({i * kRound, i * kRound}, with_side); });
  }

  // `visit(step, access, vectors)` returns true if it changed the first main vector. With
  // `prefetches`, the last rounds ask L2 for the first vectors of the block that will take this
  // one's place, so that DRAM has work during the cross-block reduction.
  template <typename Visit>
  __device__ void first_pass(bool with_side, bool prefetches, Visit visit) const {
    Round ahead{kRoundsAhead * kRound, kRoundsAhead * kRound};
#pragma unroll 1
    for (Round round{}; round.step < plan_.steps; round = after(round), ahead = after(ahead)) {
      fetch_round(ahead, with_side);
      if (prefetches && ahead.step >= plan_.steps) {
        prefetch_round((ahead.step - plan_.steps) & -kRound, plan_.to_successor);
      }
      await_copy_groups<kRoundsAhead>();
      take_round(round, with_side, [&](int i, const VectorAccess& access, auto& vectors) {
        if (!visit(round.step + i, access, vectors)) return;
        const uint32_t* const words = vectors.main[0].words;
        place(round.slot + i, 0) = {words[0], words[1], words[2], words[3]};
      });
    }
  }

  // `visit(access, vectors)`. Displaced steps come from `sources`, which must hold what the first
  // pass left of them, and have a side only if this pass needs one.
  template <typename Visit>
  __device__ void second_pass(const Sources<Main>& sources, Visit visit) const {
#pragma unroll 1
    for (Round round{plan_.last_round, plan_.last_slot}; round.step >= 0; round = before(round)) {
      if (Traverser::kMayOverflow) await_copy_groups<kRoundsAhead>();
      take_round(round, sources.side, [&](int, const VectorAccess& access, const auto& vectors) {
        visit(access, vectors);
      });
      if (!Traverser::kMayOverflow) continue;
      if (__builtin_expect(round.step >= plan_.slots, false)) {
        copy({round.step - plan_.slots, round.slot}, sources);
      }
      close_copy_group();
    }
  }

 private:
  static constexpr int kRound = kRoundVectors / Main;

  struct Round {
    int step, slot;  // its first
  };

  __device__ Round after(Round round) const {
    if (!Traverser::kMayOverflow) return {round.step + kRound, round.step + kRound};
    return {round.step + kRound, round.slot + kRound == plan_.slots ? 0 : round.slot + kRound};
  }
  __device__ Round before(Round round) const {
    if (!Traverser::kMayOverflow) return {round.step - kRound, round.step - kRound};
    return {round.step - kRound, (round.slot == 0 ? plan_.slots : round.slot) - kRound};
  }

  __device__ uint4& place(int slot, int tensor) const {
    return *reinterpret_cast<uint4*>(own_ + slot * plan_.step_bytes + tensor * plan_.tensor_bytes);
  }

  // `visit(target, source, wanted)`
  template <typename Visit>
  __device__ void for_sources(Round round, const Sources<Main>& sources, Visit visit) const {
    VectorAccess accesses[kRound];
    unrolled<kRound>([&](int i) { accesses[i] = traverser_.at(round.step + i); });
    const auto visit_tensor = [&](int tensor, const void* source) {
      unrolled<kRound>([&](int i) {
        visit(&place(round.slot + i, tensor), static_cast<const T*>(source) + accesses[i].offset,
              accesses[i].wanted);
      });
    };
    unrolled<Main>([&](int tensor) { visit_tensor(tensor, sources.main[tensor]); });
    if (sources.side) visit_tensor(Main, sources.side);
  }

  __device__ void copy(Round round, const Sources<Main>& sources) const {
    for_sources(round, sources, [](uint4* target, const T* source, bool wanted) {
      if (wanted) start_copy<kVectorBytes>(target, source);
    });
  }

  __device__ void fetch_round(Round round, bool with_side) const {
    if (Traverser::kMayOverflow &&
        __builtin_expect(round.step + plan_.slots <= plan_.last_round, 0)) {
      Sources<Main> needed = sources_;
      if (!with_side) needed.side = nullptr;
      copy(round, needed);
    } else if (round.step < plan_.steps) {
      for_sources(round, sources_, [](uint4* target, const T* source, bool wanted) {
        start_last_copy(target, source, wanted);
      });
    }
    close_copy_group();
  }

  __device__ void prefetch_round(int step, uint32_t distance) const {
    for_sources({step, 0}, sources_, [&](uint4*, const T* source, bool wanted) {
      prefetch_to_l2(source + distance, wanted);
    });
  }

  // `visit(step within the round, access, vectors)`
  template <typename Visit>
  __device__ void take_round(Round round, bool with_side, Visit visit) const {
    Vectors<T, Main> vectors[kRound];
    unrolled<kRound>([&](int i) {
      // Reading the last slot again is cheaper than a condition.
      const auto read = [&, slot = min(round.slot + i, plan_.slots - 1)](int tensor) {
        const uint4 words = place(slot, tensor);
        return Pack<T, kVectorLanes<T>>{{words.x, words.y, words.z, words.w}};
      };
      unrolled<Main>([&](int tensor) { vectors[i].main[tensor] = read(tensor); });
      if (with_side) vectors[i].side = read(Main);
    });
    unrolled<kRound>([&](int i) {
      const VectorAccess access = traverser_.at(round.step + i);
      if (access.wanted) visit(i, access, vectors[i]);
    });
  }

  const Plan& plan_;
  const Traverser& traverser_;
  const Sources<Main> sources_;
  char* const own_;
};

}  // namespace syncnorm::kernels::batch_norm::on_chip
