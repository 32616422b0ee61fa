// The weight and the bias of the forward pass.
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

}  // namespace syncnorm::kernels::row_norm
