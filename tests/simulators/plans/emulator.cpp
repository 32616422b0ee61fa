#include "emulator.h"

#include <algorithm>
#include <map>
#include <span>

#include "checker.h"
#include "common/arithmetic.h"
#include "common/launch.cuh"

using syncnorm::kernels::kWarpSize;
using syncnorm::kernels::thread_rank;

namespace {

// The same on every architecture from sm_80 to sm_100.
constexpr unsigned kMostThreads = 1024;
constexpr unsigned kMostBlocks = 0x7fffffff;
constexpr unsigned kLargestPortableCluster = 8;
constexpr size_t kSharedBytesWithoutAsking = 48 * 1024;

alignas(16) std::byte dynamic_shared[256 * 1024];  // room for any device's, and for an overrun
size_t launch_bytes;
const Emulation* current;
std::map<const void*, size_t> shared_bytes_asked_for;
bool dry_run;
int barriers_passed;
std::vector<unsigned> shuffled_words[kWarpSize];

void check_cluster(const cudaLaunchConfig_t& config, dim3 cluster) {
  REQUIRE(cluster.x <= kLargestPortableCluster && cluster.y == 1 && cluster.z == 1);
  REQUIRE(queue().limits.resident_clusters[cluster.x] > 0);
  REQUIRE(config.gridDim.x % cluster.x == 0);
}

void check_launch(const cudaLaunchConfig_t& config, const void* kernel) {
  const KernelBounds bounds = current->bounds_of(kernel);
  const int64_t threads = int64_t{config.blockDim.x} * config.blockDim.y;
  REQUIRE(threads > 0 && threads <= kMostThreads);
  REQUIRE(threads <= bounds.threads);
  REQUIRE(config.gridDim.x > 0 && config.gridDim.x <= kMostBlocks);

  const size_t device_bytes = queue().limits.shared_bytes;
  const size_t allowed_bytes = shared_bytes_asked_for.contains(kernel)
                                   ? shared_bytes_asked_for[kernel]
                                   : kSharedBytesWithoutAsking - bounds.static_shared_bytes;
  REQUIRE(bounds.static_shared_bytes + allowed_bytes <= device_bytes);
  REQUIRE(bounds.static_shared_bytes <= kSharedBytesWithoutAsking);
  REQUIRE(config.dynamicSmemBytes <= allowed_bytes);

  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == cudaLaunchAttributeClusterDimension) {
      check_cluster(config, attribute.val.clusterDim);
    }
  }
}

void run_as(unsigned rank, const std::function<void()>& run_thread) {
  threadIdx = {rank % blockDim.x, rank / blockDim.x};
  barriers_passed = 0;
  shuffled_words[rank % kWarpSize].clear();
  run_thread();
}

// From the last thread to the first, so that a shuffle down finds its word waiting.
int run_block_and_count_barriers(const std::function<void()>& run_thread) {
  for (unsigned rank = blockDim.x * blockDim.y; rank-- > 0;) run_as(rank, run_thread);
  return barriers_passed;
}

void run_grid(const std::function<void()>& run_thread) {
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    if (current->dry_runs) {
      dry_run = true;
      int runs = 1;
      while (runs < run_block_and_count_barriers(run_thread)) ++runs;
      dry_run = false;
    }
    run_block_and_count_barriers(run_thread);
    for (CheckedBuffer* buffer : current->buffers) buffer->end_block();
  }
  for (CheckedBuffer* buffer : current->buffers) buffer->end_launch();
}

void run_ends_of_grid(const std::function<void()>& run_thread) {
  std::vector<unsigned> blocks{0, gridDim.x - 1};
  if (current->main_blocks > 0) blocks.push_back(gridDim.x - current->main_blocks);
  for (const unsigned block : blocks) {
    blockIdx.x = block;
    for (const unsigned rank : {0u, blockDim.x * blockDim.y - 1}) run_as(rank, run_thread);
  }
}

}  // namespace

void syncnorm::kernels::allow_shared_bytes(const void* kernel, int bytes, int /*device*/) {
  shared_bytes_asked_for[kernel] = bytes;
}

void* dynamic_shared_memory() { return dynamic_shared; }

void require_within_launch_bytes(const void* object, size_t bytes) {
  const size_t offset =
      reinterpret_cast<uintptr_t>(object) - reinterpret_cast<uintptr_t>(dynamic_shared);
  REQUIRE(offset >= sizeof(dynamic_shared) || offset + bytes <= launch_bytes);
}

void __syncthreads() { ++barriers_passed; }

unsigned __shfl_down_sync(unsigned, unsigned word, int distance) {
  if (current->threads != Threads::kAll) return 0;
  const int lane = thread_rank() % kWarpSize;
  const size_t turn = shuffled_words[lane].size();
  shuffled_words[lane].push_back(word);
  return lane + distance < kWarpSize ? shuffled_words[lane + distance].at(turn) : word;
}

void emulate_launch(const cudaLaunchConfig_t& config, const void* kernel,
                    const std::function<void()>& run_thread) {
  check_launch(config, kernel);
  if (current->threads == Threads::kNone) return;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  launch_bytes = config.dynamicSmemBytes;

  constexpr std::byte kUntouched{0xa5};
  constexpr size_t kGuardBytes = 8 * 1024;
  const auto guard = std::span(dynamic_shared).subspan(config.dynamicSmemBytes, kGuardBytes);
  std::ranges::fill(guard, kUntouched);
  current->threads == Threads::kAll ? run_grid(run_thread) : run_ends_of_grid(run_thread);
  const bool stayed_within_shared_bytes = std::ranges::count(guard, kUntouched) == kGuardBytes;
  REQUIRE(stayed_within_shared_bytes);
}

void emulate(const Emulation& emulation, const std::function<void()>& body) {
  current = &emulation;
  body();
  current = nullptr;
}

bool in_dry_run() { return dry_run; }
