#include "common/capture.cuh"
#include "common/launch_order.h"

namespace syncnorm::kernels {

// This can fail only where the launch does too, which raises.
LaunchOrder::Turn::~Turn() {
  if (!lock || !event) return;
  cudaEventRecord(static_cast<cudaEvent_t>(event), static_cast<cudaStream_t>(stream));
}

// An external stream's handle is good only during the call, so its event follows every launch. One
// of torch's own streams gets an event only when a later turn goes to another.
LaunchOrder::Turn LaunchOrder::next_turn(const Queue& queue) {
  const auto stream = static_cast<cudaStream_t>(queue.stream);
  const unsigned long long capture = capture_of(stream).id;
  Turn turn;
  turn.lock = std::unique_lock(mutex_);
  LastTurn& last = capture ? last_captured_ : last_eager_;
  auto event = static_cast<cudaEvent_t>(last.event);
  if (!event) {
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  } else if (last.capture == capture) {
    const auto earlier = static_cast<cudaStream_t>(last.stream);
    if (!last.is_recorded && earlier != stream && capture_of(earlier).id == capture) {
      check_cuda(cudaEventRecord(event, earlier));
      last.is_recorded = true;
    }
    if (last.is_recorded) check_cuda(cudaStreamWaitEvent(stream, event));
  }
  last = {event, queue.is_external, stream, capture};
  if (queue.is_external) turn.stream = stream, turn.event = event;
  return turn;
}

}  // namespace syncnorm::kernels
