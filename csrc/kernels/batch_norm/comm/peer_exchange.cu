// The peer exchange between two stages. It sends the same packets as the on-chip kernels, so some
// ranks of a group may run those while others run the stages.
#include <algorithm>
#include <cmath>

#include "batch_norm/comm/packets.cuh"
#include "batch_norm/preload.h"
#include "common/launch.cuh"

namespace syncnorm::kernels::batch_norm {
namespace {

constexpr int kThreads = 512;
constexpr int kTries = 64;

// For `count` channels from `first`. It has one block, so that waiting leaves the GPU to other
// streams. It doesn't call launch_dependents, or the next kernel's blocks would fill the GPU.
__global__ void __launch_bounds__(kThreads)
    peer_exchange_kernel(double* const message, const int channels, const int first,
                         const int count, const int tag,
                         const __grid_constant__ Workspace workspace) {
  __shared__ Epoch epoch;
  double* const sums[] = {message + first, message + channels + first};
  double* const trailer = message + int64_t{2} * channels;
  const auto own_sums = [&](int channel) {
    return channel < count ? double2{sums[0][channel], sums[1][channel]} : double2{};
  };
  warm_up(workspace);
  await_previous_kernel();
  double2 outgoing = own_sums(threadIdx.x);  // loaded while the epoch is being fetched
  const double own_count = trailer[0];
  if (threadIdx.x == 0) epoch = Transport::epoch_from(Transport::arrive(workspace));
  __syncthreads();
  const Transport transport(workspace, epoch);

  if (threadIdx.x == kThreads - 1) transport.send_header(own_count, tag, channels);
  for (int channel = threadIdx.x; channel < count; channel += kThreads) {
    const double2 next = own_sums(channel + kThreads);
    transport.send_channel(channel, outgoing);
    outgoing = next;
  }

  HeaderSums headers{};
  Stopwatch stopwatch;
  bool failed = false;
  while (!failed) {
    // The last warp takes the headers, since it is the likeliest to have no channels.
    bool complete = threadIdx.x < kThreads - kWarpSize ||
                    transport.receive_headers(tag, channels, kTries, headers);
    for (int channel = threadIdx.x; complete && channel < count; channel += kThreads) {
      double2 total;
      complete = transport.receive_channel(channel, kTries, total);
      sums[0][channel] = total.x, sums[1][channel] = total.y;
    }
    if (__syncthreads_and(complete)) break;
    failed = __syncthreads_or(threadIdx.x == 0 &&
                              transport.gives_up(stopwatch.elapsed_ns(), tag, channels, 0, count));
  }
  for (int channel = threadIdx.x; failed && channel < count; channel += kThreads) {
    sums[0][channel] = sums[1][channel] = NAN;
  }
  if (threadIdx.x == kThreads - 1 && first + count == channels && !failed) {
    trailer[0] = headers.count;
    memcpy(trailer + 1, &headers.tags, sizeof(TagSums));
  }
}

}  // namespace

void exchange_with_peers(double* message, int channels, int tag, const Workspace& workspace,
                         const Queue& queue) {
  for (int first = 0; first < channels; first += kWorkspaceChannels) {
    launch(peer_exchange_kernel, 1, kThreads, 0, queue, message, channels, first,
           std::min(channels - first, kWorkspaceChannels), tag, workspace);
  }
}

void load_peer_exchange() { load_kernels(peer_exchange_kernel); }

}  // namespace syncnorm::kernels::batch_norm
