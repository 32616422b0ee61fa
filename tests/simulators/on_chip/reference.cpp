// Each result is held against the stored values that it was computed from, which are checked in
// their turn. So the only errors to allow for are float32 arithmetic and one rounding.
#include "reference.h"

#include "expected.h"

namespace {

double count_of(const std::deque<Step>& steps) {
  double count = 0.;
  for (const Step& step : steps) count += step.count();
  return count;
}

void check_statistics(const std::deque<Step>& steps) {
  const Layer& layer = steps[0].layer;
  const double count = count_of(steps);
  std::vector<Expected> means(layer.channels);
  std::vector<double> variances(layer.channels);
  for (const Step& step : steps) {
    for (int64_t i = 0; i < step.input.size; ++i) {
      if (!step.counts(i)) continue;
      means[step.channel_of(i)].add(step.input[i] / count, fabs(step.input[i]) / count);
    }
  }
  for (const Step& step : steps) {
    for (int64_t i = 0; i < step.input.size; ++i) {
      if (!step.counts(i)) continue;
      const double centred = step.input[i] - means[step.channel_of(i)].value;
      variances[step.channel_of(i)] += centred * centred / count;
    }
  }
  const double share = layer.cumulative ? 1. / (kBatchesBefore + 1) : kMomentum;
  const Step* first_to_track = nullptr;
  for (const Step& step : steps) {
    const bool tracks = layer.tracks && step.approach.runs_kernels() && count > 1;
    for (int channel = 0; channel < layer.channels; ++channel) {
      const double invstd = 1. / sqrt(variances[channel] + kEps);
      require_close("mean", channel, step.moments, means[channel]);
      require_close("invstd", layer.channels + channel, step.moments, {invstd, invstd});
      if (!tracks) continue;
      const double mean =
          std::lerp(double{running_mean_before(channel)}, means[channel].value, share);
      const double unbiased = variances[channel] * count / (count - 1.);
      const double variance = std::lerp(double{running_var_before(channel)}, unbiased, share);
      require_close("running_mean", channel, step.running_mean, {mean, means[channel].terms});
      require_close("running_var", channel, step.running_var, {variance, variance});
    }
    REQUIRE(step.moments.bits() == steps[0].moments.bits());
    REQUIRE(tracks ? step.batches_tracked == kBatchesBefore + 1 : step.tracked_nothing());
    if (tracks && !first_to_track) first_to_track = &step;
    if (tracks) REQUIRE(step.running_bits() == first_to_track->running_bits());
  }
}

// True, after a check, where `result` is padding.
bool is_padding(const Step& step, const Tensor& result, int64_t element) {
  REQUIRE(step.counts(element) || result[element] == 0.);
  return !step.counts(element);
}

void check_output(const Step& step) {
  for (int64_t i = 0; i < step.output.size; ++i) {
    if (is_padding(step, step.output, i)) continue;
    const double z = step.normalised(i), terms = fabs(z) + 1.;  // the bias and the residual
    require_close("output", i, step.output, {activated(step.layer.activation, z), terms});
  }
}

// What the activation was given, with float32's roundings.
float rounded_normalised(const Step& step, int64_t element) {
  const int channel = step.channel_of(element);
  const float centred = step.input[element] - step.moments[channel];
  const float scale = step.gain(channel) * step.moments[step.layer.channels + channel];
  const float added = step.layer.has_residual ? step.residual[element] : 0.;
  return fmaf(fmaf(centred, scale, step.offset(channel)), step.sample_scale(element), added);
}

// At a kink, the output says which side the forward pass took, if it can.
double activation_slope(const Step& step, int64_t element) {
  const Activation activation = step.layer.activation;
  if (activation.output_keeps_sign()) return derivative(activation, NAN, step.output[element]);
  if (!activation.is_present()) return 1.;
  return derivative(activation, step.normalised(element), rounded_normalised(step, element));
}

Expected gated_gradient(const Step& step, int64_t element) {
  const double grad = step.grad_output[element];
  return {grad * activation_slope(step, element), fabs(grad)};
}

// What reaches the norm's result of a gradient before the activation.
Expected scaled(const Step& step, int64_t element, Expected grad) {
  return {grad.value * step.sample_scale(element), grad.terms * step.sample_scale(element)};
}

// (x - mean) * invstd
Expected standardised(const Step& step, int64_t element) {
  const int channel = step.channel_of(element);
  if (step.layer.saved != Saved::kOutput) {
    const double centred = step.input[element] - step.moments[channel];
    const double value = centred * step.moments[step.layer.channels + channel];
    return {value, fabs(value)};
  }
  const double z = step.output[element] / activation_slope(step, element);
  const double added =
      step.offset(channel) + (step.layer.has_residual ? step.residual[element] : 0);
  return {(z - added) / step.gain(channel), (fabs(z) + 1.) / fabs(step.gain(channel))};
}

struct GradientSums {
  Expected plain, weighted;
};

void add_gradient_sums(const Step& step, std::vector<GradientSums>& sums) {
  for (int64_t i = 0; i < step.input.size; ++i) {
    if (!step.counts(i)) continue;
    const Expected grad = scaled(step, i, gated_gradient(step, i)), x = standardised(step, i);
    sums[step.channel_of(i)].plain.add(grad.value, grad.terms);
    sums[step.channel_of(i)].weighted.add(grad.value * x.value, grad.terms * x.terms);
  }
}

void check_local_gradients(const Step& step) {
  std::vector<GradientSums> sums(step.layer.channels);
  add_gradient_sums(step, sums);
  for (int channel = 0; step.layer.affine && channel < step.layer.channels; ++channel) {
    require_close("grad_bias", channel, step.grad_bias, sums[channel].plain);
    require_close("grad_weight", channel, step.grad_weight, sums[channel].weighted);
  }
  for (int64_t i = 0; step.layer.has_grad_residual() && i < step.input.size; ++i) {
    if (is_padding(step, step.grad_residual, i)) continue;
    require_close("grad_residual", i, step.grad_residual, gated_gradient(step, i));
  }
}

void check_grad_input(const Step& step, const std::vector<GradientSums>& sums, double count) {
  // dz is read back as it was rounded for the residual, but not by the stage that inverts the
  // output.
  const bool recomputes =
      step.approach.route != Route::kOnChip && step.layer.saved == Saved::kOutput;
  for (int64_t i = 0; i < step.input.size; ++i) {
    if (is_padding(step, step.grad_input, i)) continue;
    const int channel = step.channel_of(i);
    const auto& [plain, weighted] = sums[channel];
    const Expected x = standardised(step, i);
    Expected grad = gated_gradient(step, i);
    if (step.layer.has_grad_residual() && !recomputes) grad.value = step.grad_residual[i];
    grad = scaled(step, i, grad);
    grad.add(-plain.value / count, plain.terms / count);
    grad.add(-x.value * weighted.value / count, x.terms * weighted.terms / count);
    const double scale = step.gain(channel) * step.moments[step.layer.channels + channel];
    if (count == 1.) grad = {};  // however dz was rounded
    require_close("grad_input", i, step.grad_input, {grad.value * scale, grad.terms * fabs(scale)});
  }
}

void check_messages(const Step& step, const std::vector<GradientSums>& sums, double count,
                    double ranks) {
  const int channels = step.layer.channels;
  const double* const message = step.backward_message.data();
  for (int channel = 0; channel < channels; ++channel) {
    const double weighted = message[channels + channel] * step.moments[channels + channel];
    require_close("first sum", channel, message[channel], sums[channel].plain);
    require_close("second sum", channel, weighted, sums[channel].weighted);
  }
  const std::vector<double> trailer{count, ranks, ranks * step.tag, ranks * step.tag * step.tag};
  for (const double* each : {message, step.forward_message.data()}) {
    REQUIRE(std::equal(trailer.begin(), trailer.end(), each + 2 * channels));
  }
}

}  // namespace

double2 gradient_terms(const Step& step, int64_t element) {
  const double grad = gated_gradient(step, element).value;
  const double invstd = step.moments[step.layer.channels + step.channel_of(element)];
  return {grad, grad * standardised(step, element).value / invstd};
}

void require_correct(const std::deque<Step>& steps) {
  check_statistics(steps);
  std::vector<GradientSums> sums(steps[0].layer.channels);
  for (const Step& step : steps) add_gradient_sums(step, sums);
  for (const Step& step : steps) {
    if (step.approach.runs_kernels()) {
      check_local_gradients(step);
      check_output(step);
      check_grad_input(step, sums, count_of(steps));
    }
    if (step.approach.route != Route::kOnChip) {
      check_messages(step, sums, count_of(steps), steps.size());
    }
  }
}
