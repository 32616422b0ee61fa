#include "row_kernels.h"

#include <cfloat>

#include "checker.h"
#include "row_arrays.h"
#include "row_norm/affine.cuh"
#include "row_norm/row_gradient.cuh"
#include "row_norm/team_sum.cuh"

// Each file has a Variant of its own. Their headers are above, so the macro reaches nothing else.
#define Variant VariantOfBackward
#include "row_norm/backward.cu"
#undef Variant
#include "row_norm/forward.cu"

namespace syncnorm::kernels::row_norm {
namespace {

template <Variant V, bool Long>
bool is_forward_variant(const void* kernel) {
  const auto matches = [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    constexpr bool kCentred = V != Variant::kGated;  // LayerNorm has no gated kernel
    return kernel == reinterpret_cast<const void*>(forward_kernel<kFormat, kCentred, V, Long>) ||
           kernel == reinterpret_cast<const void*>(forward_kernel<kFormat, false, V, Long>);
  };
  for (const Format format :
       {Format::kEightBFloat16, Format::kEightFloat16, Format::kFourOfAny, Format::kOneOfAny}) {
    if (with_format(format, matches)) return true;
  }
  return false;
}

template <bool Long, Variant... Variants>
int bound_among(const void* kernel) {
  return ((is_forward_variant<Variants, Long>(kernel) ? kThreadBound<Variants, Long> : 0) + ...);
}

KernelBounds forward_bounds(const void* kernel) {
  using enum Variant;
  return {bound_among<false, kPlain, kModulated, kFused, kTwoOutputs, kScaled, kGated, kLooping>(
              kernel) +
              bound_among<true, kModulated, kScaled>(kernel),
          0};
}

KernelBounds backward_bounds(const void* kernel) {
  if (kernel != reinterpret_cast<const void*>(finish_kernel)) return {kMaxBackwardThreads, 0};
  return {kFinishThreads, kFinishThreads * sizeof(float)};
}

// The threads write as many bytes as the region has, so if they fill it, no two of them collide.
template <typename Write>
void require_region_filled(const Plan& plan, int begin, int end, dim3 threads, Write write) {
  CheckedBuffer memory(plan.shared_bytes);
  blockDim = threads;
  for (threadIdx.y = 0; threadIdx.y < threads.y; ++threadIdx.y) {
    for (threadIdx.x = 0; threadIdx.x < threads.x; ++threadIdx.x) write(memory.data<char>());
  }
  memory.end_block();
  memory.require_written_once(begin, end);
}

template <Format F>
void check_tables(const Problem& problem, const Plan& plan) {
  const dim3 whole_warps(max<unsigned>(plan.team, kWarpSize));
  require_region_filled(plan, plan.tables_offset, plan.ring_offset, whole_warps, [&](char* memory) {
    for (int table = 0; table < problem.tables; ++table) {
      Table<F>(plan, memory, table).fill({}, {}, 0.f, 1.f);
    }
  });
}

template <Format F>
void check_last_stage(const Problem& problem, const Plan& plan) {
  // Every chunk is present and has the widest dtype, so that it fills its slot.
  const unsigned columns = plan.team * backward_chunks(F) * kLanesOf<F>;
  const BackwardShare<F> share{plan, 0, 0, columns};
  RowArrays arrays({1, columns}, Threads::kNone);
  const Rows row = arrays.add_rows(DType::kFloat32, {}, Use::kRead);
  const float2 statistics{};
  arrays.add_readable(&statistics, sizeof(statistics));

  const int begin = plan.ring_offset + (plan.stages - 1) * plan.stage_bytes;
  const dim3 threads(plan.team, plan.teams);
  require_region_filled(plan, begin, begin + plan.stage_bytes, threads, [&](char* memory) {
    const Stage<F> stage(plan, memory, plan.stages - 1);
    stage.fetch_statistics(&statistics.x, true, 0);
    for (int stream = 0; stream < problem.streams; ++stream) stage.fetch(stream, row, share);
  });
}

}  // namespace

Emulation forward_emulation(Threads threads) { return {threads, forward_bounds, false, {}}; }

Emulation backward_emulation(Threads threads) { return {threads, backward_bounds, false, {}}; }

void check_staging(const Problem& problem, const Plan& plan) {
  with_format(plan.format, [&](auto format) {
    check_tables<decltype(format)::value>(problem, plan);
    check_last_stage<decltype(format)::value>(problem, plan);
  });
}

}  // namespace syncnorm::kernels::row_norm
