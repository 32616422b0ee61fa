// The peer exchange between two stages. It writes the same letters as the on-chip kernels, so the
// ranks of a group needn't take the same route.
#include <algorithm>
#include <cmath>

#include "batch_norm/comm/packets.cuh"
#include "common/launch.cuh"

namespace syncnorm::kernels::batch_norm {
namespace {

constexpr int kThreads = 512;
constexpr int kTries = 64;

// For `count` channels from `first`. One block, so that waiting leaves the GPU to other streams;
// nor does it admit the next kernel, whose blocks would wait in its place.
__global__ void __launch_bounds__(kThreads)
    peer_exchange_kernel(double* const message, const int channels, const int first,
                         const int count, const int tag,
                         const __grid_constant__ Workspace workspace) {
  __shared__ Mail::Number number;
  double* const sums[] = {message + first, message + channels + first};
  double* const trailer = message + int64_t{2} * channels;
  const auto own_sums = [&](int channel) {
    return channel < count ? double2{sums[0][channel], sums[1][channel]} : double2{};
  };
  warm_up(workspace);
  await_previous_kernel();
  double2 outgoing = own_sums(threadIdx.x);  // loaded while the number is being fetched
  const double own_count = trailer[0];
  if (threadIdx.x == 0) number = Mail::number_from(Mail::arrive(workspace));
  __syncthreads();
  const Mail mail(workspace, number);
  const uint64_t start = nanoseconds();

  if (threadIdx.x == kThreads - 1) mail.send_header(own_count, tag, channels);
  for (int channel = threadIdx.x; channel < count; channel += kThreads) {
    const double2 next = own_sums(channel + kThreads);
    mail.send_channel(channel, outgoing);
    outgoing = next;
  }

  Roll roll{};
  bool failed = false;
  while (!failed) {
    // The last warp takes the headers, since it is the likeliest to have no channels.
    bool complete =
        threadIdx.x < kThreads - kWarpSize || mail.receive_headers(tag, channels, kTries, roll);
    for (int channel = threadIdx.x; complete && channel < count; channel += kThreads) {
      double2 total;
      complete = mail.receive_channel(channel, kTries, total);
      sums[0][channel] = total.x, sums[1][channel] = total.y;
    }
    if (__syncthreads_and(complete)) break;
    failed = __syncthreads_or(threadIdx.x == 0 &&
                              mail.gives_up(nanoseconds() - start, tag, channels, 0, count));
  }
  for (int channel = threadIdx.x; failed && channel < count; channel += kThreads) {
    sums[0][channel] = sums[1][channel] = NAN;
  }
  if (threadIdx.x == kThreads - 1 && first + count == channels && !failed) {
    trailer[0] = roll.count;
    memcpy(trailer + 1, &roll.tags, sizeof(TagSums));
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

}  // namespace syncnorm::kernels::batch_norm
