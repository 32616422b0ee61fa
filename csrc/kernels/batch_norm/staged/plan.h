// How a staged kernel divides an array among its threads. Plans are pure functions on the host.
#pragma once

#include "batch_norm/problem.h"

namespace syncnorm::kernels::batch_norm {

constexpr int kMapBatch = 4;  // a map over columns has this batch, and one over planes no more

// What tuning may vary. Any choice within the limits below gives a correct plan.
struct Choice {
  int threads;     // a block's threads, at most
  int team;        // threads side by side: across a tile of columns, or along one channel's planes
  int64_t splits;  // reductions: blocks that share one tile's rows, or one channel's planes
  int batch = kMapBatch;  // maps over planes: vectors of each tensor in flight in a thread
  // Reductions whose columns are channels: a tile's splits are a cluster, and merge their own sums.
  // Needs splits <= kMaxCluster and team <= kMaxClusteredTeam.
  bool clustered = false;
  double streamed = 0.;  // reductions over columns: the leading share that L2 is to evict first
  bool counts = false;   // reductions under a mask: a count goes with the sums. Never clustered.
};

constexpr int kMaxThreads = 512;
constexpr int kMaxColumnReductionThreads = 256;  // more would outgrow 48 KiB of shared memory
constexpr int kResidentColumnBlocks = 2;  // the kernel's launch bounds hold its registers to that
constexpr int kMinPlaneThreads = 128;     // in a reduction's block
constexpr int kMaxColumnTeam = 32;
constexpr int kMaxClusteredTeam = 8;
constexpr int kMaxRaggedPlane = 1 << 30;  // a vectorised ragged plane is indexed in 32 bits

struct Plan {
  Shape shape;
  int64_t samples;
  DType dtype;
  Traversal traversal;
  int lanes;        // elements in one access: 16 bytes' worth, or 1
  int folds;        // kColumns: rows of the shape in one row of the matrix
  int64_t width;    // kColumns: elements in a row of the matrix
  int64_t covered;  // elements that the traversal reads; those after them are handled one by one
  int team;         // blockDim.x
  int teams;        // blockDim.y
  int64_t tiles;    // groups of columns, of channels (reduction) or of elements (map)
  int64_t sample_tiles;  // kColumns: those of one sample
  int64_t splits;
  int cluster;  // `splits`, or 1
  int batch;
  int streamed_steps;  // Choice::streamed, in vectors of a thread
  int sums;            // reductions: doubles in a partial sum

  int64_t plane_vectors;  // kPlanes: the most vectors that one plane touches
  Divisor by_channels, by_plane, by_row, by_plane_vectors, by_tiles, by_sample_tiles, by_splits;
  double streamed;  // as chosen, for plans that are to vary this one

  // kPlanes: a plane isn't whole vectors, so some vectors straddle two channels.
  bool ragged() const { return shape.plane % lanes != 0; }

  SYNCNORM_HOST_DEVICE int threads() const { return team * teams; }
  SYNCNORM_HOST_DEVICE int64_t blocks() const { return tiles * splits; }

  // Reductions: how many partial sums the first kernel leaves for each channel.
  SYNCNORM_HOST_DEVICE int64_t partials_per_channel() const {
    return traversal == Traversal::kColumns ? splits * folds * shape.plane : splits;
  }
  // Reductions: each channel is summed within one cluster, so no second kernel is needed.
  bool finishes_in_one_kernel() const {
    return partials_per_channel() == cluster && covered == shape.elements();
  }
  int64_t partial_doubles() const {
    return finishes_in_one_kernel() ? 0 : sums * samples * shape.channels * partials_per_channel();
  }
};

// How many threads of the reduction over these planes fit a multiprocessor, in blocks of
// kMinPlaneThreads. Its registers decide that, and they vary with the pass and the architecture.
// `layout` has only what the problem settles, such as `lanes` and `ragged()`.
using ResidentThreads = int (*)(const Plan& layout, int device);

// A reduction sums over each channel; a map writes one element for each that it reads.
Choice choose_reduction(const Problem& problem, const DeviceLimits& limits,
                        ResidentThreads resident_threads);
double streamed_share(const Problem& problem, const DeviceLimits& limits, int tensors);
SYNCNORM_API Choice choose_map(const Problem& problem, const DeviceLimits& limits);
SYNCNORM_API Plan plan_reduction(const Problem& problem, const Choice& choice);
SYNCNORM_API Plan plan_map(const Problem& problem, const Choice& choice);

}  // namespace syncnorm::kernels::batch_norm
