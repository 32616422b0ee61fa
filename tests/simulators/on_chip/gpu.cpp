#include "gpu.h"

#include <map>

#include "checker.h"
#include "common/arithmetic.h"
#include "common/launch.cuh"
#include "common/signal.cuh"

namespace {

constexpr int kTurnsBetweenDispatches = 64;
constexpr int64_t kTurnsOfAHang = 50'000'000;
constexpr size_t kUnaskedSharedBytes = 42 * 1024;  // 48 KiB, less the stages' static variables

std::list<Gpu*> gpus;
std::map<const void*, size_t> shared_bytes_asked_for;
uint64_t clock_ns = 1;
uint64_t clock_origin_ns = uint64_t{1} << 60;  // about what a GPU's clock reads

}  // namespace

Gpu::Gpu() { gpus.push_back(this); }
Gpu::~Gpu() { gpus.remove(this); }

void Gpu::enqueue(Launch launch, bool one_block_at_a_time) {
  hold_until([=, this] { return advance(launch, one_block_at_a_time ? 1 : room); });
}

void Gpu::hold_until(std::function<bool()> condition) { stream_.push_back(condition); }

void Gpu::then(std::function<void()> action) {
  hold_until([action] { return action(), true; });
}

bool Gpu::only_last_block_is_resident() const {
  return resident_.size() == 1 && resident_.front().index == resident_.front().launch.blocks - 1;
}

bool Gpu::advance(const Launch& launch, size_t room) {
  resident_.remove_if([](const Block& block) { return block.running == 0; });
  if (started_ < launch.blocks && resident_.size() < room) {
    resident_.emplace_back(launch, started_++);
  }
  if (resident_.empty()) started_ = 0;
  return resident_.empty();
}

void run_gpus(uint64_t turn_ns) {
  for (int64_t turns = 0;; turns += kTurnsBetweenDispatches) {
    REQUIRE(turns < kTurnsOfAHang);
    bool busy = false;
    for (Gpu* gpu : gpus) {
      while (!gpu->stream_.empty() && gpu->stream_.front()()) gpu->stream_.pop_front();
      busy |= !gpu->stream_.empty();
    }
    if (!busy) return;
    for (int turn = 0; turn < kTurnsBetweenDispatches; ++turn) run_one_turn(), clock_ns += turn_ns;
  }
}

uint64_t now_ns() { return clock_ns; }
void set_clock_back(uint64_t ns) { clock_origin_ns -= ns; }
uint64_t syncnorm::kernels::nanoseconds() { return clock_origin_ns + clock_ns; }

void syncnorm::kernels::allow_shared_bytes(const void* kernel, int bytes, int /*device*/) {
  shared_bytes_asked_for[kernel] = bytes;
}

int syncnorm::kernels::resident_blocks(const void*, int threads) { return 512 / threads; }

void emulate_launch(const cudaLaunchConfig_t& config, const void* kernel,
                    const std::function<void()>& run_thread) {
  using namespace syncnorm::kernels;
  const dim3 block = config.blockDim;
  REQUIRE(config.gridDim.x > 0 && block.x * block.y * block.z <= 1024 && block.z <= 64);
  const auto asked = shared_bytes_asked_for.find(kernel);
  const bool has_asked = asked != shared_bytes_asked_for.end();
  REQUIRE(config.dynamicSmemBytes <= (has_asked ? asked->second : kUnaskedSharedBytes));
  if (!config.stream) return;

  Gpu& gpu = *static_cast<Gpu*>(config.stream);
  REQUIRE(!gpu.needs_loaded_kernels || loaded_kernels.contains(kernel));
  const bool is_stage = gpu.runs_stages && !has_asked;
  size_t shared_bytes = config.dynamicSmemBytes;
  if (is_stage) {
    shared_bytes = ceil_div(shared_bytes, kVectorBytes) * kVectorBytes;  // to keep it aligned
  } else {
    REQUIRE(block.x % kWarpSize == 0);
  }
  gpu.enqueue({config.gridDim.x, block, shared_bytes, run_thread}, is_stage);
}
