#include "batch_norm/backward.cuh"
#include "batch_norm/on_chip/kernel.cuh"
#include "batch_norm/on_chip/launches.h"
#include "batch_norm/preload.h"

namespace syncnorm::kernels::batch_norm::on_chip {
namespace {

// Where the residual's gradient is written, it takes the incoming gradient's place from then on.
// The kernel for Fusion::kBasic serves plain layers too.
template <typename T, Fusion F>
struct Backward : BackwardArgs {
  using Element = T;
  using Accumulator = ProductSums;
  using Channel = SavedChannel;
  using Constants = GradientConstants;
  using Parameters = PendingChannel;
  static constexpr int kMain = 2, kLanes = kVectorLanes<T>;
  static constexpr bool kMayInvert = F == Fusion::kBasic;

  __device__ Sources<Array<T>, kMain> sources() const { return {{grad_output, input}, side()}; }
  __device__ bool is_fused() const {
    return F == Fusion::kExtended || from_output || activation.is_present();
  }
  __device__ bool side_in_first_pass() const { return side(); }
  __device__ bool side_in_second_pass() const { return kMayInvert && from_output && residual; }

  __device__ Parameters parameters(const Shape& shape, int index, bool) const {
    return load_channel(moments, shape, index, weight, bias);
  }
  __device__ Channel channel(const Parameters& loaded) const {
    return loaded.get(kMayInvert && from_output);
  }

  template <bool Fused>
  __device__ bool terms(Vectors<T, kMain>& vectors, const Channel (&channels)[kLanes],
                        const VectorAccess& access, float2 (&out)[kLanes]) const {
    float grad[kLanes], values[kLanes];
    gradient_and_values<Fused ? F : Fusion::kNone>(*this, vectors.main[0], vectors.main[1],
                                                   vectors.side, channels, grad, values);
    unrolled<kLanes>([&](int i) { out[i] = {grad[i], values[i] - channels[i].affine.mean}; });
    if (!Fused || !grad_residual) return false;
    vectors.main[0] = Pack<T, kLanes>::round(grad);
    store_lanes(vectors.main[0], static_cast<T*>(grad_residual) + access.offset, access.mask);
    return true;
  }

  __device__ double2 scaled(const Channel& channel, double2 sums) const {
    return {sums.x, sums.y * channel.unit};
  }

  __device__ void publish(int index, const Channel& channel, double2 sums) const {
    write_parameter_gradients(*this, index, channel.invstd, sums);
  }

  __device__ Constants constants(const Channel& channel, Parameters,
                                 const ChannelMeans& means) const {
    return Constants::of(channel, means);
  }

  __device__ Proposal conclude(const Shape&, int, Parameters, const ChannelMeans&) const {
    return {};
  }

  template <bool Fused>
  __device__ Pack<T, kLanes> apply(const Vectors<T, kMain>& vectors,
                                   const Constants (&constants)[kLanes]) const {
    float grad[kLanes], values[kLanes];
    unrolled<kLanes>([&](int i) { grad[i] = vectors.main[0][i], values[i] = vectors.main[1][i]; });
    if (Fused && kMayInvert && from_output) {
      if (!grad_residual) backpropagate<F>(activation, values, grad);
      recover_values(activation, vectors.main[1], residual, vectors.side, values);
    } else if (Fused && !grad_residual) {
      float z[kLanes];
      unrolled<kLanes>([&](int i) { z[i] = constants[i].affine(values[i]); });
      backpropagate<F>(activation, z, grad);
    }
    unrolled<kLanes>([&](int i) {
      grad[i] = constants[i].projected(grad[i], values[i]) * constants[i].affine.scale;
    });
    return Pack<T, kLanes>::round(grad);
  }
  __device__ void* result() const { return grad_input; }

  bool tracks() const { return false; }
  __device__ void commit(Finalizer&, bool) const {}
};

}  // namespace

void backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
              const Queue& queue) {
  with_element_type(plan.dtype, [&](auto element) {
    using T = decltype(element);
    const bool extended = args.activation.fusion() == Fusion::kExtended;
    if (extended) return run(Backward<T, Fusion::kExtended>{args}, plan, workspace, queue);
    run(Backward<T, Fusion::kBasic>{args}, plan, workspace, queue);
  });
}

void load_backward(DType dtype) {
  with_element_type(dtype, [](auto element) {
    load_direction<Backward<decltype(element), Fusion::kExtended>>();
    load_direction<Backward<decltype(element), Fusion::kBasic>>();
  });
}

}  // namespace syncnorm::kernels::batch_norm::on_chip
