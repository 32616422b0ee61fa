// The calls of the row norms that the sweeps draw.
#pragma once

#include <optional>

#include "checker.h"
#include "row_arrays.h"

namespace syncnorm::kernels::row_norm {

enum class Form { kPlain, kAdd, kTwoOutputs, kDual, kFromOutput, kGateFirst, kGateLast };

Form random_form();

// A scale or a shift.
struct Scale {
  bool varies = !one_in(4);  // from segment to segment
  bool uniform = one_in(3);
  bool odd = one_in(2);  // it has the case's odd dtype and placement, and may narrow the format
  bool wants_gradient = !one_in(4);
};

struct Case {
  Shape shape;
  DType dtype;
  Form form = random_form();
  bool centred = !has_gate() && one_in(2);
  DType sum_dtype = dtype;
  DType parameter_dtype = one_of({dtype, DType::kFloat32});
  Placement odd_placement = {};  // of one array, which alone must narrow the format
  int parameter_offset = 0, parameter_stride = 1;
  DType odd_dtype = dtype;  // of the gate, and of some scales
  Placement odd_scale_placement = {};

  // See `with_extras`.
  bool has_bias = centred;
  bool grouped = false;  // each segment has its own weight and bias
  std::optional<Scale> input_scale, scale, shift;

  bool adds() const { return form == Form::kAdd || form == Form::kTwoOutputs; }
  bool has_second() const { return form == Form::kTwoOutputs || form == Form::kDual; }
  bool has_gate() const { return form == Form::kGateFirst || form == Form::kGateLast; }
};

// A case whose rows are this many chunks of `lanes` elements.
Case in_chunks(int64_t rows, int64_t chunks, int lanes, Form form = random_form());

// Any mix of dtypes, alignments and strides. The operators plan nothing for an empty input.
Case random_case(int bits, int64_t most_elements);

// Adds what the form allows of scales, groups and RMSNorm's bias. The rows are rounded up to fill
// `segments` segments, or fewer where there are fewer rows.
Case with_extras(Case of, int64_t segments);

std::string describe(const Case& of);

}  // namespace syncnorm::kernels::row_norm
