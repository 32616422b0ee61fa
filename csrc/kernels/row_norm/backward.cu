// The backward pass of both norms and every fusion. Blocks stay for many rows of one segment, so
// that the parameters' gradients stay in registers.
#include <algorithm>

#include "row_norm/row_gradient.cuh"
#include "row_norm/team_sum.cuh"

namespace syncnorm::kernels::row_norm {
namespace {

using Variant = BackwardVariant;

// A row that doesn't fit on the chip takes two launches, which pass each slice's two sums.
struct SliceSums {
  float2* sums;    // [rows][slices], or null
  bool gathering;  // the first launch, which does nothing else
};

template <Format F, Variant V>
__global__ void __launch_bounds__(kMaxBackwardThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArgs args, const __grid_constant__ Plan plan,
                    const __grid_constant__ ColumnSums column_sums, const SliceSums slice_sums) {
  using Gradient = RowGradient<F, V>;
  extern __shared__ SharedLine shared_lines[];
  char* const shared = reinterpret_cast<char*>(shared_lines);
  TeamSum team_sum(plan, shared);

  const unsigned slices = plan.slices, slice = blockIdx.x % slices, group = blockIdx.x / slices;
  const auto columns = Gradient::Columns::of_slice(plan, slice);
  const unsigned segments = Gradient::kHasSegments ? plan.shape.segments : 1;
  const unsigned segment = group % segments;
  // From the last row to the first: the kernel before wrote the incoming gradient forwards, so L2
  // holds its end. The first few teams of the segment have one row more than the others.
  const int64_t first_team = int64_t{group / segments} * plan.teams,
                team = first_team + threadIdx.y;
  int64_t row = segment * plan.segment_step + (plan.segment_rows - 1 - team) * plan.row_step;
  int rows_left = plan.team_rows + (team < plan.longer_teams);
  int turns = plan.team_rows + (first_team < plan.longer_teams);

  Gradient gradient{
      args, {plan, shared, 0}, {plan, shared, 1}, sqrtf(static_cast<float>(plan.shape.width))};
  const auto fetch = [&](int stage, int ahead) {
    if (ahead < rows_left) {
      columns.in_row(row - ahead * plan.turn_step).with_addresses([&](const auto& share) {
        gradient.fetch({plan, shared, stage}, share);
      });
    }
    close_copy_group();
  };

  await_previous_kernel();
  gradient.fill_tables(columns, segment, [&] {
#pragma unroll 1
    for (int stage = 0; stage < plan.stages; ++stage) fetch(stage, stage);
  });
  __syncthreads();

  for (int oldest = 0; turns > 0; --turns, --rows_left, row -= plan.turn_step) {
    const auto share = columns.in_row(row);
    const Stage<F> stage(plan, shared, oldest);
    await_oldest_stage(plan.stages);
    const float2 statistics = stage.statistics(gradient.is_centred());
    float2 sums{};
    if (rows_left > 0) sums = gradient.take_in(stage, share, statistics);

    if (slice_sums.sums && !slice_sums.gathering) {
      sums = {};
#pragma unroll 1
      for (unsigned i = threadIdx.x; i < slices; i += plan.team) {
        const float2 part = slice_sums.sums[row * slices + i];
        sums = {sums.x + part.x, sums.y + part.y};
      }
    }
    sums = team_sum.of_own_team<Gradient::kMayCentre>(sums);
    if (!gradient.writing_reads_stage()) fetch(oldest, plan.stages);
    if (rows_left > 0 && !slice_sums.gathering) {
      const float2 means{statistics.y >= args.floored_inverse ? 0.f : sums.x * plan.inverse_width,
                         gradient.is_centred() ? sums.y * plan.inverse_width : 0.f};
      gradient.write_out(stage, share, means, statistics);
    } else if (slice_sums.gathering && threadIdx.x == 0) {
      slice_sums.sums[row * slices + slice] = sums;
    }
    if (gradient.writing_reads_stage()) fetch(oldest, plan.stages);
    oldest = oldest + 1 < plan.stages ? oldest + 1 : 0;
  }

  launch_dependents();
  if (slice_sums.gathering) return;
  gradient.write_sums(columns, segment, [&](int i, const typename Gradient::Values& part) {
    if (!column_sums.partials[i]) return;
    write_partial_row<F>(plan, part, slice, reinterpret_cast<float*>(shared + plan.ring_offset),
                         column_sums.partials[i] + group * plan.shape.width);
  });
}

ColumnSums wanted_sums(const BackwardArgs& args) {
  return {
      {args.grad_weight, args.grad_bias, args.dual ? args.grad_second_weight : args.grad_input_bias,
       args.dual ? args.grad_second_bias : args.grad_input_scale, args.grad_scale, args.grad_shift},
      {}};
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
  ColumnSums sums = wanted_sums(args);
  for (int i = 0, count = 0; i < kMaxColumnSums; ++i) {
    if (!sums.totals[i].data) continue;
    sums.partials[i] = partials + slice_sum_floats(plan) + count++ * plan.groups * plan.shape.width;
  }

  const auto kernel = with_format(plan.format, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    if (args.dual) return backward_kernel<kFormat, Variant::kDual>;
    if (args.gate.rows.data) return backward_kernel<kFormat, Variant::kGated>;
    if (args.input_scale.data) return backward_kernel<kFormat, Variant::kScaled>;
    if (args.is_fused()) return backward_kernel<kFormat, Variant::kFused>;
    return args.is_only_weighted(plan.shape) ? backward_kernel<kFormat, Variant::kUncentred>
                                             : backward_kernel<kFormat, Variant::kPlain>;
  });
  allow_shared_bytes(reinterpret_cast<const void*>(kernel), queue.limits.shared_bytes,
                     queue.limits.device);
  // Blocks start wherever the kernel before makes room. If two fitted one multiprocessor, they
  // could share it and leave another idle.
  const Grid grid(plan.groups * plan.slices, plan.cluster);
  const bool is_one_wave = grid.blocks <= queue.limits.multiprocessors;
  const int shared_bytes =
      std::max(plan.shared_bytes, is_one_wave ? queue.limits.shared_bytes / 2 + kVectorBytes : 0);
  const auto run = [&](SliceSums slice_sums) {
    launch(kernel, grid, dim3(plan.team, plan.teams), shared_bytes, queue, args, plan, sums,
           slice_sums);
  };
  if (plan.fits_on_chip()) {
    run({nullptr, false});
  } else {
    run({reinterpret_cast<float2*>(partials), true});
    run({reinterpret_cast<float2*>(partials), false});
  }
  for (const bool by_segment : {false, true}) finish(sums, by_segment, plan, queue);
}

}  // namespace syncnorm::kernels::row_norm
