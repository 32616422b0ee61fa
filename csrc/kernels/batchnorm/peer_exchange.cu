// The peer exchange between two stages. It writes the same letters as the on-chip kernels, so the
// ranks of a group needn't take the same route.
#include <algorithm>
#include <cmath>

#include "batchnorm/mail.cuh"
#include "common/launch.cuh"

namespace syncnorm::kernels::batchnorm {
namespace {

constexpr int kThreads = 512;
constexpr int kTries = 64;

// For `count` channels from `first`. One block, so that waiting leaves the GPU to other streams;
// nor does it admit the next kernel, whose blocks would wait in its place.
__global__ void __launch_bounds__(kThreads)
    peer_exchange_kernel(double* const message, const int channels, const int first,
                         const int count, const int tag, const __grid_constant__ Station station) {
  __shared__ Mail::Number number;
  double* const sums[] = {message + first, message + channels + first};
  double* const trailer = message + int64_t{2} * channels;
  await_previous_kernel();
  if (threadIdx.x == 0) number = Mail::number_from(Mail::arrive(station));
  __syncthreads();
  const Mail mail(station, number);
  const uint64_t start = nanoseconds();

  if (threadIdx.x == 0) mail.send_header(trailer[0], tag, channels);
  for (int channel = threadIdx.x; channel < count; channel += kThreads) {
    mail.send_channel(channel, {sums[0][channel], sums[1][channel]});
  }

  Roll roll{};
  bool failed = false;
  while (!failed) {
    bool complete = threadIdx.x >= kWarpSize || mail.receive_headers(tag, channels, kTries, roll);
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
  if (threadIdx.x == 0 && first + count == channels && !failed) {
    trailer[0] = roll.count;
    memcpy(trailer + 1, &roll.tags, sizeof(TagSums));
  }
}

}  // namespace

void exchange_with_peers(double* message, int channels, int tag, const Station& station,
                         const Queue& queue) {
  for (int first = 0; first < channels; first += kStationChannels) {
    launch(peer_exchange_kernel, 1, kThreads, 0, queue, message, channels, first,
           std::min(channels - first, kStationChannels), tag, station);
  }
}

}  // namespace syncnorm::kernels::batchnorm
