// The words for an exchange that has gone wrong. Python hands down the layers' names beforehand, so
// that any thread can word an error without it.
#pragma once

#include <c10/util/StringUtil.h>

#include <cmath>
#include <map>
#include <mutex>
#include <set>

#include "batch_norm/comm/mismatch.h"

namespace syncnorm::batch_norm {

class LayerNames {
 public:
  static LayerNames& instance() {
    static auto* const names = new LayerNames;  // backward's threads may outlive the statics
    return *names;
  }

  void add(int64_t tag, const char* name) {
    const std::lock_guard lock(mutex_);
    names_[tag].insert(name);
  }

  // Of a forward or a backward tag. Empty if no layer of this process has it.
  std::string joined(int64_t tag) {
    const std::lock_guard lock(mutex_);
    const auto found = names_.find(tag - tag % 2);
    return found == names_.end() ? "" : c10::Join(" or ", found->second);
  }

 private:
  std::mutex mutex_;
  std::map<int64_t, std::set<std::string>> names_;
};

inline std::string describe(int64_t tag, std::optional<int64_t> channels = {}) {
  const std::string names = LayerNames::instance().joined(tag);
  return c10::str("the ", tag % 2 ? "backward" : "forward", " of ",
                  names.empty() ? "an unnamed layer" : "layer " + names,
                  channels ? c10::str(" (", *channels, " channels)") : "");
}

inline std::string explain_mismatch(const kernels::batch_norm::Mismatch& mismatch) {
  // If k ranks sent one other tag, at a distance d from ours, these are k * d and k * d^2.
  const long double tag = mismatch.own_tag;  // wide enough to keep them exact
  const auto& [ranks, tags, squares] = mismatch.sums;
  const long double first = tags - ranks * tag;
  const long double second = squares - 2 * tag * tags + ranks * tag * tag;
  const long double distance = second / first, other = tag + distance;
  const bool is_one_tag = std::fmod(second, first) == 0 && std::fmod(first, distance) == 0 &&
                          other >= 0 && other <= INT_MAX;
  const std::string others =
      is_one_tag && !LayerNames::instance().joined(other).empty()
          ? c10::str(first / distance, " of the group's ", ranks, " ranks ran ", describe(other))
          : "other ranks were elsewhere";
  return c10::str("syncnorm: ranks mixed the statistics of different layers. This rank ran ",
                  describe(mismatch.own_tag), " while ", others,
                  ". No running statistics took them in. Every rank must call the same training "
                  "layers in the same order, forward and backward. SYNCNORM_DEBUG=1 says more.");
}

}  // namespace syncnorm::batch_norm
