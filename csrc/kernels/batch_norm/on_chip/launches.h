// Each direction of training in one launch, with the peer exchange if the workspace has peers.
//
// The arguments are the stages'. `partials` and `message` are not used.
#pragma once

#include "batch_norm/on_chip/plan.h"
#include "batch_norm/stages.h"

namespace syncnorm::kernels::batch_norm::on_chip {

struct BackwardArgs : ParameterGradientArgs {
  MismatchFlag mismatch_flag;
  void* grad_input;
};

SYNCNORM_API void forward(const OutputArgs& args, const Plan& plan, const Workspace& workspace,
                          const Queue& queue);
SYNCNORM_API void backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                           const Queue& queue);

}  // namespace syncnorm::kernels::batch_norm::on_chip
