// A forward and a backward pass through a group norm with random inputs and options.
#pragma once

#include "expected.h"
#include "group_norm/stages.h"

namespace syncnorm::kernels::group_norm {

class GroupStep {
 public:
  GroupStep(const Plan& forward_plan, const Plan& backward_plan);

  void enqueue(const Queue& queue);
  // Against float64. Each result is held against the stored values that it was computed from.
  void require_correct() const;
  // The results' bits. It then spoils them, and the scratch memory.
  std::string take_results();

 private:
  // Values for each channel, and each of `rows` samples, with gaps between them. It may be absent.
  struct Matrix {
    Matrix(int64_t rows, int64_t channels, bool present);

    int64_t place(int64_t sample, int64_t channel) const {
      return sample * row_stride + channel * stride;
    }
    double at(int64_t sample, int64_t channel, double if_absent = 0.) const {
      return present ? values[place(sample, channel)] : if_absent;
    }
    SampleMatrix args() const {
      return {{present ? values.data() : nullptr, stride, values.dtype}, row_stride};
    }

    const bool present;
    const int64_t stride, row_stride;
    Tensor values;
  };

  struct Element {
    int64_t sample, channel, group;
    double standard;   // (x - mean) * invstd
    double factor;     // of dz in the input's gradient
    Expected z, grad;  // before the activation
  };

  Tensor like_input(DType dtype) const;
  Matrix per_channel(bool present) const { return {1, problem_.channels, present}; }
  Matrix per_sample(bool present) const { return {problem_.samples, problem_.channels, present}; }
  Element element(int64_t index) const;
  void check_moments(const std::vector<Element>& elements) const;
  void check_grad_input(const std::vector<Element>& elements) const;
  void check_other_gradients(const std::vector<Element>& elements) const;

  const Plan forward_plan_, backward_plan_;
  const Problem& problem_ = forward_plan_.problem;
  const int64_t groups_ = problem_.samples * problem_.groups;
  const double count_ = problem_.group_channels() * problem_.plane;
  const Activation activation_;
  const bool wants_input_ = !one_in(6), wants_others_ = !one_in(6);
  Tensor input_ = like_input(problem_.input_dtype), grad_input_ = like_input(problem_.input_dtype);
  Tensor output_ = like_input(problem_.output_dtype),
         grad_output_ = like_input(problem_.output_dtype);
  Tensor moments_{3 * groups_, DType::kFloat32};
  Tensor forward_scratch_{forward_plan_.scratch_bytes / 4, DType::kFloat32, kVectorBytes};
  Tensor backward_scratch_{backward_plan_.scratch_bytes / 4, DType::kFloat32, kVectorBytes};
  Matrix weight_ = per_channel(!one_in(4)), bias_ = per_channel(!one_in(4));
  Matrix scale_ = per_sample(problem_.modulated && !one_in(3));
  Matrix shift_ = per_sample(problem_.modulated && !one_in(3));
  Matrix grad_weight_ = per_channel(wants(weight_)), grad_bias_ = per_channel(wants(bias_));
  Matrix grad_scale_ = per_sample(wants(scale_)), grad_shift_ = per_sample(wants(shift_));

  bool wants(const Matrix& option) const { return option.present && wants_others_ && !one_in(6); }
};

}  // namespace syncnorm::kernels::group_norm
