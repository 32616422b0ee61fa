#include "batch_norm/forward.cuh"
#include "batch_norm/staged/map.cuh"
#include "batch_norm/staged/masking.cuh"
#include "batch_norm/staged/scaling.cuh"
#include "common/channel_vector.cuh"

namespace syncnorm::kernels::batch_norm {
namespace {

// A batch doesn't update the running statistics if it has too few values for an unbiased variance,
// a value that isn't finite, or another layer's sums. Every thread of the block must call this.
__device__ bool is_trackable(const double* message, const Shape& shape, const MismatchFlag& flag) {
  constexpr int kExponent = 0x7ff00000;  // all set in infinity and NaN
  const int threads = blockDim.x * blockDim.y;
  const bool enough = message[2 * shape.channels] > 1.;
  const bool valid = enough & tags_agree(read_tags(message, shape)) & !is_halted(flag);
  // Small batches and 32 bits, since the registers that this takes are the whole kernel's.
  const int channels = shape.channels;
  const auto* const squares = reinterpret_cast<const int2*>(message + shape.channels);
  int exponent = 0;
#pragma unroll 1
  for (int first = thread_rank(); first < channels; first += 4 * threads) {
    unrolled<4>([&](int i) {
      exponent = max(exponent, squares[min(first + i * threads, channels - 1)].y & kExponent);
    });
  }
  return __syncthreads_and(valid & (exponent != kExponent));
}

template <typename T, Fusion F, typename Scaling = Unscaled, typename Masking = Unmasked>
struct OutputPass : OutputArgs, Scaling, Masking {
  using Element = T;
  using Constants = Affine;
  template <int Lanes>
  struct Loaded {
    Pack<T, Lanes> input, residual;
    typename Scaling::LoadedScale scale;
  };

  __device__ ChannelStatistics statistics(const Shape& shape, int64_t channel) const {
    if (!message) {
      const PendingValue mean(running_mean, channel), variance(running_var, channel);
      return {mean.get(), variance.get(), 0.};
    }
    return statistics_of(read_message(message, shape, channel));
  }

  __device__ Affine constants(const Shape& shape, int64_t channel) const {
    const PendingValue gain(weight, channel, 1.f), offset(bias, channel);
    const ChannelStatistics stats = statistics(shape, channel);
    return {static_cast<float>(stats.mean), gain.get() * stats.invstd(eps), offset.get()};
  }

  // Each recording block reads every channel's sum, so their number must not grow with those.
  int64_t record_threads(const Shape& shape) const {
    return std::min<int64_t>(shape.channels, 16384);
  }

  __device__ void record(const Shape& shape, int thread, int threads) const {
    const bool tracks = message && (running_mean.data || batches_tracked) &&
                        is_trackable(message, shape, mismatch_flag);
    if (thread == 0 && message) {
      if (!tracks) report_mismatch(read_tags(message, shape), tag, mismatch_flag);
      if (tracks && batches_tracked && !cumulative) count_batch(batches_tracked);
    }
#pragma unroll 1
    for (int channel = thread; channel < shape.channels; channel += threads) {
      asm volatile("" : "+r"(channel));  // or each array's address is kept across the loop
      record_channel(shape, channel, tracks);
    }
  }

  __device__ void record_channel(const Shape& shape, int64_t channel, bool tracks) const {
    const PendingValue old_mean(running_mean, channel), old_variance(running_var, channel);
    const ChannelStatistics stats = statistics(shape, channel);
    moments[channel] = static_cast<float>(stats.mean);
    moments[shape.channels + channel] = stats.invstd(eps);
    if (!tracks) return;

    const float2 running = tracked(*this, stats, {old_mean.get(), old_variance.get()});
    write_if_present(running_mean, channel, running.x);
    write_if_present(running_var, channel, running.y);
  }

  template <int Lanes>
  __device__ Loaded<Lanes> load(int64_t offset) const {
    Loaded<Lanes> loaded;
    loaded.input = Pack<T, Lanes>::load(input, offset);
    if (F != Fusion::kNone && residual) loaded.residual = Pack<T, Lanes>::load(residual, offset);
    loaded.scale = Scaling::load_scale(offset);
    return loaded;
  }

  template <int Lanes>
  __device__ void apply(const Loaded<Lanes>& loaded, const Affine (&affine)[Lanes], int64_t offset,
                        LaneMask counted = kAllLanes<Lanes>) const {
    const float scale = Scaling::scale_of(loaded.scale);
    Pack<T, Lanes> result;
    with_fusion_of<F>(*this, [&](auto fusion) {
      result =
          normalised<decltype(fusion)::value>(*this, loaded.input, loaded.residual, affine, scale);
    });
    only_lanes(result, counted).store(static_cast<T*>(output) + offset);
  }
};

// A cumulative average reads the counter in many blocks, so it can advance only after them all.
__global__ void count_batch_kernel(const double* message, const Shape shape,
                                   const MismatchFlag flag, int64_t* batches) {
  await_previous_kernel();
  if (is_trackable(message, shape, flag) && threadIdx.x == 0) count_batch(batches);
}

}  // namespace

void output(const OutputArgs& args, const Plan& plan, const Queue& queue, const SampleScale& scale,
            Mask mask) {
  const bool adds_only = args.residual && !args.activation.is_present();
  with_element_type(plan.dtype, [&](auto element) {
    using T = decltype(element);
    if (mask.values) {
      const Masked masked(mask, plan.shape, args.activation);
      return map(OutputPass<T, Fusion::kBasic, Unscaled, Masked>{args, {}, masked}, plan, queue);
    }
    if (scale.values.data) {
      return map(OutputPass<T, Fusion::kBasic, Scaled>{args, Scaled(scale)}, plan, queue);
    }
    with_constant_fusion(adds_only ? Fusion::kBasic : args.activation.fusion(), [&](auto fusion) {
      map(OutputPass<T, decltype(fusion)::value>{args}, plan, queue);
    });
  });
  if (args.message && args.cumulative) {
    launch(count_batch_kernel, 1, kMaxThreads, 0, queue, args.message, plan.shape,
           args.mismatch_flag, args.batches_tracked);
  }
}

}  // namespace syncnorm::kernels::batch_norm
