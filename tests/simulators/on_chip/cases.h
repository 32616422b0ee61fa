// Random layers, and random ways for a rank to run one.
#pragma once

#include <string>

#include "batch_norm/on_chip/launches.h"

using namespace syncnorm::kernels;
using namespace syncnorm::kernels::batch_norm;

// What backward is given to undo the activation with.
enum class Saved { kInput, kInputAndResidual, kInputAndOutput, kOutput };

// What all ranks have in common.
struct Layer {
  int channels;
  DType dtype, parameter_dtype;
  Activation activation;
  bool has_residual, affine, tracks, cumulative;
  Saved saved;
  std::optional<DType> scale_dtype;  // if it has a sample scale
  bool masked;

  bool has_grad_residual() const { return has_residual && (activation.is_present() || masked); }
  bool backward_reads_residual() const {
    return saved == Saved::kInputAndResidual || (saved == Saved::kOutput && has_residual);
  }
};

enum class Route {
  kOnChip,
  kStagedKernels,  // on a lone rank
  kStaged,         // sums made on the host, and exchange_with_peers
  kEmpty,          // exchange_with_peers alone
};

struct Approach {
  Route route;
  Shape shape;
  on_chip::Plan forward, backward;
  int64_t samples = 1;

  bool runs_kernels() const { return route == Route::kOnChip || route == Route::kStagedKernels; }
};

Layer random_layer();
Layer random_scaled_layer();
Layer random_masked_layer();
// Of up to about 2^size_bits elements.
Approach random_approach(const Layer& layer, Route route, int size_bits);

std::string describe(const Layer& layer);
std::string describe(const Approach& approach);
// Tells the checker which paths of the kernels these take.
void count_paths(const Layer& layer, const Approach& approach);
void count_traversal(const Plan& reduction);
