// Makes launches that share memory run one after another, whichever streams they go to.
#pragma once

#include <mutex>

#include "common/api.h"

namespace syncnorm::kernels {

// For one device, which must be current. No event can cross a capture's edge, so whoever replays a
// graph orders it.
class SYNCNORM_API LaunchOrder {
 public:
  // Lasts until its launch has been queued, and keeps other threads waiting meanwhile.
  struct SYNCNORM_API Turn {
    std::unique_lock<std::mutex> lock;
    void* stream = nullptr;
    void* event = nullptr;  // to record after the launch, or null

    Turn() = default;
    Turn(Turn&&) = default;
    ~Turn();
  };

  // The queue's next launch will run after that of the last turn.
  Turn next_turn(const Queue& queue);

  // Ask during a turn.
  bool was_captured() const { return last_captured_.event; }

 private:
  struct LastTurn {
    void* event = nullptr;  // a cudaEvent_t, from the first turn on
    bool is_recorded = false;
    void* stream = nullptr;
    unsigned long long capture = 0;
  };

  std::mutex mutex_;
  LastTurn last_eager_, last_captured_;
};

}  // namespace syncnorm::kernels
