// The weight, the bias, the scale and the shift of the forward pass.
#pragma once

#include "row_norm/share.cuh"

namespace syncnorm::kernels::row_norm {

// No load can be moved above a store, so parameters are loaded ahead, as far as this allows.
constexpr int kParameterRegisters = 16;

// For parameters of type P.
template <typename P, bool Weight, bool Bias, Format F, int Chunks>
__device__ void store_with(const Output& output, float weight_offset, const Share<F, Chunks>& share,
                           const typename Share<F, Chunks>::Values& x, void* row_target) {
  constexpr int kLanes = kLanesOf<F>;
  constexpr int kWords = (Weight + Bias) * ceil_div(kLanes * sizeof(P), 4);
  constexpr int kAhead =
      kWords * Chunks <= kParameterRegisters ? Chunks : kParameterRegisters / kWords;

  Chunk<kLanes> weights[Chunks], biases[Chunks];
  const auto load = [&](int c) {
    if (Weight) weights[c] = share.template read<P>(output.weight, c);
    if (Bias) biases[c] = share.template read<P>(output.bias, c);
  };
  unrolled<kAhead>(load);
  unrolled<Chunks>([&](int c) {
    float y[kLanes];
    unrolled<kLanes>([&](int l) {
      const float gain = Weight ? weights[c].template get<P>(l) + weight_offset : 1.f;
      y[l] = Bias ? fmaf(x[c][l], gain, biases[c].template get<P>(l)) : x[c][l] * gain;
    });
    if (c + kAhead < Chunks) load(c + kAhead);
    with_row_type<F>(output.rows.dtype, [&](auto element) {
      share.store_chunk(y, static_cast<decltype(element)*>(row_target), c);
    });
  });
}

// Stores x * (weight + weight_offset) + bias.
template <bool MayHaveBias, Format F, int Chunks>
__device__ void store_affine(const Output& output, float weight_offset,
                             const Share<F, Chunks>& share,
                             const typename Share<F, Chunks>::Values& x) {
  void* target;
  with_row_type<F>(output.rows.dtype, [&](auto element) {
    target = share.template start<decltype(element)>(output.rows);
  });
  if (MayHaveBias && output.bias.data) {
    with_parameter_type<F>(output.bias.dtype, [&](auto element) {
      using P = decltype(element);
      if (!output.weight.data) {
        return store_with<P, false, true>(output, weight_offset, share, x, target);
      }
      store_with<P, true, true>(output, weight_offset, share, x, target);
    });
  } else if (output.weight.data) {
    with_parameter_type<F>(output.weight.dtype, [&](auto element) {
      store_with<decltype(element), true, false>(output, weight_offset, share, x, target);
    });
  } else {
    store_with<float, false, false>(output, weight_offset, share, x, target);
  }
}

// The output with the parameters of the row's group.
__device__ inline Output of_group(const Output& output, const Plan& plan, int64_t row) {
  const int64_t start =
      plan.shape.segments > 1 ? plan.by_segments.divide(row).remainder * plan.shape.width : 0;
  return {output.rows, skip(output.weight, start * output.weight.stride),
          skip(output.bias, start * output.bias.stride)};
}

// In place. Each vector is waited for in turn, so this is slower than store_affine.
template <typename Share>
__device__ void apply_affine(const ChannelVector& weight, float weight_offset,
                             const ChannelVector& bias, const Share& share,
                             typename Share::Values& x) {
  if (weight.data) {
    share.for_each_value(weight,
                         [&](int c, int l, float value) { x[c][l] *= value + weight_offset; });
  }
  if (bias.data) share.for_each_value(bias, [&](int c, int l, float value) { x[c][l] += value; });
}

// Stores (x * weight + bias) * (1 + scale) + shift, in both outputs.
template <typename Share>
__device__ void store_modulated(const ForwardArgs& args, const Share& share,
                                typename Share::Values& x) {
  Output last = of_group(args.output, share.plan, share.row);
  float offset = args.weight_offset;
  const bool is_modulated = args.scale.data || args.shift.data;
  if (is_modulated) {
    apply_affine(last.weight, offset, last.bias, share, x);
    last.weight = share.vector_of(args.scale), last.bias = share.vector_of(args.shift),
    offset = 1.f;
  }
  const bool are_alike =
      !args.scale.data || !args.shift.data || args.scale.dtype == args.shift.dtype;
  if (are_alike && !args.scale.uniform && !args.shift.uniform && !args.second.rows.data) {
    return store_affine<true>(last, offset, share, x);
  }
  apply_affine(last.weight, offset, last.bias, share, x);
  share.store(x, args.output.rows);
  if (args.second.rows.data) share.store(x, args.second.rows);
}

}  // namespace syncnorm::kernels::row_norm
