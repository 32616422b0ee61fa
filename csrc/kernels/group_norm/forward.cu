#include "group_norm/launches.cuh"

namespace syncnorm::kernels::group_norm {
namespace {

template <typename T>
struct Forward {
  using Element = T;
  using Accumulator = batch_norm::Moments;
  using Parameters = Gain;
  struct alignas(16) Constants : Affine {};
  using StagedConstants = Affine;
  static constexpr bool kIsBackward = false;
  static constexpr int kMain = 1;

  ArrayFor<T> sources[kMain], result;
  Sizes sizes;
  Options options;
  double eps;
  float* moments;

  Forward(const ForwardArgs& args, const Plan& plan)
      : sources{{args.input, plan.problem.input_dtype}},
        result(args.output, plan.problem.output_dtype),
        sizes(plan.problem),
        options(args.options),
        eps(args.eps),
        moments(args.moments) {}

  __device__ PendingGain load(const Channel& channel) const { return {options, channel}; }

  template <int Lanes>
  __device__ void terms(Activation, const Pack<T, Lanes> (&packs)[kMain], const Gain (&)[Lanes],
                        float (&out)[Lanes]) const {
    sources[0].unpack(packs[0], out);
  }

  template <int Lanes>
  __device__ bool cache_terms(const float (&)[Lanes], Pack<T, Lanes> (&)[kMain]) const {
    return false;
  }

  __device__ double2 weighted(const Parameters&, double2 sums) const { return sums; }

  __device__ batch_norm::ChannelStatistics statistics(double2 sums) const {
    return batch_norm::statistics_of(sizes.means_of(sums));
  }

  // The mean and the inverse deviation.
  __device__ float2 pooled(double2 sums) const {
    const auto of_group = statistics(sums);
    return {static_cast<float>(of_group.mean), of_group.invstd(eps)};
  }

  __device__ void keep_pooled(int64_t group, double2 sums) const {
    const float2 of_group = pooled(sums);
    moments[sizes.moment(0, group)] = of_group.x;
    moments[sizes.moment(1, group)] = of_group.y;
    moments[sizes.moment(2, group)] = statistics(sums).variance;
  }

  __device__ Constants constants(const Gain& gain, float2 of_group) const {
    return {gain.affine(of_group.x, of_group.y)};
  }

  __device__ Affine staged_constants(const PendingGain& gain, int64_t group) const {
    return PendingChannel(gain, moments, sizes, group).get().affine;
  }

  template <int Lanes, typename AnyAffine>
  __device__ void apply(Activation activation, const Pack<T, Lanes> (&packs)[kMain],
                        const AnyAffine (&affine)[Lanes], float (&values)[Lanes]) const {
    sources[0].unpack(packs[0], values);
    unrolled<Lanes>([&](int i) { values[i] = affine[i](values[i]); });
    activate_any(activation, values);
  }
};

}  // namespace

Plan plan_forward(const Problem& problem, const DeviceLimits& limits) {
  return plan_direction<Forward>(problem, limits);
}

void forward(const ForwardArgs& args, const Plan& plan, const Queue& queue) {
  run_direction<Forward>(args, plan, queue);
}

}  // namespace syncnorm::kernels::group_norm
