// The array that a batch norm kernel is given, and the two orders in which threads can read it.
#pragma once

#include "common/api.h"
#include "common/arithmetic.h"

namespace syncnorm::kernels::batch_norm {

// A dense [rows][channels][plane] array. NCHW is {N, C, H*W}; channels_last is {N*H*W, C, 1}.
struct Shape {
  int64_t rows;
  int64_t channels;
  int64_t plane;

  SYNCNORM_HOST_DEVICE int64_t row_elements() const { return channels * plane; }
  SYNCNORM_HOST_DEVICE int64_t elements() const { return rows * row_elements(); }
  SYNCNORM_HOST_DEVICE int64_t values_per_channel() const { return rows * plane; }
};

struct Problem {
  Shape shape;
  DType dtype;
  bool aligned;  // every tensor starts on a multiple of kVectorBytes, as does any scaled sample
  // For group norm's stages: this many arrays of the shape, whose plane is then 1, lie end to end.
  // Each has channels of its own, numbered on from those of the one before.
  int64_t samples = 1;
};

enum class Traversal {
  kColumns,  // the array is a matrix, and a thread keeps the same few columns in every row
  kPlanes,   // a thread's vectors lie within one channel's planes, but for the lanes at their edges
};

constexpr int kMinPlane = 32;  // smaller planes are traversed as columns

}  // namespace syncnorm::kernels::batch_norm
