// A thread's vectors, in shared memory between the passes. Being private, they need no barrier.
//
// Both passes go in *rounds* of several steps. Few warps fit beside so much data, so other warps
// can't hide a load's latency, and the steps of a round wait for theirs together instead.
#pragma once

#include "batch_norm/on_chip/plan.h"
#include "batch_norm/plane_cursors.cuh"
#include "common/array.cuh"
#include "common/signal.cuh"

namespace syncnorm::kernels::batch_norm::on_chip {

// Each is an Array or an AnyArray.
template <typename Source, int Main>
struct Sources {
  Source main[Main];
  Source side;  // its data may be null
};

template <typename T, int Main>
struct Vectors {
  Pack<T, kVectorLanes<T>> main[Main], side;
};

template <typename Source, int Main, typename Traverser>
class SharedCache {
  using T = typename Source::Element;

 public:
  __device__ SharedCache(const Plan& plan, const Traverser& traverser,
                         const Sources<Source, Main>& sources, char* shared)
      : plan_(plan),
        traverser_(traverser),
        sources_(sources),
        own_(shared + own_thread() * kVectorBytes) {}

  // May come before the previous kernel has ended. Later rounds would only hold up the first.
  __device__ void prefetch_first_round() const { prefetch_round(0, 0); }

  __device__ void start_first_pass() const {
    unrolled<kRoundsAhead>([&](int i) { fetch_round(i * kRound); });
  }

  // `visit(step, access, vectors)` returns true if it changed the first main vector. With
  // `prefetches`, the last rounds ask L2 for the first vectors of the block that will take this
  // one's place, `to_successor` elements on, so that DRAM has work during the cross-block
  // reduction.
  template <typename Visit>
  __device__ void first_pass(bool with_side, bool prefetches, uint32_t to_successor,
                             Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < plan_.steps; first += kRound) {
      const int ahead = first + kRoundsAhead * kRound;
      fetch_round(ahead);
      if (prefetches && ahead >= plan_.steps) {
        prefetch_round((ahead - plan_.steps) & -kRound, to_successor);
      }
      await_copy_groups<kRoundsAhead>();
      take_round(first, with_side, [&](int step, const VectorAccess& access, auto& vectors) {
        if (!visit(step, access, vectors)) return;
        const uint32_t* const words = vectors.main[0].words;
        place(step, 0) = {words[0], words[1], words[2], words[3]};
      });
    }
  }

  // `visit(access, vectors)`
  template <typename Visit>
  __device__ void second_pass(bool with_side, Visit visit) const {
#pragma unroll 1
    for (int first = (plan_.steps - 1) & -kRound; first >= 0; first -= kRound) {
      take_round(first, with_side, [&](int, const VectorAccess& access, const auto& vectors) {
        visit(access, vectors);
      });
    }
  }

 private:
  static constexpr int kRound = kRoundVectors / Main;

  __device__ uint4& place(int step, int tensor) const {
    return *reinterpret_cast<uint4*>(own_ + step * plan_.step_bytes + tensor * plan_.tensor_bytes);
  }

  // `visit(target, source, access)`
  template <typename Visit>
  __device__ void for_sources(int first, Visit visit) const {
    VectorAccess accesses[kRound];
    unrolled<kRound>([&](int i) { accesses[i] = traverser_.at(first + i); });
    const auto visit_tensor = [&](int tensor, const Source& source) {
      unrolled<kRound>([&](int i) { visit(&place(first + i, tensor), source, accesses[i]); });
    };
    unrolled<Main>([&](int tensor) { visit_tensor(tensor, sources_.main[tensor]); });
    if (sources_.side.data) visit_tensor(Main, sources_.side);
  }

  __device__ void fetch_round(int first) const {
    if (first < plan_.steps) {
      for_sources(first, [](uint4* target, const Source& source, const VectorAccess& access) {
        source.start_copy(target, access.offset, access.wanted);
      });
    }
    close_copy_group();
  }

  __device__ void prefetch_round(int first, uint32_t distance) const {
    for_sources(first, [&](uint4*, const Source& source, const VectorAccess& access) {
      source.prefetch(static_cast<uint32_t>(access.offset) + distance, access.wanted);
    });
  }

  // `visit(step, access, vectors)`
  template <typename Visit>
  __device__ void take_round(int first, bool with_side, Visit visit) const {
    Vectors<T, Main> vectors[kRound];
    unrolled<kRound>([&](int i) {
      // Reading the last step again is cheaper than a condition.
      const auto read = [&, step = min(first + i, plan_.steps - 1)](int tensor) {
        const uint4 words = place(step, tensor);
        return Pack<T, kVectorLanes<T>>{{words.x, words.y, words.z, words.w}};
      };
      unrolled<Main>([&](int tensor) { vectors[i].main[tensor] = read(tensor); });
      if (with_side) vectors[i].side = read(Main);
    });
    unrolled<kRound>([&](int i) {
      const VectorAccess access = traverser_.at(first + i);
      if (access.wanted) visit(first + i, access, vectors[i]);
    });
  }

  const Plan& plan_;
  const Traverser& traverser_;
  const Sources<Source, Main> sources_;
  char* const own_;
};

}  // namespace syncnorm::kernels::batch_norm::on_chip
