// Autograd doesn't check a saved tensor's version under saved-tensor hooks, as in a checkpoint. A
// backward from an output that has been overwritten would then be wrong without a word.
//
// The hooks may hand back the tensor, an alias, a checkpoint's repeat of it or a copy. Only a copy
// is safe from later changes, and only a copy lies in memory that no forward has guarded.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>

#include "ops/common/records.h"
#include "ops/common/torch_compat.h"

namespace syncnorm {

// The version counters of tensors, by their place in memory. It keeps none of that memory alive.
class GuardedMemory {
 public:
  static GuardedMemory& instance() {
    static auto* const guarded = new GuardedMemory;  // backward's threads may outlive the statics
    return *guarded;
  }

  // Returns the tensor's version.
  int64_t add(const Tensor& tensor) {
    const std::lock_guard lock(mutex_);
    const c10::VariableVersion counter = torch_compat::version_counter(tensor);
    const int64_t version = counter.current_version();
    entries_.try_emplace(place_of(tensor), Entry{counter, version});
    if (entries_.size() > 2 * survivors_) {
      std::erase_if(entries_, [](const auto& each) { return each.first.first.expired(); });
      survivors_ = entries_.size();
    }
    return version;
  }

  // A checkpoint may repeat its forward on a copy, whose versions start anywhere.
  bool has_changed(const Tensor& tensor, int64_t saved_version) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(place_of(tensor));
    if (found == entries_.end()) return false;
    const Entry& entry = found->second;
    return entry.counter.current_version() > std::max(saved_version, entry.first_version);
  }

  static bool can_hold(const Tensor& tensor) {
    return tensor.defined() && tensor.has_storage() && !torch_compat::has_symbolic_sizes(tensor);
  }

 private:
  // A storage and an offset. The weak pointer keeps a later storage off this one's address.
  using Place = std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, int64_t>;

  struct Entry {
    c10::VariableVersion counter;
    int64_t first_version;
  };

  static Place place_of(const Tensor& tensor) {
    return {torch_compat::weak_storage(tensor), tensor.storage_offset()};
  }

  std::mutex mutex_;
  std::map<Place, Entry> entries_;
  size_t survivors_ = 0;  // of the last clearing out
};

inline void guard_against_overwrites(torch::autograd::AutogradContext* context, const char* key,
                                     const Tensor& tensor) {
  if (!torch_compat::has_saved_tensor_hooks() || c10::InferenceMode::is_enabled()) return;
  if (!GuardedMemory::can_hold(tensor) || tensor.is_inference()) return;
  context->saved_data[key] = GuardedMemory::instance().add(tensor);
}

inline void check_not_overwritten(torch::autograd::AutogradContext* context, const char* key,
                                  const Tensor& unpacked) {
  const auto saved_version = context->saved_data.find(key);
  if (saved_version == context->saved_data.end() || !GuardedMemory::can_hold(unpacked)) return;
  TORCH_CHECK(!GuardedMemory::instance().has_changed(unpacked, saved_version->second.toInt()),
              "the ", key,
              " of a norm with memory_efficient=True has been modified by an inplace operation");
}

}  // namespace syncnorm
