#include "row_cases.h"

#include <numeric>

namespace syncnorm::kernels::row_norm {
namespace {

// Forward finds a row's scale through the nested dimensions, so the inner one follows the segments.
Shape in_segments(const Shape& shape, int64_t segments, bool interleaved) {
  const int64_t rows = ceil_div(shape.rows, segments) * segments;
  const int64_t inner = interleaved ? segments : rows / segments;
  return {rows, shape.width, inner, std::gcd(rows / inner, 6), segments, interleaved};
}

std::string describe(const std::string& name, const std::optional<Scale>& scale) {
  if (!scale) return "";
  return name + "={" + (scale->varies ? "varies" : "shared") + (scale->uniform ? ",uniform" : "") +
         (scale->odd ? ",odd" : "") + (scale->wants_gradient ? ",gradient" : "") + "} ";
}

}  // namespace

Form random_form() {
  using enum Form;
  return one_of({kPlain, kPlain, kAdd, kTwoOutputs, kDual, kFromOutput, kGateFirst, kGateLast});
}

Case in_chunks(int64_t rows, int64_t chunks, int lanes, Form form) {
  const DType narrow = one_of({DType::kFloat16, DType::kBFloat16});
  const DType dtype = lanes == 8 ? narrow : lanes == 4 ? DType::kFloat32 : random_dtype();
  Case of{{rows, chunks * lanes}, dtype, form};
  of.odd_placement.offset = lanes == 1;
  return of;
}

Case random_case(int bits, int64_t most_elements) {
  const int64_t width = min(random_size(bits) * one_of({1, 4, 8, 8}), most_elements);
  const int64_t rows = min(random_size(bits), most_elements / width);
  const int64_t inner = min(random_size(3), rows), middle = min(random_size(3), rows / inner);
  const Shape nested{rows - rows % (inner * middle), width, inner, middle};
  Case of{one_in(2) ? nested : Shape{rows, width}, random_dtype()};
  of.sum_dtype = one_of({of.dtype, DType::kFloat32});
  const auto gap = [] { return one_of({0, 0, 0, 8, 8, 4, 2, 1}); };
  of.odd_placement = {gap(), gap(), gap()};
  if (one_in(8)) of.parameter_offset = one_of({1, 2, 4});
  if (one_in(16)) of.parameter_stride = 2;
  if (one_in(2)) of.odd_dtype = random_dtype();
  of.odd_scale_placement = {gap(), gap()};
  return of;
}

Case with_extras(Case of, int64_t segments) {
  if (of.form == Form::kDual) return of;
  of.has_bias = of.centred || one_in(2);
  const bool is_scaled = of.adds() || (of.form == Form::kPlain && !one_in(4));
  while (is_scaled && !of.input_scale && !of.scale && !of.shift) {
    if (of.adds() && !one_in(3)) of.input_scale = Scale{};
    if (one_in(2)) of.scale = Scale{};
    if (one_in(2)) of.shift = Scale{};
  }
  of.grouped = !is_scaled || (!of.adds() && one_in(4));
  of.shape = in_segments(of.shape, min(segments, of.shape.rows), of.grouped || one_in(3));
  return of;
}

std::string describe(const Case& of) {
  const Placement& odd = of.odd_placement;
  std::string description;
  for (const auto& [name, value] : std::initializer_list<std::pair<std::string, int64_t>>{
           {"rows", of.shape.rows},
           {"width", of.shape.width},
           {"inner", of.shape.inner},
           {"middle", of.shape.middle},
           {"segments", of.shape.segments},
           {"interleaved", of.shape.interleaved},
           {"grouped", of.grouped},
           {"has_bias", of.has_bias},
           {"form", static_cast<int>(of.form)},
           {"centred", of.centred},
           {"dtype", static_cast<int>(of.dtype)},
           {"sum_dtype", static_cast<int>(of.sum_dtype)},
           {"odd_dtype", static_cast<int>(of.odd_dtype)},
           {"scale_offset", of.odd_scale_placement.offset},
           {"scale_gap", of.odd_scale_placement.row_gap},
           {"offset", odd.offset},
           {"row_gap", odd.row_gap},
           {"nested_gap", odd.nested_gap},
           {"parameter_offset", of.parameter_offset},
           {"parameter_stride", of.parameter_stride}}) {
    description += name + "=" + std::to_string(value) + " ";
  }
  return description + describe("input_scale", of.input_scale) + describe("scale", of.scale) +
         describe("shift", of.shift);
}

}  // namespace syncnorm::kernels::row_norm
