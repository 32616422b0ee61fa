// The communicator that a group's all-reduces run on. syncnorm/_exchange/communicators.py makes and
// owns it.
#pragma once

#include "ops/batch_norm/rendezvous.h"

namespace syncnorm::batch_norm {

using WeakGroup = c10::weak_intrusive_ptr<c10d::ProcessGroup>;

// Unlike its name, which the groups of a restarted job take again, this stands for one group.
// It is never zero.
inline int64_t serial_of(const Group& group) {
  static auto& serials = *new std::map<WeakGroup, int64_t>;
  static auto& mutex = *new std::mutex;
  const std::lock_guard lock(mutex);
  return serials.try_emplace(WeakGroup(group), serials.size() + 1).first->second;
}

// The first call for a group sets it up with the other ranks.
inline Group communicator_of(const Group& group, const std::string& name) {
  // Never freed: backward's threads may outlive the statics. A weak key keeps its address taken.
  static auto& known = *new std::map<WeakGroup, WeakGroup>;
  static auto& mutex = *new std::mutex;

  std::unique_lock lock(mutex);
  if (const auto found = known.find(WeakGroup(group)); found != known.end()) {
    if (Group communicator = found->second.lock()) return communicator;
  }
  lock.unlock();  // Python may run any thread meanwhile
  const std::optional<Group> made = connect_communicator(name);
  if (!made) return group;
  lock.lock();
  std::erase_if(known, [](const auto& entry) { return entry.first.expired(); });
  known.insert_or_assign(WeakGroup(group), WeakGroup(*made));
  return *made;
}

}  // namespace syncnorm::batch_norm
