// With dz the gradient before the activation, a = a channel's Affine::scale, and means over a
// group:
//
//   grad_input = a * dz - mean(a * dz) - (x - mean) * invstd^2 * mean(a * dz * (x - mean))
#include "group_norm/launches.cuh"

namespace syncnorm::kernels::group_norm {
namespace {

struct alignas(16) GradientConstants {
  float mean, scale;
  float2 pooled;  // mean(a * dz), and the factor of x - mean

  __device__ float operator()(float grad, float x) const {
    return fmaf(mean - x, pooled.y, fmaf(grad, scale, -pooled.x));
  }
};

struct ParameterTargets {
  ChannelVector grad_weight, grad_bias;

  __device__ void publish(int channel, double2 sums) const {
    write_if_present(grad_bias, channel, sums.x);
    write_if_present(grad_weight, channel, sums.y);
  }
};

// The parameters' terms, as [channel][sample][part]. Null if none are to be kept.
float2* channel_sums_in(const BackwardArgs& args, const Plan& plan) {
  const bool wanted = args.grad_weight.data || args.grad_bias.data ||
                      args.grad_scale.first_row.data || args.grad_shift.first_row.data;
  char* const scratch = static_cast<char*>(args.scratch);
  return wanted && plan.kept_samples > 0
             ? reinterpret_cast<float2*>(scratch + plan.channel_sums_offset)
             : nullptr;
}

template <typename T>
struct Backward : ParameterTargets {
  using Element = T;
  using Accumulator = batch_norm::ProductSums;
  using Parameters = SavedChannel;
  using Constants = GradientConstants;
  struct StagedConstants {
    Affine affine;
    float grad_mean, slope;
  };
  static constexpr bool kIsBackward = true;
  static constexpr int kMain = 2;

  ArrayFor<T> sources[kMain], result;  // the output's gradient, the input; the input's gradient
  Sizes sizes;
  Options options;
  const float* moments;
  float2 *group_terms, *channel_sums;
  int64_t kept_terms;  // of one channel

  Backward(const BackwardArgs& args, const Plan& plan)
      : ParameterTargets{args.grad_weight, args.grad_bias},
        sources{{args.grad_output, plan.problem.output_dtype},
                {args.input, plan.problem.input_dtype}},
        result(args.grad_input, plan.problem.input_dtype),
        sizes(plan.problem),
        options(args.options),
        moments(args.moments),
        group_terms(
            reinterpret_cast<float2*>(static_cast<char*>(args.scratch) + plan.pooled_offset)),
        channel_sums(channel_sums_in(args, plan)),
        kept_terms(plan.kept_samples * plan.kept_parts) {}

  __device__ PendingChannel load(const Channel& channel) const {
    return {{options, channel}, moments, sizes, channel.group};
  }

  // dz and x.
  template <int Lanes, typename HasAffine>
  __device__ void unpack(Activation activation, const Pack<T, Lanes> (&packs)[kMain],
                         const HasAffine (&channels)[Lanes], float (&grad)[Lanes],
                         float (&x)[Lanes]) const {
    sources[0].unpack(packs[0], grad);
    sources[1].unpack(packs[1], x);
    float z[Lanes];
    unrolled<Lanes>([&](int i) { z[i] = channels[i].affine(x[i]); });
    backpropagate_any(activation, z, grad);
  }

  template <int Lanes, typename HasAffine>
  __device__ void terms(Activation activation, const Pack<T, Lanes> (&packs)[kMain],
                        const HasAffine (&saved)[Lanes], float2 (&out)[Lanes]) const {
    float grad[Lanes], x[Lanes];
    unpack(activation, packs, saved, grad, x);
    unrolled<Lanes>([&](int i) { out[i] = {grad[i], x[i] - saved[i].affine.mean}; });
  }

  // dz takes the place of the output's gradient. In 16 bits it is rounded, as a separate
  // activation's would be.
  template <int Lanes>
  __device__ bool cache_terms(const float2 (&terms)[Lanes], Pack<T, Lanes> (&packs)[kMain]) const {
    float grad[Lanes];
    unrolled<Lanes>([&](int i) { grad[i] = terms[i].x; });
    packs[0] = Pack<T, Lanes>::round(grad);
    return true;
  }

  // Of the bias's gradient and the weight's.
  __device__ double2 parameter_terms(float invstd, double2 sums) const {
    return {sums.x, sums.y * invstd};
  }

  __device__ void keep_terms(int channel, int64_t place, double2 terms) const {
    if (!channel_sums) return;
    channel_sums[channel * kept_terms + place] = {static_cast<float>(terms.x),
                                                  static_cast<float>(terms.y)};
  }

  __device__ void add_up_kept_terms(int channel) const {
    if (!channel_sums) return;
    double2 sums{};
#pragma unroll 4
    for (int place = 0; place < kept_terms; ++place) {
      const float2 terms = channel_sums[channel * kept_terms + place];
      sums.x += terms.x, sums.y += terms.y;
    }
    publish(channel, sums);
  }

  __device__ double2 weighted(const SavedChannel& saved, double2 sums) const {
    const double scale = saved.affine.scale, invstd = saved.invstd;
    return {sums.x * scale, sums.y * scale * invstd * invstd};
  }

  __device__ float2 pooled(double2 sums) const {
    const batch_norm::ChannelMeans means = sizes.means_of(sums);
    return {static_cast<float>(means.first), static_cast<float>(means.second)};
  }

  __device__ void keep_pooled(int64_t group, double2 sums) const {
    group_terms[group] = pooled(sums);
  }

  __device__ Constants constants(const SavedChannel& saved, float2 of_group) const {
    return {saved.affine.mean, saved.affine.scale, of_group};
  }

  __device__ StagedConstants staged_constants(const PendingGain& gain, int64_t group) const {
    const float2 of_group = group_terms[group];
    return {PendingChannel(gain, moments, sizes, group).get().affine, of_group.x, of_group.y};
  }

  template <int Lanes>
  __device__ void apply(Activation, const Pack<T, Lanes> (&cached)[kMain],
                        const Constants (&constants)[Lanes], float (&values)[Lanes]) const {
    sources[1].unpack(cached[1], values);
    unrolled<Lanes>([&](int i) { values[i] = constants[i](cached[0][i], values[i]); });
  }

  template <int Lanes>
  __device__ void apply(Activation activation, const Pack<T, Lanes> (&packs)[kMain],
                        const StagedConstants (&constants)[Lanes], float (&values)[Lanes]) const {
    float grad[Lanes];
    unpack(activation, packs, constants, grad, values);
    unrolled<Lanes>([&](int i) {
      const auto& [affine, grad_mean, slope] = constants[i];
      values[i] = Constants{affine.mean, affine.scale, {grad_mean, slope}}(grad[i], values[i]);
    });
  }
};

// A nested sum over each channel's samples.
struct ParameterGradients : ParameterTargets {
  const float2* partials;
  Options options;
  SampleMatrix grad_scale, grad_shift;

  __device__ PendingGain load(int channel, int64_t sample) const {
    return {options, {sample, channel}};
  }

  __device__ double2 term(int index, int64_t sample, const PendingGain& loaded,
                          double2 sums) const {
    const Channel channel{sample, index};
    write_if_present(flattened(grad_shift), place_in(grad_shift, channel), sums.x);
    write_if_present(flattened(grad_scale), place_in(grad_scale, channel),
                     sums.y * loaded.weight.get() + sums.x * loaded.bias.get());
    const double factor = 1.f + loaded.scale.get();
    return {sums.x * factor, sums.y * factor};
  }
};

}  // namespace

Plan plan_backward(const Problem& problem, const DeviceLimits& limits) {
  return plan_direction<Backward>(problem, limits);
}

void backward(const BackwardArgs& args, const Plan& plan, const Queue& queue) {
  run_direction<Backward>(args, plan, queue);
  const float2* const channel_sums = channel_sums_in(args, plan);
  if (!channel_sums || (plan.staged && plan.staged->adds_samples && args.grad_input)) return;
  nested_sum(ParameterGradients{{args.grad_weight, args.grad_bias},
                                channel_sums,
                                args.options,
                                args.grad_scale,
                                args.grad_shift},
             {plan.problem.channels, plan.kept_samples, plan.kept_parts}, queue);
}

}  // namespace syncnorm::kernels::group_norm
