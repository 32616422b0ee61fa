// How the host learns, without waiting for the device, that ranks exchanged different layers' sums.
#pragma once

#include <optional>

#include "common/api.h"

namespace syncnorm::kernels::batch_norm {

// A message's last values. A tag identifies a layer and a direction; see syncnorm/_exchange/.
struct TagSums {
  double ranks;  // those whose layer has a name
  double tags;
  double squares;
};

constexpr int kTagValues = 3;
constexpr int kFirstNamedTag = 2;

struct Mismatch {
  int own_tag;
  TagSums sums;
};

struct Report {
  Mismatch mismatch;
  int pending;
};

// One for each device. A mismatch halts the updates of running statistics.
struct MismatchFlag {
  // In device memory. Set from a mismatch until the host has seen it, so that the layers downstream
  // don't track its results either.
  int* halted;
  Report* report;  // in pinned host memory
};

// `device` must be current.
SYNCNORM_API MismatchFlag mismatch_flag_of(int device);

// The first mismatch that no call has returned yet. Work queued after this tracks statistics again.
SYNCNORM_API std::optional<Mismatch> take_mismatch(const MismatchFlag& flag, const Queue& queue);

// For stages that aren't these kernels: reports a mismatch, and sets `ranks` to -1 while halted.
SYNCNORM_API void check_tags(TagSums* sums, int own_tag, const MismatchFlag& flag,
                             const Queue& queue);

}  // namespace syncnorm::kernels::batch_norm
