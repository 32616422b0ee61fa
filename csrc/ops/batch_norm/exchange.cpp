// The operators that communicate. Each stage that makes a message is one operator with its
// exchange, so that a compiler can't part them or copy the message.
#include "batch_norm/comm/workspace.h"
#include "ops/batch_norm/checks.h"
#include "ops/batch_norm/communicator.h"
#include "ops/common/torch_compat.h"

namespace syncnorm::batch_norm {
namespace {

std::string failure_note(const Call& call) {
  return "syncnorm: the exchange failed in " +
         describe(call.tag.expect_int(), call.message_channels()) +
         ". If a rank has died or left, its own output says why; SYNCNORM_DEBUG=1 names it.";
}

void all_reduce(const Call& call, c10d::ProcessGroup& group) try {
  std::vector<Tensor> tensors{*call.message};
  c10d::AllreduceOptions options;
  // NCCL then runs on the current stream: no side stream, no events, and no work to wait for.
  options.asyncOp = false;
  if (const auto work = group.allreduce(tensors, options)) work->wait();
} catch (c10::Error& error) {
  error.add_context(failure_note(call));
  throw;
} catch (const std::runtime_error& error) {  // gloo's
  TORCH_CHECK(false, error.what(), "\n", failure_note(call));
}

// Returns false if there was nothing to do.
bool sum_over_ranks(const Call& call) {
  if (!call.exchanges()) return false;
  check_desync_if_debugging(call, call.message_channels());
  call.route == Route::kPeer
      ? ops::peer_exchange(call)
      : all_reduce(call, *communicator_of(call.process_group(), *call.group));
  return true;
}

void check_tags_if_named(const Call& call) {
  if (call.tag.expect_int() >= native::kFirstNamedTag) ops::check_tags(call);
}

void exchange(Call& call) {
  call.route = Route::kCollective;
  sum_over_ranks(call);
  check_tags_if_named(call);
}

Tensor joint_statistics(Call& call) {
  call.message = ops::statistics(call);
  if (!sum_over_ranks(call)) {
    check_more_than_one_value(call.input);
  } else if (!call.input.is_cuda()) {  // there the output stage checks the tags
    check_tags_if_named(call);
  }
  return *call.message;
}

Gradients joint_gradients(Call& call) {
  Gradients results = ops::parameter_gradients(call);
  call.message = std::get<0>(results);
  // The kernels check the tags as they read the message, which spares a launch.
  const bool kernels_read_it = call.input.is_cuda() && call.input.scalar_type() != at::kDouble;
  if (sum_over_ranks(call) && !kernels_read_it) check_tags_if_named(call);
  return results;
}

// On a GPU a kernel does this, and leaves the error to a later call.
void check_tags_on_host(const Call& call) {
  const Tensor values = call.message->slice(0, -native::kTagValues).cpu().contiguous();
  const auto sums = *static_cast<const native::TagSums*>(values.const_data_ptr());
  const int tag = call.tag.expect_int();
  const bool is_exact = sums.squares < 0x1p53;  // as it is for up to 8,192 ranks
  TORCH_CHECK(tag < native::kFirstNamedTag || !is_exact ||
                  sums.ranks * sums.squares == sums.tags * sums.tags,
              explain_mismatch({tag, sums}));
}

// The peer exchange without our kernels. It still comes to the set-up, to tell the other ranks.
void refuse_peers(const Call& call) {
  connect_peers(*call.group, *call.message, /*has_kernels=*/false);
  TORCH_CHECK(false, "syncnorm: exchange='peer' got a CPU tensor in ",
              describe(call.tag.expect_int()));
}

int64_t receive_buffer_bytes(int64_t ranks) { return native::receive_buffer_bytes(ranks); }

}  // namespace

// No operator, since a dispatch mode around `convert` would intercept one.
extern "C" SYNCNORM_API void syncnorm_name_layer(int tag, const char* name) {
  LayerNames::instance().add(tag, name);
}

TORCH_LIBRARY_IMPL(syncnorm, CompositeExplicitAutograd, m) {
  m.impl("batch_norm_receive_buffer_bytes", receive_buffer_bytes);
  m.impl("batch_norm_exchange", by_name(exchange));
  m.impl("batch_norm_joint_statistics",
         by_name(ops::joint_statistics.cuda_kernel = joint_statistics));
  m.impl("batch_norm_joint_gradients", by_name(ops::joint_gradients.cuda_kernel = joint_gradients));
  m.impl("batch_norm_check_tags", by_name(check_tags_on_host));
  m.impl("batch_norm_peer_exchange", by_name(refuse_peers));
}

}  // namespace syncnorm::batch_norm
