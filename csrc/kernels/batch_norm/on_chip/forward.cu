#include "batch_norm/forward.cuh"
#include "batch_norm/on_chip/kernel.cuh"
#include "batch_norm/on_chip/launches.h"
#include "common/channel_vector.cuh"

namespace syncnorm::kernels::batch_norm::on_chip {
namespace {

// The kernel for Fusion::kBasic serves plain layers too.
template <typename T, Fusion F>
struct Forward : OutputArgs {
  using Element = T;
  using Accumulator = Moments;
  using Constants = Affine;
  struct Channel {};
  // Their loads have the whole first pass in which to finish.
  struct Parameters {
    PendingValue gain, offset, mean, variance;
    int halted;
  };
  static constexpr int kMain = 1, kLanes = kVectorLanes<T>;

  __device__ Sources<Array<T>, kMain> sources() const { return {{input}, residual}; }
  __device__ bool is_fused() const {
    return F == Fusion::kExtended || residual || activation.is_present();
  }
  __device__ bool side_in_first_pass() const { return false; }
  __device__ bool side_in_second_pass() const { return residual; }

  __device__ Parameters parameters(const Shape&, int index, bool leads) const {
    Parameters loaded{{weight, index, 1.f}, {bias, index}};
    if (leads && tracks()) {
      loaded.mean = {running_mean, index}, loaded.variance = {running_var, index};
      loaded.halted = load_volatile(mismatch_flag.halted);
    }
    return loaded;
  }

  template <bool Fused>
  __device__ bool terms(Vectors<T, kMain>& vectors, const Channel (&)[kLanes], const VectorAccess&,
                        float (&out)[kLanes]) const {
    unrolled<kLanes>([&](int lane) { out[lane] = vectors.main[0][lane]; });
    return false;
  }

  __device__ double2 scaled(Channel, double2 totals) const { return totals; }
  __device__ void publish(int, Channel, double2) const {}

  __device__ Affine constants(Channel, const Parameters& loaded, const ChannelMeans& means) const {
    const ChannelStatistics batch = statistics_of(means);
    return {static_cast<float>(batch.mean), loaded.gain.get() * batch.invstd(eps),
            loaded.offset.get()};
  }

  __device__ Proposal conclude(const Shape& shape, int index, const Parameters& loaded,
                               const ChannelMeans& means) const {
    const ChannelStatistics batch = statistics_of(means);
    moments[index] = static_cast<float>(batch.mean);
    moments[shape.channels + index] = batch.invstd(eps);
    return {tracked(*this, batch, {loaded.mean.get(), loaded.variance.get()}),
            means.count > 1. && isfinite(means.second) && !loaded.halted};
  }

  template <bool Fused>
  __device__ Pack<T, kLanes> apply(const Vectors<T, kMain>& vectors,
                                   const Affine (&affine)[kLanes]) const {
    return normalised<Fused ? F : Fusion::kNone>(*this, vectors.main[0], vectors.side, affine);
  }
  __device__ void* result() const { return output; }

  __host__ __device__ bool tracks() const { return running_mean.data || batches_tracked; }

  __device__ void commit(Finalizer& finalizer, bool ready) const {
    const bool wrote = tracks() && finalizer.commit(running_mean, running_var, ready);
    if (wrote && batches_tracked && threadIdx.x == 0) count_batch(batches_tracked);
  }
};

}  // namespace

void forward(const OutputArgs& args, const Plan& plan, const Workspace& workspace,
             const Queue& queue) {
  with_element_type(plan.dtype, [&](auto element) {
    using T = decltype(element);
    const bool extended = args.activation.fusion() == Fusion::kExtended;
    if (extended) return run(Forward<T, Fusion::kExtended>{args}, plan, workspace, queue);
    run(Forward<T, Fusion::kBasic>{args}, plan, workspace, queue);
  });
}

}  // namespace syncnorm::kernels::batch_norm::on_chip
