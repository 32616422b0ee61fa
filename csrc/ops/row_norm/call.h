// The record of one call of any row norm, and the stage operators that take parts of it.
#pragma once

#include <array>

#include "ops/common/records.h"

namespace syncnorm::row_norm {

using MaybeDType = std::optional<ScalarType>;

// The tensors that take a gradient, in the order of every list of them.
enum Operand {
  kInput,
  kResidual,
  kInputBias,
  kWeight,
  kBias,
  kSecondWeight,
  kSecondBias,
  kInputScale,
  kScale,
  kShift,
  kGate,
  kOperands
};

// In `gradient_dtypes`, which holds a ScalarType for each Operand. A graph that an earlier release
// compiled ends the list sooner.
constexpr int64_t kUnwanted = -1;

struct Call {
  // What the caller asks for. Without a shape, a row is a parameter's, or else the last dimension.
  Tensor input;
  MaybeTensor residual, input_bias, weight, bias, second_weight, second_bias, out, residual_out;
  MaybeTensor input_scale, scale, shift, gate;
  std::optional<std::vector<c10::SymInt>> normalized_shape;
  std::optional<int64_t> group_size;
  bool centred = false, add = false, post_norm = false, dual = false;
  std::optional<double> eps;
  double alpha = 1., variance_floor = 0.;
  MaybeDType residual_dtype, out_dtype;
  bool zero_centered = false, round_before_weight = false, memory_efficient = false;
  bool to_autocast = false, gate_first = false, sigmoid_gate = false, round_before_gate = false;

  // What checks.h and autograd.h derive from that. syncnorm/_row_norm/reference.py shows their use.
  int64_t dims = 1;
  MaybeDType rounding, second_dtype;
  ScalarType sum_dtype{}, output_dtype{}, next_dtype{};  // the last is the second result's
  bool from_output = false, keep_sum = false, keep_statistics = false;

  // Backward's.
  Tensor grad_output, source, statistics;
  MaybeTensor grad_second, grad_sum, grad_statistics;
  MaybeTensor unscaled;        // the input, where its scale needs a gradient
  int64_t operand_dtypes = 0;  // four bits each, since compiled autograd can't hash a saved list
  std::vector<int64_t> gradient_dtypes;

  SYNCNORM_FIELDS(input, residual, input_bias, weight, bias, second_weight, second_bias, out,
                  residual_out, normalized_shape, centred, add, post_norm, dual, eps, alpha,
                  residual_dtype, out_dtype, zero_centered, round_before_weight, memory_efficient,
                  dims, rounding, second_dtype, sum_dtype, output_dtype, from_output, keep_sum,
                  keep_statistics, grad_output, source, statistics, grad_second, grad_sum,
                  grad_statistics, operand_dtypes, gradient_dtypes, input_scale, scale, shift, gate,
                  group_size, variance_floor, to_autocast, gate_first, sigmoid_gate,
                  round_before_gate, unscaled)

  // Exported programs hold these arguments' names, so the schemas keep them.
  static std::map<std::string, std::string> field_aliases() {
    return {{"zero_centered_weight", "zero_centered"},
            {"weight1", "weight"},
            {"bias1", "bias"},
            {"weight2", "second_weight"},
            {"bias2", "second_bias"}};
  }

  // By Operand; null where there is none.
  std::array<const Tensor*, kOperands> operands() const {
    const auto at = [](const MaybeTensor& tensor) { return tensor ? &*tensor : nullptr; };
    return {&input,    at(residual),      at(input_bias),  at(weight),
            at(bias),  at(second_weight), at(second_bias), at(input_scale),
            at(scale), at(shift),         at(gate)};
  }

  bool wants(int operand) const {
    return operand < std::ssize(gradient_dtypes) && gradient_dtypes[operand] != kUnwanted;
  }

  ScalarType gradient_dtype(int operand) const {
    return static_cast<ScalarType>(gradient_dtypes[operand]);
  }

  at::IntArrayRef gradient_sizes(int operand) const {
    if (operand >= kInputScale) return operands()[operand]->sizes();
    return source.sizes().slice(operand <= kResidual ? 0 : source.dim() - dims);
  }

  bool is_scaled() const { return input_scale || scale || shift; }
  bool has_second_output() const { return post_norm || dual; }

  // For post-norm's second output.
  void repeat_parameters() { std::tie(second_weight, second_bias) = std::tie(weight, bias); }

  const char* function() const {
    if (dual) return "dual_layer_norm";
    if (gate) return "gated_rms_norm";
    if (add) return centred ? "add_layer_norm" : "add_rms_norm";
    return centred ? "layer_norm" : "rms_norm";
  }

  const char* name_of(int operand) const {
    static constexpr const char* kNames[] = {"input", "residual", "input_bias", "weight",
                                             "bias",  "",         "",           "input_scale",
                                             "scale", "shift",    "gate"};
    static constexpr const char* kDualNames[] = {"weight1", "bias1", "weight2", "bias2"};
    return dual && operand >= kWeight ? kDualNames[operand - kWeight] : kNames[operand];
  }
};

using Tensors = std::vector<Tensor>;
using Gradients = std::array<Tensor, kOperands>;  // undefined where unwanted

// A stage returns a list of just the results that were asked for. The reference stages are made of
// torch's own operators, so autograd and torch.func see through them.
namespace ops {

constinit inline Stage<Call, Tensors> forward{"syncnorm::row_norm_forward"};
constinit inline Stage<Call, Tensors> backward{"syncnorm::row_norm_backward"};
constinit inline Stage<Call, void> write{"syncnorm::row_norm_write"};
inline const Operator<Call, Tensors> reference_forward("syncnorm::row_norm_forward_plain");
inline const Operator<Call, Tensors> reference_backward("syncnorm::row_norm_backward_plain");

}  // namespace ops
}  // namespace syncnorm::row_norm
