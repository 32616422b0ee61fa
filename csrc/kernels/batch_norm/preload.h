// Loads backward's kernels during forward. CUDA loads a kernel at its first launch, and may wait
// for all running kernels to do so. In backward one of those may be a gradient bucket's all-reduce,
// which waits for a rank that waits for this rank's exchange.
#pragma once

#include "common/api.h"

namespace syncnorm::kernels::batch_norm {

// These work once for each device, and not in a capture, where no kernel waits. They take every
// variant, since the gradient's alignment isn't known yet.
SYNCNORM_API void preload_backward_stages(DType dtype, const Queue& queue);
SYNCNORM_API void preload_peer_kernels(const Queue& queue);

// Their parts, each defined beside its kernels.
void load_parameter_gradients(DType dtype);
void load_data_gradient(DType dtype);
void load_tag_check();
void load_peer_exchange();
namespace on_chip {
void load_backward(DType dtype);
}

}  // namespace syncnorm::kernels::batch_norm
