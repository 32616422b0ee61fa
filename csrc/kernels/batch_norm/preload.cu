#include "batch_norm/preload.h"
#include "common/capture.cuh"

namespace syncnorm::kernels::batch_norm {
namespace {

using DeviceFlags = std::array<std::atomic<bool>, kMaxDevices>;

// Two threads may both load, which does no harm.
template <typename Load>
void load_once(DeviceFlags& loaded, const Queue& queue, Load load) {
  std::atomic<bool>& is_loaded = loaded.at(queue.limits.device);
  if (is_loaded || capture_of(static_cast<cudaStream_t>(queue.stream)).graph) return;
  const RelaxedCapture relaxed;  // another stream may be in a capture
  load();
  is_loaded = true;
}

}  // namespace

void preload_backward_stages(DType dtype, const Queue& queue) {
  static std::array<DeviceFlags, kDTypeCount> loaded;
  load_once(loaded.at(static_cast<int>(dtype)), queue, [&] {
    load_parameter_gradients(dtype);
    load_data_gradient(dtype);
    load_tag_check();
  });
}

// Of every dtype, since the exchange between two stages sees only their message.
void preload_peer_kernels(const Queue& queue) {
  static DeviceFlags loaded;
  load_once(loaded, queue, [] {
    for (int dtype = 0; dtype < kDTypeCount; ++dtype) on_chip::load_backward(DType{dtype});
    load_peer_exchange();
  });
}

}  // namespace syncnorm::kernels::batch_norm
