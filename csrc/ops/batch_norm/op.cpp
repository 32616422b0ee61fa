// The operator that Python calls: it checks a call, makes its tensors dense, and starts the node.
#include "ops/batch_norm/autograd.h"
#include "ops/batch_norm/checks.h"

namespace syncnorm::batch_norm {
namespace {

Tensor sync_batch_norm(Call& call) {
  call.name_tag = call.tag.maybe_as_int().value_or(0);
  if (!call.training) call.group.reset();
  if (!call.group) call.tag = 0;
  check_call(call);

  const at::MemoryFormat layout = layout_of(call.input);
  if (call.residual) {
    // The dtype of norm(input) + residual: under autocast a residual is often wider than the input.
    const auto dtype = c10::promoteTypes(call.input.scalar_type(), call.residual->scalar_type());
    call.input = call.input.to(dtype);
    call.residual = call.residual->to(dtype).contiguous(layout);
  }
  call.input = call.input.contiguous(layout);
  return SyncBatchNorm::start(call);
}

}  // namespace

TORCH_LIBRARY_IMPL(syncnorm, CompositeImplicitAutograd, m) {
  m.impl("sync_batch_norm", by_name(sync_batch_norm));
}

}  // namespace syncnorm::batch_norm
