// The forward pass of both norms and every fusion: a row is read once and kept in registers.
#include "common/launch.cuh"
#include "row_norm/affine.cuh"
#include "row_norm/gate.cuh"
#include "row_norm/team_sum.cuh"

namespace syncnorm::kernels::row_norm {
namespace {

enum class Variant {
  kPlain,
  kModulated,   // plain, with a scale and a shift in place of the weight and the bias
  kFused,       // with the add, the sum stored, or LayerNorm's weight offset
  kTwoOutputs,  // fused, with the second output
  kScaled,      // fused, with any scales, the groups and RMSNorm's bias
  kGated,       // RMSNorm with the gate, the groups and the bias
  kLooping,     // everything, for a row that doesn't fit on the chip
};

// A lower bound leaves each thread more registers. A long kernel's threads hold a chunk more.
template <Variant V, bool Long>
constexpr int kThreadBound =
    V == Variant::kLooping      ? kMaxLoopingThreads
    : V >= Variant::kTwoOutputs ? (Long ? kMaxLongThreads : kMaxGreedyThreads)
    : Long                      ? kMaxGreedyThreads
                                : kMaxForwardThreads;

template <Format F, bool Long>
constexpr int kChunksOf = forward_chunks(F) + Long;

template <Variant V>
constexpr bool kAdds = V >= Variant::kFused && V != Variant::kGated;

template <Variant V>
constexpr bool kScales = V == Variant::kScaled || V == Variant::kLooping;

template <bool Centred, Variant V>
__device__ bool has_gate(const ForwardArgs& args) {
  return V == Variant::kGated || (!Centred && V == Variant::kLooping && args.gate.rows.data);
}

template <typename Share>
__device__ void apply_gate(const Gate& gate, const typename Share::Loaded& loaded,
                           typename Share::Values& x) {
  Share::unpack(loaded, gate.rows.dtype,
                [&](int c, int l, float z) { x[c][l] *= GateValue(z, gate.sigmoid).factor; });
}

// The values to normalise, and the gate as it was loaded.
template <bool Centred, Variant V, typename Share>
__device__ void load_sum(const ForwardArgs& args, const Share& share, typename Share::Values& x,
                         typename Share::Loaded& gate) {
  typename Share::Loaded input, residual;
  share.load(args.input, input);
  if (kAdds<V> && args.residual.data) share.load(args.residual, residual);
  if (has_gate<Centred, V>(args)) share.load(args.gate.rows, gate);
  share.unpack(input, args.input.dtype, [&](int c, int l, float value) { x[c][l] = value; });
  if constexpr (kAdds<V>) {
    const auto add_bias = [&] {
      if (!args.input_bias.data) return;
      share.template for_each_value<false, false>(
          args.input_bias, [&](int c, int l, float value) { x[c][l] += value; });
    };
    if (kScales<V>) add_bias();
    if (kScales<V> && args.input_scale.data) {
      share.for_each_value(share.vector_of(args.input_scale),
                           [&](int c, int l, float value) { x[c][l] *= value; });
    }
    if (args.residual.data) {
      share.unpack(residual, args.residual.dtype,
                   [&](int c, int l, float value) { x[c][l] = fmaf(args.alpha, value, x[c][l]); });
    }
    if (!kScales<V>) add_bias();  // once the residual's registers are free
    if (!kScales<V> || args.is_fused() || args.input_scale.data) share.round_to(args.sum_dtype, x);
  }
  if (has_gate<Centred, V>(args) && args.gate.first) apply_gate<Share>(args.gate, gate, x);
}

// A first estimate of the mean, from the first chunks of a team's threads in one warp. Those are a
// fixed share of the warp's values, so it lies within a few deviations of their mean.
template <typename Share>
__device__ float first_mean(const Share& share, const typename Share::Values& x) {
  float own = 0.f;
  unrolled<Share::kLanes>([&](int l) { own += x[0][l]; });
  const float total = sum_lanes<false>({share.has(0) ? own : 0.f}, share.plan.team).x;
  const int before = threadIdx.x / kWarpSize * kWarpSize * Share::kLanes;
  const int most = min(share.plan.team, unsigned{kWarpSize}) * Share::kLanes;
  const int values = min(static_cast<int>(share.columns) - before, most);
  return values > 0 ? __fdividef(total, values) : 0.f;
}

template <bool Centred, typename Share>
__device__ void subtract(float shift, const Share& share, typename Share::Values& x) {
  if constexpr (Centred) share.for_each_register([&](int c, int l) { x[c][l] -= shift; });
}

// A thread's sums of the squares and, if centred, of the values themselves.
struct OwnSums {
  float2 sums{};
  unsigned count = 0;

  template <bool Centred, typename Share>
  __device__ void add(const Share& share, const typename Share::Values& x) {
    unrolled<Share::kChunks>([&](int c) {
      float squares = x[c][0] * x[c][0], total = x[c][0];
      unrolled<Share::kLanes - 1>([&](int l) {
        squares = fmaf(x[c][l + 1], x[c][l + 1], squares);
        total += x[c][l + 1];
      });
      if (!share.has(c)) return;
      sums = {sums.x + squares, Centred ? sums.y + total : 0.f};
      count += Share::kLanes;
    });
  }
};

// `x` holds the deviations from the first estimate of the mean.
template <bool Centred, Variant V, Format F, int Chunks>
__device__ void write_outputs(const ForwardArgs& args, const Share<F, Chunks>& share,
                              float correction, float scale, typename Share<F, Chunks>::Values& x,
                              const typename Share<F, Chunks>::Loaded& gate) {
  const float offset = -correction * scale;
  if (Centred || args.normalised_dtype == DType::kFloat32) {
    share.for_each_register(
        [&](int c, int l) { x[c][l] = Centred ? fmaf(x[c][l], scale, offset) : x[c][l] * scale; });
  } else {
    asm volatile("" : "+f"(scale));  // products that both branches share would be spilled
    share.for_each_register([&](int c, int l) { x[c][l] *= scale; });
    share.round_to(args.normalised_dtype, x);
  }

  if constexpr (V == Variant::kModulated) {
    return store_affine<true>(
        {args.output.rows, share.vector_of(args.scale), share.vector_of(args.shift)}, 1.f, share,
        x);
  }
  if (has_gate<Centred, V>(args)) {
    const Output output = of_group(args.output, share.plan, share.row);
    apply_affine(output.weight, args.weight_offset, output.bias, share, x);
    if (!args.gate.first) {
      share.round_to(args.gated_dtype, x);
      apply_gate<Share<F, Chunks>>(args.gate, gate, x);
    }
    return share.store(x, output.rows);
  }
  if (kScales<V> && !(Centred && V == Variant::kLooping && args.dual))
    return store_modulated(args, share, x);

  // LayerNorm has few instructions to spare, and adding -0 compiles to none.
  const float weight_offset = Centred && V == Variant::kPlain ? -0.f : args.weight_offset;
  store_affine<Centred>(args.output, weight_offset, share, x);
  if (V >= Variant::kTwoOutputs && args.second.rows.data) {
    store_affine<Centred>(args.second, weight_offset, share, x);
  }
}

template <Format F, bool Centred, Variant V, bool Long = false>
__global__ void __launch_bounds__((kThreadBound<V, Long>), 1)
    forward_kernel(const __grid_constant__ ForwardArgs args, const __grid_constant__ Plan plan) {
  constexpr bool kLooping = V == Variant::kLooping;
  using ForwardShare = Share<F, kChunksOf<F, Long>>;
  extern __shared__ uint4 shared[];
  TeamSum team_sum(plan, shared);

  const unsigned first_slice = blockIdx.x & (plan.cluster - 1);
  const int64_t row = int64_t{blockIdx.x >> plan.cluster_bits} * plan.teams + threadIdx.y;
  const auto share_of = [&](unsigned slice) {
    return ForwardShare::of_slice(plan, slice).in_row(row, row < plan.shape.rows);
  };
  const auto share = share_of(first_slice);

  await_previous_kernel();
  launch_dependents();
  typename ForwardShare::Values x;
  typename ForwardShare::Loaded gate;
  load_sum<Centred, V>(args, share, x, gate);
  if (kAdds<V> && !kLooping && args.sum.data) share.store(x, args.sum);

  // The variance is taken about a first estimate of the mean, which the deviations then correct.
  const float shift = Centred ? first_mean(share, x) : 0.f;
  OwnSums own;
  subtract<Centred>(shift, share, x);
  own.add<Centred>(share, x);
  if constexpr (kLooping) {
    for (unsigned slice = first_slice + plan.cluster; slice < plan.slices; slice += plan.cluster) {
      const auto next = share_of(slice);
      load_sum<Centred, V>(args, next, x, gate);
      subtract<Centred>(shift, next, x);
      own.add<Centred>(next, x);
    }
  }
  const auto [correction, variance] =
      Centred ? team_sum.moments(shift, own.sums, own.count)
              : TeamSum::Moments{0.f, team_sum.of<false>(own.sums).x * plan.inverse_width};
  // fmaxf would drop NaN.
  const float scale =
      rsqrtf((variance < args.variance_floor ? args.variance_floor : variance) + args.eps);

  if (args.statistics && first_slice == 0 && threadIdx.x == 0 && share.has(0)) {
    if constexpr (Centred) {
      reinterpret_cast<float2*>(args.statistics)[row] = {shift + correction, scale};
    } else {
      args.statistics[row] = scale;
    }
  }
  if constexpr (kLooping) {
    // From the end, which L2 is likeliest to hold.
    for (int64_t slice = plan.slices - plan.cluster + first_slice; slice >= 0;
         slice -= plan.cluster) {
      const auto next = share_of(slice);
      load_sum<Centred, V>(args, next, x, gate);
      if (args.sum.data) next.store(x, args.sum);
      subtract<Centred>(shift, next, x);
      write_outputs<Centred, V>(args, next, correction, scale, x, gate);
    }
  } else {
    write_outputs<Centred, V>(args, share, correction, scale, x, gate);
  }
}

template <Format F, bool Centred>
auto kernel_for(const ForwardArgs& args, const Plan& plan) {
  if (!plan.fits_on_chip()) return forward_kernel<F, Centred, Variant::kLooping>;
  if constexpr (!Centred) {
    if (args.gate.rows.data) return forward_kernel<F, Centred, Variant::kGated>;
  }
  if constexpr (kLanesOf<F> == 8) {
    const bool is_long = plan.span > plan.team * forward_chunks(F) * kLanesOf<F>;
    if (args.is_only_modulated(plan.shape)) {
      return is_long ? forward_kernel<F, Centred, Variant::kModulated, true>
                     : forward_kernel<F, Centred, Variant::kModulated>;
    }
    if (is_long) return forward_kernel<F, Centred, Variant::kScaled, true>;
  }
  if (args.is_scaled(plan.shape)) return forward_kernel<F, Centred, Variant::kScaled>;
  if (args.second.rows.data) return forward_kernel<F, Centred, Variant::kTwoOutputs>;
  return args.is_fused() ? forward_kernel<F, Centred, Variant::kFused>
                         : forward_kernel<F, Centred, Variant::kPlain>;
}

}  // namespace

void forward(const ForwardArgs& args, const Plan& plan, const Queue& queue) {
  const auto kernel = with_format(plan.format, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    return args.centred ? kernel_for<kFormat, true>(args, plan)
                        : kernel_for<kFormat, false>(args, plan);
  });
  launch(kernel, Grid(plan.groups * plan.cluster, plan.cluster), dim3(plan.team, plan.teams),
         plan.shared_bytes, queue, args, plan);
}

}  // namespace syncnorm::kernels::row_norm
