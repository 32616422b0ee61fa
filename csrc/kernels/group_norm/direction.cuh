// What forward and backward have in common. Each sums over a sample's channels, pools those sums
// into its groups', and maps. on_chip.cuh, staged.cuh and small_planes.cuh move the data, and a
// Direction says what to compute:
//
//   Element, Accumulator, kIsBackward, kMain
//   sources[kMain], result              the result's data may be null
//   sizes, options, moments
//   Parameters, load(channel)            issues the loads; its `get()` gives the Parameters
//   terms(activation, packs, parameters, out)   each lane's term; forward's need only the packs
//   weighted(parameters, sums)           a channel's share of its group's sums
//   pooled(sums)                         two floats, which the map needs of a group
//   keep_pooled(group, sums)             writes those to global memory
//   Constants, constants(parameters, pooled)     in one launch
//   cache_terms(terms, packs)                    in one launch; true if it changed the first pack
//   StagedConstants, staged_constants(gain, group)   otherwise, from what was kept
//   apply(activation, packs, either constants, values)
//
// Backward also has a channel's sums go into the parameters' gradients:
//
//   parameter_terms(invstd, sums)
//   keep_terms(channel, place, terms)    for a later kernel to add up
//   add_up_kept_terms(channel)           as one thread of that kernel
//   publish(channel, sums)               or else, with all of them added up
#pragma once

#include "batch_norm/forward.cuh"
#include "common/channel_vector.cuh"
#include "group_norm/stages.h"

namespace syncnorm::kernels::group_norm {

using batch_norm::Affine;

struct Channel {
  int64_t sample;
  int index;      // within the sample
  int64_t group;  // counted over all samples
};

struct Sizes {
  int64_t samples, channels, groups;  // the last of one sample
  double inverse_count;               // of a group's values
  Divisor by_channels, by_group_channels;

  explicit Sizes(const Problem& problem)
      : samples(problem.samples),
        channels(problem.channels),
        groups(problem.groups),
        inverse_count(1. / (problem.group_channels() * problem.plane)),
        by_channels(problem.channels),
        by_group_channels(problem.group_channels()) {}

  // `number` counts over all samples, as the stages do.
  __device__ Channel channel(int64_t number) const {
    const auto [sample, index] = by_channels.divide(number);
    return {sample, static_cast<int>(index), by_group_channels.divide(number).quotient};
  }

  __device__ batch_norm::ChannelMeans means_of(double2 sums) const {
    return {sums.x * inverse_count, sums.y * inverse_count};
  }

  // Row 0 of `moments` has the means, row 1 the inverse deviations and row 2 the variances.
  __device__ int64_t moment(int row, int64_t group) const { return row * samples * groups + group; }
};

// As a vector over all of its memory, and a channel's place in that.
__device__ inline ChannelVector flattened(const SampleMatrix& matrix) {
  return {matrix.first_row.data, 1, matrix.first_row.dtype};
}

__device__ inline int64_t place_in(const SampleMatrix& matrix, const Channel& channel) {
  return channel.sample * matrix.sample_stride + channel.index * matrix.first_row.stride;
}

// The weight and the bias, with the scale and the shift folded in. It fills a table's entry.
struct alignas(16) Gain {
  float factor, offset;

  // Both directions call this, so that they put a value on the same side of an activation's kink.
  __device__ Affine affine(float mean, float invstd) const {
    return {mean, factor * invstd, offset};
  }
};

// With the loads issued.
struct PendingGain {
  PendingValue weight, bias, scale, shift;

  PendingGain() = default;
  __device__ PendingGain(const Options& options, const Channel& channel)
      : weight(options.weight, channel.index, 1.f),
        bias(options.bias, channel.index),
        scale({}, 0),
        shift({}, 0) {
    // Finding their places takes longer than all the rest.
    if (!options.scale.first_row.data && !options.shift.first_row.data) return;
    scale = {flattened(options.scale), place_in(options.scale, channel)};
    shift = {flattened(options.shift), place_in(options.shift, channel)};
  }

  __device__ Gain get() const {
    const float modulation = 1.f + scale.get();
    return {weight.get() * modulation, fmaf(bias.get(), modulation, shift.get())};
  }
};

// The same two with the group's moments.
struct alignas(16) SavedChannel {
  Affine affine;
  float invstd;
};

struct PendingChannel {
  PendingGain gain;
  float mean, invstd;

  PendingChannel() = default;
  __device__ PendingChannel(const PendingGain& gain, const float* moments, const Sizes& sizes,
                            int64_t group)
      : gain(gain),
        mean(moments[sizes.moment(0, group)]),
        invstd(moments[sizes.moment(1, group)]) {}

  __device__ SavedChannel get() const { return {gain.get().affine(mean, invstd), invstd}; }
};

}  // namespace syncnorm::kernels::group_norm
