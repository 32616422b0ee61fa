// This rank's end of each group's peer exchange. syncnorm/_exchange/peers.py maps the buffers.
#pragma once

#include <unistd.h>

#include <iostream>
#include <thread>

#include "batch_norm/comm/workspace.h"
#include "batch_norm/preload.h"
#include "ops/batch_norm/rendezvous.h"
#include "ops/common/cuda_scope.h"

namespace syncnorm::batch_norm {

struct PeerGroup {
  c10::weak_intrusive_ptr<c10d::ProcessGroup> group;  // keeps a later group off its address
  c10::Device device;
  std::unique_ptr<native::PeerComm> comm;
  double timeout_seconds;
  std::vector<int64_t> global_ranks;
  bool has_watchdog = false;

  std::string explain(const native::PeerFailure& failure) const {
    const std::string cause =
        failure.rank_channels
            ? c10::str("was in a layer of ", failure.rank_channels, " channels")
            : c10::str("did not come within ", timeout_seconds,
                       " s (the group's timeout, or SYNCNORM_PEER_TIMEOUT). It may have died, run "
                       "out of data or skipped a layer");
    return c10::str("syncnorm: the peer exchange failed in ",
                    describe(failure.tag, failure.channels), ": rank ",
                    global_ranks.at(failure.rank), " ", cause,
                    ". The results since then are NaN, no running statistics took them in, and "
                    "this group can't use exchange='peer' again.");
  }
};

// A loop that only replays a CUDA graph makes no call that could raise, so a thread prints the
// failures of the groups that have been captured.
class Watchdog {
 public:
  static Watchdog& instance() {
    static auto* const watchdog = new Watchdog;  // its thread outlives the statics
    return *watchdog;
  }

  void add(const PeerGroup& peers) {
    const std::lock_guard lock(mutex_);
    groups_.push_back(&peers);
  }

 private:
  Watchdog() {
    // Replays don't wait after a failure, so the program may end before the next poll. Handlers run
    // in reverse order, so this precedes CUDA's, which frees the memory that a poll reads.
    std::atexit([] {
      const bool is_forked_child = getpid() != instance().process_;
      if (!is_forked_child) instance().poll(/*is_last=*/true);
    });
    std::thread([this] {
      while (poll(/*is_last=*/false)) std::this_thread::sleep_for(std::chrono::seconds(1));
    }).detach();
  }

  // Returns false once the last poll is over.
  bool poll(bool is_last) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(stopped_, stopped_ || is_last)) return false;
    std::erase_if(groups_, [](const PeerGroup* peers) {
      const bool was_destroyed = peers->group.expired();
      const auto failure = peers->comm->failure();
      if (failure) std::cerr << peers->explain(*failure) + "\n";
      return failure || was_destroyed;
    });
    return true;
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  bool stopped_ = false;
  std::vector<const PeerGroup*> groups_;
};

inline PeerGroup connect_group(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                               const std::string& name, const Tensor& like) {
  const auto [addresses, seconds, global_ranks] = connect_peers(name, like, /*has_kernels=*/true);
  const auto buffers =
      c10::fmap(addresses, [](int64_t address) { return reinterpret_cast<void*>(address); });
  return {.group = c10::weak_intrusive_ptr(group),
          .device = like.device(),
          .comm = std::make_unique<native::PeerComm>(group->getRank(), group->getSize(),
                                                     buffers.data(), seconds),
          .timeout_seconds = seconds,
          .global_ranks = global_ranks};
}

// The first call for a group sets it up with the other ranks. Raises once an exchange has failed.
inline native::Lease peer_workspace(const std::string& name, const Tensor& like,
                                    const CudaScope& scope, Group group = {}) {
  // Never freed: backward's threads and the watchdog may outlive the statics.
  static auto& known = *new std::map<const c10d::ProcessGroup*, PeerGroup>;
  static auto& mutex = *new std::mutex;

  native::preload_peer_kernels(scope.queue);  // before the set-up, whose test exchange is timed
  if (!group) group = torch_compat::group_named(name);
  std::unique_lock lock(mutex);
  auto found = known.find(group.get());
  if (found == known.end()) {
    lock.unlock();  // Python may run any thread meanwhile
    PeerGroup connected = connect_group(group, name, like);
    lock.lock();
    found = known.emplace(group.get(), std::move(connected)).first;
  }
  PeerGroup& peers = found->second;
  lock.unlock();
  TORCH_CHECK(peers.device == like.device(), "syncnorm: exchange='peer' was set up on ",
              peers.device, " for this group, but the input is on ", like.device());
  const auto failure = peers.comm->failure();
  TORCH_CHECK(!failure, peers.explain(*failure));
  native::Lease lease = peers.comm->workspace_for(scope.queue);
  if (lease.workspace.ranks > 1 && peers.comm->was_captured() &&
      !std::exchange(peers.has_watchdog, true)) {
    Watchdog::instance().add(peers);
  }
  return lease;
}

}  // namespace syncnorm::batch_norm
