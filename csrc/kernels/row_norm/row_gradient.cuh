// One thread's arithmetic in the backward pass. With n the normalised row and g = dy * weight:
//
//   dx = (g - mean(g) - n * mean(g * n)) * inverse deviation + grad_sum
//
// where RMSNorm has no mean(g). The rows of a segment share their scale, so it joins the weight.
#pragma once

#include <cfloat>

#include "row_norm/column_sums.cuh"
#include "row_norm/gate.cuh"

namespace syncnorm::kernels::row_norm {

enum class BackwardVariant {
  kUncentred,  // RMSNorm with only a weight
  kPlain,      // either norm, with the bias, the modulation and the groups
  kFused,      // plain, with the add and the backward from the output
  kScaled,     // fused, with the input's scale, but never from the output
  kDual,
  kGated,  // with the groups
};

// The normalised value behind an output. A zero weight has lost it, and a tiny one magnifies the
// output's rounding, so it is held within the `bound` of any normalised value. NaN stays NaN.
__device__ float recover(float output, float weight, float bias, float bound) {
  const float value = fabsf(weight) < FLT_MIN ? 0.f : __fdividef(output - bias, weight);
  return fabsf(value) > bound ? copysignf(bound, value) : value;
}

template <Format F, BackwardVariant V>
struct RowGradient {
  using Variant = BackwardVariant;
  using Columns = BackwardShare<F>;
  using Values = typename Columns::Values;
  static constexpr bool kScaled = V == Variant::kScaled, kFused = kScaled || V == Variant::kFused;
  static constexpr bool kDual = V == Variant::kDual, kGated = V == Variant::kGated;
  static constexpr bool kMayModulate = kFused || V == Variant::kPlain;
  static constexpr bool kHasSegments = kMayModulate || kGated;
  static constexpr bool kMayCentre = V != Variant::kUncentred && !kGated;
  static constexpr int kLanes = Columns::kLanes;
  static constexpr int kSums = V == Variant::kUncentred ? 1 : kDual || kScaled ? 4 : kFused ? 3 : 2;
  // Places in a stage. grad_sum and the unscaled input follow those that are present.
  static constexpr int kSource = 0, kGradOutput = 1, kGradSecondOutput = 2, kGate = 2;

  const BackwardArgs& args;
  const Table<F> weights,
      others;  // `others` holds the second weight, the bias or the input's scale
  const float bound;
  Values column_sums[kSums];
  Values normalised, weighted;

  __device__ bool is_centred() const { return kMayCentre && args.centred; }
  __device__ bool is_from_output() const { return V == Variant::kFused && args.from_output; }
  __device__ int grad_sum_stream() const { return args.grad_second_output.data ? 3 : 2; }
  __device__ int unscaled_stream() const { return grad_sum_stream() + !!args.grad_sum.data; }

  __device__ static ChannelVector of_segment(const SegmentVectors& vectors, unsigned segment) {
    if constexpr (kHasSegments)
      return skip(vectors, segment * vectors.step);
    else
      return vectors;
  }

  // For one team. Its first loads go before the rows', so as not to queue behind them.
  template <typename FetchRows>
  __device__ void fill_tables(const Columns& columns, unsigned segment,
                              FetchRows fetch_rows) const {
    const bool has_others = kDual || kGated || is_from_output();
    const ChannelVector weight = of_segment(args.weight, segment);
    const ChannelVector other = of_segment(kDual ? args.second_weight : args.bias, segment);
    typename Table<F>::Loaded loaded_weight = {}, loaded_other = {};
    if (threadIdx.y == 0) {
      Table<F>::load(weight, columns, loaded_weight);
      if (has_others) Table<F>::load(other, columns, loaded_other);
    }
    fetch_rows();
    if (threadIdx.y != 0) return;
    weights.fill(weight, loaded_weight, args.weight_offset, 1.f);
    if (kDual) {
      others.fill(other, loaded_other, args.weight_offset, 1.f);
    } else if (has_others) {
      others.fill(other, loaded_other, 0.f, 0.f);
    }
    Values values;
    if (kMayModulate && args.scale.data) {
      unrolled<Columns::kChunks>([&](int c) { weights.read(c, values[c]); });
      for_each_value(args.scale, columns, segment, [&](int c, int l, float scale) {
        values[c][l] = fmaf(values[c][l], scale, values[c][l]);
      });
      weights.write(values);
    }
    if constexpr (kScaled) {
      for_each_value(args.input_scale, columns, segment,
                     [&](int c, int l, float scale) { values[c][l] = scale; });
      others.write(values);
    }
  }

  // Does nothing for absent vectors.
  template <typename Use>
  __device__ static void for_each_value(const SegmentVectors& vectors, const Columns& columns,
                                        unsigned segment, Use use) {
    if (vectors.data) columns.template for_each_value<true>(of_segment(vectors, segment), use);
  }

  __device__ void fetch(const Stage<F>& stage, const Columns& share) const {
    stage.fetch_statistics(args.statistics, is_centred(), share.row);
    stage.fetch(kSource, args.source, share);
    stage.fetch(kGradOutput, args.grad_output, share);
    if ((kFused || kDual) && args.grad_second_output.data) {
      stage.fetch(kGradSecondOutput, args.grad_second_output, share);
    }
    if (kFused && args.grad_sum.data) stage.fetch(grad_sum_stream(), args.grad_sum, share);
    if (kScaled && args.unscaled.data) stage.fetch(unscaled_stream(), args.unscaled, share);
    if (kGated) stage.fetch(kGate, args.gate.rows, share);
  }

  __device__ void normalise(const Stage<F>& stage, int chunk, float2 statistics) {
    float (&n)[kLanes] = normalised[chunk];
    stage.read(kSource, args.source.dtype, chunk, n);
    unrolled<kLanes>([&](int l) { n[l] = (n[l] - statistics.x) * statistics.y; });
  }

  // Calls `use(lane, GateValue)`.
  template <typename Use>
  __device__ void for_each_gate(const Stage<F>& stage, int chunk, Use use) const {
    float z[kLanes];
    stage.read(kGate, args.gate.rows.dtype, chunk, z);
    unrolled<kLanes>([&](int l) { use(l, GateValue(z[l], args.gate.sigmoid)); });
  }

  // Adds the row to the column sums, and returns this thread's sums of g * n and of g. Absent
  // chunks are computed too, which spares the branches: their column sums are never written.
  __device__ float2 take_in(const Stage<F>& stage, const Columns& share, float2 statistics) {
    float2 sums{};
    Values grad_gate;
    unrolled<Columns::kChunks>([&](int chunk) {
      float (&n)[kLanes] = normalised[chunk], (&g)[kLanes] = weighted[chunk];
      float weight[kLanes], other[kLanes], second[kLanes];
      stage.read(kGradOutput, args.grad_output.dtype, chunk, g);
      weights.read(chunk, weight);
      if (is_from_output()) {
        stage.read(kSource, args.source.dtype, chunk, n);
        others.read(chunk, other);
        unrolled<kLanes>([&](int l) { n[l] = recover(n[l], weight[l], other[l], bound); });
      } else {
        normalise(stage, chunk, statistics);
      }
      if (kGated && args.gate.first) {
        for_each_gate(stage, chunk, [&](int l, GateValue gate) { n[l] *= gate.factor; });
      } else if (kGated) {
        others.read(chunk, other);
        for_each_gate(stage, chunk, [&](int l, GateValue gate) {
          grad_gate[chunk][l] = g[l] * fmaf(n[l], weight[l], other[l]) * gate.derivative;
          g[l] *= gate.factor;
        });
      }
      if (kFused && args.grad_second_output.data) {
        stage.read(kGradSecondOutput, args.grad_second_output.dtype, chunk, second);
        unrolled<kLanes>([&](int l) { g[l] += second[l]; });
      }
      add_affine_gradients(kOfWeight, chunk, g);
      unrolled<kLanes>([&](int l) { g[l] *= weight[l]; });
      if constexpr (kDual) {
        stage.read(kGradSecondOutput, args.grad_second_output.dtype, chunk, second);
        others.read(chunk, other);
        add_affine_gradients(kOfInputBias, chunk, second);
        unrolled<kLanes>([&](int l) { g[l] = fmaf(second[l], other[l], g[l]); });
      }
      float2 own{g[0] * n[0], g[0]};
      unrolled<kLanes - 1>(
          [&](int l) { own = {fmaf(g[l + 1], n[l + 1], own.x), own.y + g[l + 1]}; });
      if (share.has(chunk)) sums = {sums.x + own.x, sums.y + own.y};
    });
    if (kGated && !args.gate.first && args.grad_gate.data) {
      share.with_addresses([&](const Columns& target) { target.store(grad_gate, args.grad_gate); });
    }
    return sums;
  }

  __device__ void add_affine_gradients(int first_sum, int chunk, const float (&grad)[kLanes]) {
    unrolled<kLanes>([&](int l) {
      column_sums[first_sum][chunk][l] += grad[l] * normalised[chunk][l];
      if constexpr (kSums > 1) column_sums[first_sum + 1][chunk][l] += grad[l];
    });
  }

  // If not, the next row may take the stage's place before write_out.
  __device__ bool writing_reads_stage() const {
    return kSums == 4 || (kFused && args.grad_sum.data) || (kGated && args.gate.first);
  }

  // `means` are those of g * n and of g.
  __device__ void write_out(const Stage<F>& stage, const Columns& share, float2 means,
                            float2 statistics) {
    Values &grad = weighted, &spare = normalised;
    unrolled<Columns::kChunks>([&](int chunk) {
      // Four column sums leave no registers to keep the normalised values in.
      if constexpr (kSums == 4) normalise(stage, chunk, statistics);
      float (&g)[kLanes] = grad[chunk], more[kLanes];
      unrolled<kLanes>([&](int l) {
        g[l] = fmaf(-normalised[chunk][l], means.x, g[l] - means.y) * statistics.y;
      });
      if (kFused && args.grad_sum.data) {
        stage.read(grad_sum_stream(), args.grad_sum.dtype, chunk, more);
        unrolled<kLanes>([&](int l) { g[l] += more[l]; });
      }
      if constexpr (kFused) {
        unrolled<kLanes>([&](int l) { column_sums[kOfInputBias][chunk][l] += g[l]; });
      }
      if constexpr (kScaled) {
        if (!args.unscaled.data) return;
        stage.read(unscaled_stream(), args.unscaled.dtype, chunk, more);
        unrolled<kLanes>([&](int l) { column_sums[kOfInputScale][chunk][l] += g[l] * more[l]; });
      }
      if (kGated && args.gate.first) {
        stage.read(kSource, args.source.dtype, chunk, more);
        for_each_gate(stage, chunk, [&](int l, GateValue gate) {
          spare[chunk][l] = g[l] * more[l] * gate.derivative;
          g[l] *= gate.factor;
        });
      }
    });
    share.with_addresses([&](const Columns& target) { store_gradients(target); });
  }

  __device__ void store_gradients(const Columns& share) {
    Values &grad = weighted, &spare = normalised;
    if (kGated && args.gate.first && args.grad_gate.data) share.store(spare, args.grad_gate);
    if (kScaled && args.grad_input.data) {
      share.store_each(args.grad_input, [&](int chunk, float (&scaled)[kLanes]) {
        others.read(chunk, scaled);
        unrolled<kLanes>([&](int l) { scaled[l] *= grad[chunk][l]; });
      });
    } else if (args.grad_input.data) {
      share.store(grad, args.grad_input);
    }
    if (kFused && args.grad_residual.data) {
      share.for_each_register([&](int c, int l) { grad[c][l] *= args.alpha; });
      share.store(grad, args.grad_residual);
    }
  }

  // Turns the column sums into the block's parts of the gradients, and calls `write(which, part)`.
  template <typename Write>
  __device__ void write_sums(const Columns& columns, unsigned segment, Write write) {
    const auto with = [&](const SegmentVectors& vectors, auto use) {
      for_each_value(vectors, columns, segment, use);
    };
    if constexpr (kMayModulate) {
      Values &products = column_sums[kOfWeight], &terms = column_sums[kOfBias];
      if (args.grad_shift.data) write(kOfShift, terms);
      if (args.grad_scale.data) {
        Values part;
        columns.for_each_register([&](int c, int l) { part[c][l] = products[c][l]; });
        with(args.weight, [&](int c, int l, float w) { part[c][l] *= w + args.weight_offset; });
        with(args.bias, [&](int c, int l, float b) { part[c][l] += terms[c][l] * b; });
        write(kOfScale, part);
      }
      if (args.grad_weight.data || args.grad_bias.data) {
        with(args.scale, [&](int c, int l, float scale) {
          products[c][l] *= 1.f + scale;
          terms[c][l] *= 1.f + scale;
        });
      }
    }
    if constexpr (kScaled) {
      Values &of_scale = column_sums[kOfInputScale], &of_bias = column_sums[kOfInputBias];
      with(args.input_bias, [&](int c, int l, float b) { of_scale[c][l] += of_bias[c][l] * b; });
      if (args.grad_input_bias.data) {
        with(args.input_scale, [&](int c, int l, float scale) { of_bias[c][l] *= scale; });
      }
    }
    unrolled<kSums>([&](int i) { write(i, column_sums[i]); });
  }
};

}  // namespace syncnorm::kernels::row_norm
