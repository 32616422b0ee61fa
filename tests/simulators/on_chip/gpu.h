// A simulated GPU with one stream. Launches are queued, and `run_gpus` runs those of all GPUs.
#pragma once

#include <deque>
#include <list>

#include "block.h"
#include "common/api.h"

constexpr size_t kRoomForAll = 1 << 20;

class Gpu {
 public:
  Gpu();
  Gpu(const Gpu&) = delete;
  ~Gpu();

  syncnorm::kernels::Queue queue() { return {this, {}}; }
  void enqueue(Launch launch, bool one_block_at_a_time);
  // These take their places in the stream too.
  void hold_until(std::function<bool()> condition);
  void then(std::function<void()> action);

  bool only_last_block_is_resident() const;

  size_t room = kRoomForAll;  // for resident blocks, which start in the order of their indices
  // Kernels that ask for no shared memory then run one block at a time, as the stages must, since
  // all their blocks have the same static variables.
  bool runs_stages = false;
  bool needs_loaded_kernels = false;  // in the launches that are queued meanwhile

 private:
  friend void run_gpus(uint64_t);
  bool advance(const Launch& launch, size_t room);

  std::deque<std::function<bool()>> stream_;  // each is called until it says that it is over
  std::list<Block> resident_;
  unsigned started_ = 0;
};

// Until every stream is empty. The clock moves on by `turn_ns` with each thread's turn.
void run_gpus(uint64_t turn_ns);
uint64_t now_ns();
// Of the clock that the kernels read, and not of `now_ns`.
void set_clock_back(uint64_t ns);
