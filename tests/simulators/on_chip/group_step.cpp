#include "group_step.h"

#include "activations.h"

namespace syncnorm::kernels::group_norm {
namespace {
constexpr double kEps = 1e-5;
}

GroupStep::Matrix::Matrix(int64_t rows, int64_t channels, bool present)
    : present(present),
      stride(one_of({1, 1, 2})),
      row_stride(rows > 1 ? channels * stride + one_of({0, 3}) : 0),
      values(place(rows - 1, channels - 1) + 1, random_dtype()) {}

Tensor GroupStep::like_input(DType dtype) const {
  return {problem_.samples * problem_.channels * problem_.plane, dtype,
          problem_.aligned ? kVectorBytes : 1};
}

GroupStep::GroupStep(const Plan& forward_plan, const Plan& backward_plan)
    : forward_plan_(forward_plan), backward_plan_(backward_plan), activation_(random_activation()) {
  const float centre = one_of({0.f, 0.f, 50.f});
  input_.fill([&](int64_t i) {
    const Element at = element(i);
    return centre + at.group % 5 + at.channel % 3 + (1 + at.group % 3) * noise();
  });
  grad_output_.fill([](int64_t) { return .25f + noise(); });
  weight_.values.fill([](int64_t) { return 4 * noise(); });  // past the kinks at -3, 3 and 6
  for (Matrix* each : {&bias_, &scale_, &shift_})
    each->values.fill([](int64_t) { return noise(); });

  reached(name_of(activation_));
  if (scale_.present && grad_scale_.present) reached("scale");
  if (shift_.present && grad_shift_.present) reached("shift");
  if (!wants_input_) reached("no gradient for the input");
  if (!wants_others_) reached("no other gradient");
}

void GroupStep::enqueue(const Queue& queue) {
  const Options options{weight_.args().first_row, bias_.args().first_row, scale_.args(),
                        shift_.args(), activation_};
  auto* const moments = static_cast<float*>(moments_.data());
  forward({input_.data(), options, kEps, output_.data(), moments, forward_scratch_.data()},
          forward_plan_, queue);
  backward({grad_output_.data(), input_.data(), moments, options,
            wants_input_ ? grad_input_.data() : nullptr, grad_weight_.args().first_row,
            grad_bias_.args().first_row, grad_scale_.args(), grad_shift_.args(),
            backward_scratch_.data()},
           backward_plan_, queue);
}

std::string GroupStep::take_results() {
  std::string bits;
  for (Tensor* result : {&output_, &moments_, &grad_input_, &grad_weight_.values,
                         &grad_bias_.values, &grad_scale_.values, &grad_shift_.values}) {
    bits += result->bits();
    result->poison();
  }
  forward_scratch_.poison(), backward_scratch_.poison();
  return bits;
}

GroupStep::Element GroupStep::element(int64_t index) const {
  const int64_t sample = index / (problem_.channels * problem_.plane);
  const int64_t channel = index / (problem_.channels_last ? 1 : problem_.plane) % problem_.channels;
  const int64_t group = sample * problem_.groups + channel / problem_.group_channels();
  const double x = input_[index], mean = moments_[group], invstd = moments_[groups_ + group];
  const double weight = weight_.at(0, channel, 1.), bias = bias_.at(0, channel);
  const double modulation = 1. + scale_.at(sample, channel), shift = shift_.at(sample, channel);
  const double standard = (x - mean) * invstd, scaled = standard * weight * modulation;
  const Expected z{scaled + bias * modulation + shift, fabs(scaled) + 3.};
  // With float32's roundings, which settle the side of a kink.
  const float factor = float(weight) * float(modulation) * float(invstd);
  const float side = fmaf(float(x) - float(mean), factor, fmaf(bias, modulation, shift));
  const double grad = grad_output_[index];
  return {sample,
          channel,
          group,
          standard,
          weight * modulation * invstd,
          z,
          {grad * derivative(activation_, z.value, side), fabs(grad)}};
}

void GroupStep::require_correct() const {
  std::vector<Element> elements;
  for (int64_t i = 0; i < input_.size; ++i) elements.push_back(element(i));
  check_moments(elements);
  for (int64_t i = 0; i < input_.size; ++i) {
    const Expected& z = elements[i].z;
    require_close("output", i, output_, {activated(activation_, z.value), z.terms});
  }
  if (wants_input_) check_grad_input(elements);
  check_other_gradients(elements);
}

void GroupStep::check_moments(const std::vector<Element>& elements) const {
  std::vector<Expected> means(groups_);
  std::vector<double> variances(groups_);
  for (int64_t i = 0; i < input_.size; ++i) {
    means[elements[i].group].add(input_[i] / count_, (fabs(input_[i]) + 1.) / count_);
  }
  for (int64_t i = 0; i < input_.size; ++i) {
    variances[elements[i].group] += pow(input_[i] - means[elements[i].group].value, 2) / count_;
  }
  // A narrow team's thread adds many squares in a row. With few distinct values, as in bfloat16 far
  // from zero, each addition may round the same way.
  const auto& on_chip = forward_plan_.on_chip;
  const int in_a_row = on_chip && !problem_.channels_last
                           ? on_chip->tiles.steps * lanes_of(problem_.kernel_dtype())
                           : 0;
  const double roundings = fmax(1., in_a_row * 0x1p-24 / kArithmetic);
  for (int64_t group = 0; group < groups_; ++group) {
    const double variance = variances[group], invstd = 1. / sqrt(variance + kEps);
    require_close("mean", group, moments_, means[group]);
    require_close("invstd", groups_ + group, moments_, {invstd, roundings * invstd});
    require_close("variance", 2 * groups_ + group, moments_,
                  {variance, roundings * (variance + kEps)});
  }
}

void GroupStep::check_grad_input(const std::vector<Element>& elements) const {
  std::vector<Expected> plain(groups_), weighted(groups_);
  for (const Element& at : elements) {
    const double value = at.factor * at.grad.value / count_;
    const double size = fabs(at.factor) * at.grad.terms / count_;
    plain[at.group].add(value, size);
    weighted[at.group].add(value * at.standard, size * fabs(at.standard));
  }
  // One launch keeps dz in the kernel's dtype.
  const bool rounds = backward_plan_.on_chip && activation_.is_present();
  for (int64_t i = 0; i < input_.size; ++i) {
    const Element& at = elements[i];
    Expected grad{at.factor * at.grad.value, fabs(at.factor) * at.grad.terms};
    grad.add(-plain[at.group].value, plain[at.group].terms);
    grad.add(-at.standard * weighted[at.group].value, fabs(at.standard) * weighted[at.group].terms);
    const double kept =
        rounds * fabs(at.factor) * rounding_of(at.grad.value, problem_.kernel_dtype());
    require_close("grad_input", i, grad_input_[i], grad,
                  kept + rounding_of(fabs(grad.value) + kept, grad_input_.dtype));
  }
}

void GroupStep::check_other_gradients(const std::vector<Element>& elements) const {
  // `slope(at)` is that of z, and the size of its terms.
  const auto check = [&](const char* name, const Matrix& actual, auto slope) {
    if (!actual.present) return;
    std::map<int64_t, Expected> sums;
    for (const Element& at : elements) {
      const Expected by = slope(at);
      sums[actual.place(at.sample, at.channel)].add(at.grad.value * by.value,
                                                    at.grad.terms * fabs(by.terms));
    }
    for (int64_t i = 0; i < actual.values.size; ++i) {
      if (sums.contains(i)) {
        require_close(name, i, actual.values, sums[i]);
      } else {
        REQUIRE(std::isnan(actual.values[i]));
      }
    }
  };
  const auto modulated = [&](const Element& at, double value) {
    value *= 1. + scale_.at(at.sample, at.channel);
    return Expected{value, value};
  };
  check("grad_weight", grad_weight_, [&](const Element& at) { return modulated(at, at.standard); });
  check("grad_bias", grad_bias_, [&](const Element& at) { return modulated(at, 1.); });
  check("grad_shift", grad_shift_, [](const Element&) { return Expected{1., 1.}; });
  check("grad_scale", grad_scale_, [&](const Element& at) {
    const double scaled = at.standard * weight_.at(0, at.channel, 1.);
    return Expected{scaled + bias_.at(0, at.channel), fabs(scaled) + 1.};
  });
}

}  // namespace syncnorm::kernels::group_norm
