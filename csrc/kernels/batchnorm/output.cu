#include "batchnorm/epilogue.cuh"
#include "batchnorm/map.cuh"
#include "batchnorm/message.cuh"
#include "common/channel_vector.cuh"

namespace syncnorm::kernels::batchnorm {
namespace {

struct ChannelStatistics {
  double mean;
  double variance;
  double count;  // zero for frozen statistics
};

// One value has no unbiased variance, and none has no mean: such a batch leaves no trace.
__device__ bool is_trackable(double count) { return count > 1.; }

// The counter has one writer. Unlike ++, an atomic doesn't wait for the old value to be loaded.
__device__ void count_batch(int64_t* batches) {
  atomicAdd(reinterpret_cast<unsigned long long*>(batches), 1ull);
}

template <typename T, bool Fused>
struct OutputPass : OutputArgs {
  using Element = T;
  using Constants = Affine;
  template <int Lanes>
  struct Loaded {
    Pack<T, Lanes> input, residual;
  };
  static constexpr bool kRecords = true;

  __device__ ChannelStatistics statistics(const Shape& shape, int64_t channel) const {
    if (!message) {
      const PendingValue mean(running_mean, channel), variance(running_var, channel);
      return {mean.get(), variance.get(), 0.};
    }
    const ChannelMeans means = read_message(message, shape, channel);
    const double variance = fma(-means.first, means.first, means.second);
    return {means.first, variance < 0. ? 0. : variance, means.count};  // unlike fmax, keeps NaN
  }

  __device__ float invstd(const ChannelStatistics& stats) const {
    return rsqrtf(static_cast<float>(stats.variance + eps));
  }

  __device__ Affine constants(const Shape& shape, int64_t channel) const {
    const PendingValue gain(weight, channel, 1.f), offset(bias, channel);
    const ChannelStatistics stats = statistics(shape, channel);
    return {static_cast<float>(stats.mean), gain.get() * invstd(stats), offset.get()};
  }

  __device__ void record(const Shape& shape, int64_t channel) const {
    const PendingValue old_mean(running_mean, channel), old_variance(running_var, channel);
    const ChannelStatistics stats = statistics(shape, channel);
    moments[channel] = static_cast<float>(stats.mean);
    moments[shape.channels + channel] = invstd(stats);
    if (!is_trackable(stats.count)) return;

    const double share = cumulative ? reciprocal(*batches_tracked + 1) : momentum;
    const double unbiased = stats.variance * stats.count * reciprocal(stats.count - 1.);
    write_if_present(running_mean, channel, (1. - share) * old_mean.get() + share * stats.mean);
    write_if_present(running_var, channel, (1. - share) * old_variance.get() + share * unbiased);
    if (channel == 0 && batches_tracked && !cumulative) count_batch(batches_tracked);
  }

  template <int Lanes>
  __device__ Loaded<Lanes> load(int64_t offset) const {
    Loaded<Lanes> loaded;
    loaded.input = Pack<T, Lanes>::load(static_cast<const T*>(input) + offset);
    if (Fused && residual) {
      loaded.residual = Pack<T, Lanes>::load(static_cast<const T*>(residual) + offset);
    }
    return loaded;
  }

  template <int Lanes>
  __device__ void apply(const Loaded<Lanes>& loaded, const Affine (&affine)[Lanes],
                        int64_t offset) const {
    float z[Lanes];
    unrolled<Lanes>([&](int i) { z[i] = affine[i](loaded.input[i]); });
    if constexpr (Fused) {
      if (residual) unrolled<Lanes>([&](int i) { z[i] += loaded.residual[i]; });
      activate(activation, z);
    }
    Pack<T, Lanes>::round(z).store(static_cast<T*>(output) + offset);
  }
};

// A cumulative average reads the counter in many blocks, so it can advance only after them all.
__global__ void count_batch_kernel(const double* message, const Shape shape, int64_t* batches) {
  await_previous_kernel();
  if (is_trackable(read_message(message, shape, 0).count)) count_batch(batches);
}

}  // namespace

void output(const OutputArgs& args, const Plan& plan, const Queue& queue) {
  with_element_type(plan.dtype, [&](auto element) {
    using T = decltype(element);
    if (args.residual || args.activation.kind != Activation::Kind::kNone) {
      map(OutputPass<T, true>{args}, plan, queue);
    } else {
      map(OutputPass<T, false>{args}, plan, queue);
    }
  });
  if (args.message && args.cumulative) {
    launch(count_batch_kernel, 1, 1, 0, queue, args.message, plan.shape, args.batches_tracked);
  }
}

}  // namespace syncnorm::kernels::batchnorm
