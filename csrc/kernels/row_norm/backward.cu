// The backward pass of both norms and every fusion. With n the normalised row and g = dy * weight:
//
//   dx = (g - mean(g) - n * mean(g * n)) * inverse deviation + grad_sum
//
// where RMSNorm has no mean(g). Blocks stay for many rows, so that the parameters' gradients stay
// in registers.
#include <cfloat>

#include "row_norm/column_sums.cuh"
#include "row_norm/team_sum.cuh"

namespace syncnorm::kernels::row_norm {
namespace {

// The value is the number of column sums: the weight's and the bias's gradients, and then ...
enum class Variant {
  kPlain = 2,
  kFused = 3,  // ... the input bias's. It has every option but the dual form.
  kDual = 4,   // ... the second weight's and the second bias's
};

// A row that doesn't fit on the chip takes two launches, which pass each slice's two sums.
struct SliceSums {
  float2* sums;    // [rows][slices], or null
  bool gathering;  // the first launch, which does nothing else
};

// Places in a stage. grad_sum comes last.
constexpr int kSource = 0, kGradOutput = 1, kGradSecondOutput = 2;

// The normalised value behind an output. A zero weight has lost it, and a tiny one magnifies the
// output's rounding, so it is held within the `bound` of any normalised value. NaN stays NaN.
__device__ float recover(float output, float weight, float bias, float bound) {
  const float value = fabsf(weight) < FLT_MIN ? 0.f : __fdividef(output - bias, weight);
  return fabsf(value) > bound ? copysignf(bound, value) : value;
}

template <Format F, Variant V>
struct RowGradient {
  using Columns = BackwardShare<F>;
  using Values = typename Columns::Values;
  static constexpr int kLanes = Columns::kLanes, kSums = static_cast<int>(V);
  static constexpr bool kFused = V == Variant::kFused;

  const BackwardArgs& args;
  const Table<F> weights, others;  // `others` holds the second weight, or the bias
  const float bound;
  Values column_sums[kSums];
  Values normalised, weighted;

  __device__ int grad_sum_stream() const { return args.grad_second_output.data ? 3 : 2; }

  __device__ void fetch(const Stage<F>& stage, const Columns& share) const {
    stage.fetch_statistics(args.statistics, args.centred, share.row);
    stage.fetch(kSource, args.source, share);
    stage.fetch(kGradOutput, args.grad_output, share);
    if (V != Variant::kPlain && args.grad_second_output.data) {
      stage.fetch(kGradSecondOutput, args.grad_second_output, share);
    }
    if (kFused && args.grad_sum.data) stage.fetch(grad_sum_stream(), args.grad_sum, share);
  }

  __device__ void normalise(const Stage<F>& stage, int chunk, float2 statistics) {
    float (&n)[kLanes] = normalised[chunk];
    stage.read(kSource, args.source.dtype, chunk, n);
    unrolled<kLanes>([&](int l) { n[l] = (n[l] - statistics.x) * statistics.y; });
  }

  // Adds the row to the column sums, and returns this thread's sums of g * n and of g.
  __device__ float2 take_in(const Stage<F>& stage, const Columns& share, float2 statistics) {
    float2 sums{};
    share.for_each_chunk([&](int chunk) {
      float (&n)[kLanes] = normalised[chunk], (&g)[kLanes] = weighted[chunk];
      float weight[kLanes], other[kLanes], second[kLanes];
      stage.read(kGradOutput, args.grad_output.dtype, chunk, g);
      weights.read(chunk, weight);
      if (kFused && args.from_output) {
        stage.read(kSource, args.source.dtype, chunk, n);
        others.read(chunk, other);
        unrolled<kLanes>([&](int l) { n[l] = recover(n[l], weight[l], other[l], bound); });
      } else {
        normalise(stage, chunk, statistics);
      }
      if (kFused && args.grad_second_output.data) {
        stage.read(kGradSecondOutput, args.grad_second_output.dtype, chunk, second);
        unrolled<kLanes>([&](int l) { g[l] += second[l]; });
      }
      add_affine_gradients(0, chunk, g);
      unrolled<kLanes>([&](int l) { g[l] *= weight[l]; });
      if constexpr (V == Variant::kDual) {
        stage.read(kGradSecondOutput, args.grad_second_output.dtype, chunk, second);
        others.read(chunk, other);
        add_affine_gradients(2, chunk, second);
        unrolled<kLanes>([&](int l) { g[l] = fmaf(second[l], other[l], g[l]); });
      }
      unrolled<kLanes>([&](int l) { sums = {fmaf(g[l], n[l], sums.x), sums.y + g[l]}; });
    });
    return sums;
  }

  __device__ void add_affine_gradients(int first_sum, int chunk, const float (&grad)[kLanes]) {
    unrolled<kLanes>([&](int l) {
      column_sums[first_sum][chunk][l] += grad[l] * normalised[chunk][l];
      column_sums[first_sum + 1][chunk][l] += grad[l];
    });
  }

  // `means` are those of g * n and of g.
  __device__ void write_out(const Stage<F>& stage, const Columns& share, float2 means,
                            float2 statistics) {
    Values& grad = weighted;
    share.for_each_chunk([&](int chunk) {
      // Four column sums leave no registers to keep the normalised values in.
      if constexpr (V == Variant::kDual) normalise(stage, chunk, statistics);
      unrolled<kLanes>([&](int l) {
        grad[chunk][l] =
            fmaf(-normalised[chunk][l], means.x, grad[chunk][l] - means.y) * statistics.y;
      });
      if (kFused && args.grad_sum.data) {
        float through[kLanes];
        stage.read(grad_sum_stream(), args.grad_sum.dtype, chunk, through);
        unrolled<kLanes>([&](int l) { grad[chunk][l] += through[l]; });
      }
      if constexpr (kFused) {
        unrolled<kLanes>([&](int l) { column_sums[2][chunk][l] += grad[chunk][l]; });
      }
    });
    if (args.grad_input.data) share.store(grad, args.grad_input);
    if (kFused && args.grad_residual.data) {
      share.for_each_register([&](int c, int l) { grad[c][l] *= args.alpha; });
      share.store(grad, args.grad_residual);
    }
  }
};

template <Format F, Variant V>
__global__ void __launch_bounds__(kMaxBackwardThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArgs args, const __grid_constant__ Plan plan,
                    const __grid_constant__ ColumnSums column_sums, const SliceSums slice_sums) {
  using Gradient = RowGradient<F, V>;
  extern __shared__ uint4 shared_words[];
  char* const shared = reinterpret_cast<char*>(shared_words);
  TeamSum team_sum(plan, shared);

  const unsigned slices = plan.slices, slice = blockIdx.x % slices, group = blockIdx.x / slices;
  const auto columns = Gradient::Columns::of_slice(plan, slice);
  // From the last row to the first: the kernel before wrote the incoming gradient forwards, so L2
  // holds its end. `lead` is the row of the block's first team.
  const int64_t step = plan.groups * plan.teams;
  int64_t lead = plan.shape.rows - 1 - int64_t{group} * plan.teams;

  Gradient gradient{
      args, {plan, shared, 0}, {plan, shared, 1}, sqrtf(static_cast<float>(plan.shape.width))};
  const auto fetch = [&](int stage, int64_t row) {
    if (row >= 0) gradient.fetch({plan, shared, stage}, columns.in_row(row));
    close_copy_group();
  };

  const bool has_others = V == Variant::kDual || (Gradient::kFused && args.from_output);
  const ChannelVector& other = V == Variant::kDual ? args.second_weight : args.bias;
  typename Table<F>::Loaded weights = {}, others = {};

  await_previous_kernel();
  // One team fills the tables for all. Its loads go first, so as not to queue behind the rows.
  if (threadIdx.y == 0) {
    Table<F>::load(args.weight, columns, weights);
    if (has_others) Table<F>::load(other, columns, others);
  }
#pragma unroll 1
  for (int stage = 0; stage < plan.stages; ++stage) fetch(stage, lead - threadIdx.y - stage * step);
  if (threadIdx.y == 0) {
    gradient.weights.fill(args.weight, weights, args.weight_offset, 1.f);
    if (V == Variant::kDual) {
      gradient.others.fill(other, others, args.weight_offset, 1.f);
    } else if (has_others) {
      gradient.others.fill(other, others, 0.f, 0.f);
    }
  }
  __syncthreads();

  for (int turn = 0; lead >= 0; lead -= step, turn = turn + 1 < plan.stages ? turn + 1 : 0) {
    const int64_t row = lead - threadIdx.y;
    const auto share = columns.in_row(row, row >= 0);
    const Stage<F> stage(plan, shared, turn);
    await_oldest_stage(plan.stages);
    const float2 statistics = stage.statistics(args.centred);
    float2 sums = gradient.take_in(stage, share, statistics);

    if (slice_sums.sums && !slice_sums.gathering) {
      sums = {};
#pragma unroll 1
      for (unsigned i = threadIdx.x; i < slices; i += plan.team) {
        const float2 part = slice_sums.sums[row * slices + i];
        sums = {sums.x + part.x, sums.y + part.y};
      }
    }
    sums = team_sum.of<true>(sums);
    if (!slice_sums.gathering) {
      const float2 means{sums.x * plan.inverse_width,
                         args.centred ? sums.y * plan.inverse_width : 0.f};
      gradient.write_out(stage, share, means, statistics);
    } else if (threadIdx.x == 0) {
      slice_sums.sums[row * slices + slice] = sums;
    }
    fetch(turn, row - plan.stages * step);
  }

  launch_dependents();
  if (slice_sums.gathering) return;
  unrolled<Gradient::kSums>([&](int i) {
    if (!column_sums.partials[i]) return;
    write_partial_row<F>(plan, gradient.column_sums[i], slice,
                         reinterpret_cast<float*>(shared + plan.ring_offset),
                         column_sums.partials[i] + group * plan.shape.width);
  });
}

ColumnSums wanted_sums(const BackwardArgs& args) {
  const ChannelVector& third = args.dual ? args.grad_second_weight : args.grad_input_bias;
  return {{args.grad_weight, args.grad_bias, third, args.grad_second_bias}, {}};
}

// A multiple of 16 bytes, since the partial rows follow.
int64_t slice_sum_floats(const Plan& plan) {
  return plan.fits_on_chip() ? 0 : 4 * ceil_div(plan.shape.rows * plan.slices, 2);
}

}  // namespace

int64_t backward_partial_floats(const BackwardArgs& args, const Plan& plan) {
  int64_t floats = slice_sum_floats(plan);
  for (const ChannelVector& total : wanted_sums(args).totals) {
    if (total.data) floats += plan.groups * plan.shape.width;
  }
  return floats;
}

void backward(const BackwardArgs& args, float* partials, const Plan& plan, const Queue& queue) {
  ColumnSums sums = wanted_sums(args), without_gaps{};
  int count = 0;
  for (int i = 0; i < kMaxColumnSums; ++i) {
    if (!sums.totals[i].data) continue;
    sums.partials[i] = partials + slice_sum_floats(plan) + count * plan.groups * plan.shape.width;
    without_gaps.totals[count] = sums.totals[i];
    without_gaps.partials[count++] = sums.partials[i];
  }

  const auto kernel = with_format(plan.format, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    if (args.dual) return backward_kernel<kFormat, Variant::kDual>;
    return args.is_fused() ? backward_kernel<kFormat, Variant::kFused>
                           : backward_kernel<kFormat, Variant::kPlain>;
  });
  allow_shared_bytes(reinterpret_cast<const void*>(kernel), queue.limits.shared_bytes,
                     queue.limits.device);
  const auto run = [&](SliceSums slice_sums) {
    launch(kernel, Grid(plan.groups * plan.slices, plan.cluster), dim3(plan.team, plan.teams),
           plan.shared_bytes, queue, args, plan, sums, slice_sums);
  };
  if (plan.fits_on_chip()) {
    run({nullptr, false});
  } else {
    run({reinterpret_cast<float2*>(partials), true});
    run({reinterpret_cast<float2*>(partials), false});
  }
  finish(without_gaps, count, plan, queue);
}

}  // namespace syncnorm::kernels::row_norm
