#include "step.h"

#include <algorithm>

#include "batch_norm/accumulators.cuh"
#include "batch_norm/forward.cuh"
#include "reference.h"

namespace {

// Few multiprocessors, so that plans have few blocks, and no clusters.
DeviceLimits random_limits() { return {one_of({1, 2, 6})}; }

}  // namespace

Step::Step(const Layer& layer, const Approach& approach)
    : layer(layer), approach(approach), shape(approach.shape) {
  input.fill([&](int64_t i) { return channel_of(i) % 7 - 3 + (1 + channel_of(i) % 3) * noise(); });
  residual.fill([](int64_t) { return noise(); });
  grad_output.fill([](int64_t) { return .25f + noise(); });
  // Enough to pass the kinks at -3, 3 and 6.
  const float reach = layer.activation.fusion() == Fusion::kExtended ? 5.f : 1.f;
  weight.fill([=](int channel) {
    return (channel % 4 == 1 ? -reach : reach) * (.5f + channel % 11 * .1f);
  });
  bias.fill([](int channel) { return channel % 9 * .1f - .4f; });
  if (layer.scale_dtype) scales.fill([](int64_t) { return one_in(3) ? 0.f : 1.f + noise(); });
  if (layer.masked) draw_mask();
  reset();
}

void Step::draw_mask() {
  const int64_t size = shape.values_per_channel(), spare = one_in(3) ? random_below(8) : 0;
  mask_ = static_cast<uint8_t*>(mask_memory_.emplace(size + spare).place(size + spare)) + spare;
  const int64_t run = one_of<int64_t>({1, 5, 37, 37, size});  // of padding, or of values
  const int lone = one_in(12) ? random_below(size) : -1, chances = one_of({2, 2, 5});
  for (int64_t i = 0; i < size; i += run) {
    memset(mask_ + i, lone >= 0 || one_in(chances) ? 0 : one_of({1, 1, 1, 2, 128}),
           min(run, size - i));
  }
  if (lone >= 0) mask_[lone] = 1;
  for (int64_t i = 0; i < input.size; ++i) {
    if (counts(i)) continue;
    for (Tensor* each : {&input, &residual, &grad_output})
      each->set(i, one_of({NAN, INFINITY, 6e4f}));
  }
  reached(count() < 2      ? std::to_string(count()) + " positions"
          : count() < size ? "padding"
                           : "no padding");
}

int64_t Step::count() const {
  const int64_t size = shape.values_per_channel();
  return size - (layer.masked ? std::count(mask_, mask_ + size, 0) : 0);
}

void Step::reset() {
  for (Tensor* result :
       {&output, &moments, &grad_input, &grad_residual, &grad_weight, &grad_bias}) {
    result->poison();
  }
  running_mean.fill(running_mean_before);
  running_var.fill(running_var_before);
  batches_tracked = kBatchesBefore;
  forward_message.assign(2 * shape.channels + kTrailerValues, NAN);
  backward_message = forward_message;
}

void Step::enqueue_forward(Rank& rank) {
  if (!approach.runs_kernels()) {
    exchange(forward_message, rank,
             [this](int64_t i) { return double2{input[i], double{input[i]} * input[i]}; });
    return rank.gpu.then([this] { finish_staged_forward(); });
  }
  if (approach.route == Route::kStagedKernels)
    return enqueue_forward_stages(output_args(rank), rank);
  on_chip::forward(output_args(rank), approach.forward, rank.workspace, rank.gpu.queue());
}

OutputArgs Step::output_args(Rank& rank) {
  OutputArgs args{};
  args.input = input.data();
  args.tag = tag;
  if (layer.has_residual) args.residual = residual.data();
  if (layer.affine) args.weight = weight.vector(), args.bias = bias.vector();
  if (layer.tracks) {
    args.running_mean = running_mean.vector();
    args.running_var = running_var.vector();
    args.batches_tracked = &batches_tracked;
  }
  args.cumulative = layer.cumulative;
  args.momentum = kMomentum;
  args.eps = kEps;
  args.activation = layer.activation;
  args.mismatch_flag = rank.mismatch_flag();
  args.output = output.data();
  args.moments = static_cast<float*>(moments.data());
  return args;
}

SampleScale Step::scale_args() const {
  return layer.scale_dtype ? SampleScale{scales.vector(), sample_elements()} : SampleScale{};
}

Problem Step::random_problem() const {
  const bool allows_vectors = scale_args().allows_vectors(layer.dtype);
  if (!allows_vectors) reached("samples that aren't whole vectors");
  const bool mask_allows_vectors = mask_args().allows_vectors(shape, layer.dtype);
  if (!mask_allows_vectors) reached("a misaligned mask");
  return {shape, layer.dtype, !one_in(4) && allows_vectors && mask_allows_vectors};
}

void Step::enqueue_forward_stages(OutputArgs args, Rank& rank) {
  const Problem problem = random_problem();
  const Plan plan = plan_statistics(problem, random_limits(), mask_args());
  forward_partials_.assign(plan.partial_doubles(), NAN);
  statistics({args.input, tag, forward_message.data(), forward_partials_.data()}, plan,
             rank.gpu.queue(), mask_args());
  args.message = forward_message.data();
  batch_norm::output(args, plan_map(problem, choose_map(problem, random_limits())),
                     rank.gpu.queue(), scale_args(), mask_args());
}

void Step::enqueue_backward(Rank& rank) {
  if (!approach.runs_kernels()) {
    return exchange(backward_message, rank, [this](int64_t i) { return gradient_terms(*this, i); });
  }
  if (approach.route == Route::kStagedKernels)
    return enqueue_backward_stages(backward_args(rank), rank);
  on_chip::backward(backward_args(rank), approach.backward, rank.workspace, rank.gpu.queue());
}

on_chip::BackwardArgs Step::backward_args(Rank& rank) {
  on_chip::BackwardArgs args{};
  args.from_output = layer.saved == Saved::kOutput;
  args.grad_output = grad_output.data();
  args.input = (args.from_output ? output : input).data();
  if (layer.backward_reads_residual()) args.residual = residual.data();
  if (layer.saved == Saved::kInputAndOutput) args.output = output.data();
  args.moments = static_cast<float*>(moments.data());
  if (layer.affine) {
    args.weight = weight.vector(), args.bias = bias.vector();
    args.grad_weight = grad_weight.vector(), args.grad_bias = grad_bias.vector();
  }
  args.activation = layer.activation;
  args.tag = tag;
  if (layer.has_grad_residual()) args.grad_residual = grad_residual.data();
  args.mismatch_flag = rank.mismatch_flag();
  args.grad_input = grad_input.data();
  return args;
}

void Step::enqueue_backward_stages(on_chip::BackwardArgs args, Rank& rank) {
  if (args.grad_residual && !args.from_output && one_in(2)) {
    reached("a shortcut's gradient");
    // One holds the whole of an element and the other zero, so that their sum is exact.
    grad_first_.fill([&](int64_t i) { return one_in(2) ? grad_output[i] : 0.f; });
    grad_shortcut_.fill([&](int64_t i) { return grad_output[i] - grad_first_[i]; });
    args.grad_output = grad_first_.data(), args.grad_shortcut = grad_shortcut_.data();
  }
  const Problem problem = random_problem();
  const Plan plan =
      plan_parameter_gradients(args, problem, random_limits(), scale_args(), mask_args());
  count_traversal(plan);
  backward_partials_.assign(plan.partial_doubles(), NAN);
  args.message = backward_message.data();
  args.partials = backward_partials_.data();
  parameter_gradients(args, plan, rank.gpu.queue(), scale_args(), mask_args());

  // As in the autograd node, the last stage starts from the residual's gradient if it can.
  const bool gated = args.grad_residual && !args.from_output;
  data_gradient({.grad_output = gated ? args.grad_residual : args.grad_output,
                 .input = args.input,
                 .moments = args.moments,
                 .message = args.message,
                 .weight = args.weight,
                 .bias = args.bias,
                 .activation = gated ? Activation{} : args.activation,
                 .tag = tag,
                 .mismatch_flag = args.mismatch_flag,
                 .grad_input = args.grad_input,
                 .from_output = args.from_output,
                 .residual = args.from_output ? args.residual : nullptr},
                plan_map(problem, choose_map(problem, random_limits())), rank.gpu.queue(),
                scale_args(), mask_args());
}

// Stands in for a first stage, and exchanges its message.
void Step::exchange(std::vector<double>& message, Rank& rank,
                    std::function<double2(int64_t)> terms) {
  rank.gpu.then([this, &message, terms] {
    std::vector<double2> sums(shape.channels);
    for (int64_t i = 0; i < input.size; ++i) sums[channel_of(i)] += terms(i);
    for (int channel = 0; channel < shape.channels; ++channel) {
      write_message(message.data(), shape, channel, sums[channel], count(), tag);
    }
  });
  if (rank.workspace.ranks == 1) return;
  exchange_with_peers(message.data(), shape.channels, tag, rank.workspace, rank.gpu.queue());
}

// Stands in for the output stage, whose results backward needs.
void Step::finish_staged_forward() {
  for (int channel = 0; channel < shape.channels; ++channel) {
    const auto batch = statistics_of(read_message(forward_message.data(), shape, channel));
    moments.set(channel, batch.mean);
    moments.set(shape.channels + channel, batch.invstd(kEps));
  }
  output.fill([&](int64_t element) { return activated(layer.activation, normalised(element)); });
}

double Step::normalised(int64_t element) const {
  const int channel = channel_of(element);
  const double standard = (input[element] - moments[channel]) * moments[shape.channels + channel];
  const double scaled = (standard * gain(channel) + offset(channel)) * sample_scale(element);
  return scaled + (layer.has_residual ? residual[element] : 0.);
}

std::string Step::result_bits() const {
  std::string bits = running_bits() + std::to_string(batches_tracked);
  for (auto* result : {&output, &moments, &grad_input, &grad_residual, &grad_weight, &grad_bias}) {
    bits += result->bits();
  }
  for (const auto* message : {&forward_message, &backward_message}) {
    bits.append(reinterpret_cast<const char*>(message->data()), message->size() * sizeof(double));
  }
  return bits;
}

bool Step::tracked_nothing() const {
  for (int channel = 0; channel < shape.channels; ++channel) {
    if (running_mean[channel] != running_mean_before(channel)) return false;
    if (running_var[channel] != running_var_before(channel)) return false;
  }
  return batches_tracked == kBatchesBefore;
}
