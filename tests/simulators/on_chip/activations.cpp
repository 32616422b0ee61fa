#include "activations.h"

#include <algorithm>
#include <cfloat>
#include <cstdio>
#include <numbers>

#include "checker.h"

using namespace syncnorm::kernels;

namespace {

using Kind = Activation::Kind;
using std::numbers::pi;

constexpr double kCubic = 0.044715;

double gelu_tanh_term(double z) { return tanh(sqrt(2. / pi) * (z + kCubic * z * z * z)); }

struct Result {
  float value, grad;
};

Result run(Kind kind, float z, float grad = 1.f) {
  float values[1] = {z}, grads[1] = {grad};
  with_constant_fusion(Activation{kind}.fusion(), [&](auto fusion) {
    backpropagate<fusion.value>({kind}, values, grads);
    activate<fusion.value>({kind}, values);
  });
  return {values[0], grads[0]};
}

void require(bool holds, Kind kind, float z, Result result) {
  if (!holds) {
    fprintf(stderr, "activation %d of %.9g is %.9g, with a gradient of %.9g\n", int(kind), z,
            result.value, result.grad);
  }
  REQUIRE(holds);
}

// Each is z times a gate of up to 1, which float32 can hold no better than to one rounding.
void require_accurate(Kind kind, float z) {
  constexpr double kRoundings = 4 * 0x1p-24;
  const Result result = run(kind, z);
  const double value_error = fabs(result.value - activated({kind}, z));
  require(value_error <= kRoundings * fabs(z) + FLT_TRUE_MIN, kind, z, result);
  // There z^2 overflows, and the gradient is NaN in torch too.
  if (kind == Kind::kGeluTanh && std::isinf(z * z)) return;
  require(fabs(result.grad - derivative({kind}, z, z)) <= kRoundings, kind, z, result);
}

struct Special {
  Kind kind;
  float z, grad;
  Result expected;
};

// What torch's CUDA kernels give. A gradient that is cut off is 0 even if it was NaN.
constexpr Special kSpecials[] = {
    {Kind::kRelu6, 0.f, NAN, {0.f, 0.f}},
    {Kind::kRelu6, 6.f, NAN, {6.f, 0.f}},
    {Kind::kRelu6, INFINITY, 2.f, {6.f, 0.f}},
    {Kind::kRelu6, -INFINITY, 2.f, {0.f, 0.f}},
    {Kind::kRelu6, NAN, 2.f, {NAN, 2.f}},
    {Kind::kHardswish, -3.f, NAN, {0.f, 0.f}},
    {Kind::kHardswish, 3.f, 2.f, {3.f, 2.f}},
    {Kind::kHardswish, INFINITY, 2.f, {INFINITY, 2.f}},
    {Kind::kHardswish, -INFINITY, 2.f, {NAN, 0.f}},
    {Kind::kHardswish, NAN, 2.f, {NAN, 2.f}},
    {Kind::kGelu, 0.f, 2.f, {0.f, 1.f}},
    {Kind::kGelu, -100.f, 2.f, {0.f, 0.f}},
    {Kind::kGelu, -FLT_MAX, 2.f, {0.f, 0.f}},
    {Kind::kGelu, INFINITY, 2.f, {INFINITY, NAN}},
    {Kind::kGelu, -INFINITY, 2.f, {NAN, NAN}},
    {Kind::kGelu, NAN, 2.f, {NAN, NAN}},
    {Kind::kGeluTanh, 0.f, 2.f, {0.f, 1.f}},
    {Kind::kGeluTanh, -100.f, 2.f, {0.f, 0.f}},
    {Kind::kGeluTanh, -FLT_MAX, 2.f, {0.f, NAN}},
    {Kind::kGeluTanh, INFINITY, 2.f, {INFINITY, NAN}},
    {Kind::kGeluTanh, -INFINITY, 2.f, {NAN, NAN}},
    {Kind::kGeluTanh, NAN, 2.f, {NAN, NAN}},
};

bool same(float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }

}  // namespace

Activation random_activation() {
  const Kind kind = one_of({Kind::kNone, Kind::kRelu, Kind::kLeakyRelu, Kind::kSilu, Kind::kRelu6,
                            Kind::kHardswish, Kind::kGelu, Kind::kGeluTanh});
  return {kind, kind == Kind::kLeakyRelu ? .3f : 0.f};
}

std::string name_of(Activation activation) {
  const char* const names[] = {"none",  "relu",      "leaky_relu", "silu",
                               "relu6", "hardswish", "gelu",       "gelu_tanh"};
  return names[int(activation.kind)];
}

double activated(Activation activation, double z) {
  switch (activation.kind) {
    case Kind::kNone:
      return z;
    case Kind::kRelu:
    case Kind::kLeakyRelu:
      return z > 0. ? z : z * activation.slope;
    case Kind::kSilu:
      return z / (1. + exp(-z));
    case Kind::kRelu6:
      return std::clamp(z, 0., 6.);
    case Kind::kHardswish:
      return z * std::clamp(z + 3., 0., 6.) / 6.;
    case Kind::kGelu:
      return z * erfc(-z / sqrt(2.)) / 2.;
    case Kind::kGeluTanh:
      return z * (1. + gelu_tanh_term(z)) / 2.;
  }
  fail("a known activation", __FILE__, __LINE__);
}

double derivative(Activation activation, double z, double side) {
  switch (activation.kind) {
    case Kind::kNone:
      return 1.;
    case Kind::kRelu:
    case Kind::kLeakyRelu:
      return side > 0. ? 1. : activation.slope;
    case Kind::kSilu: {
      const double gate = 1. / (1. + exp(-z));
      return gate * (1. + z * (1. - gate));
    }
    case Kind::kRelu6:
      return side > 0. && side < 6.;
    case Kind::kHardswish:
      return side <= -3. ? 0. : side >= 3. ? 1. : (2. * z + 3.) / 6.;
    case Kind::kGelu:
      return erfc(-z / sqrt(2.)) / 2. + z * exp(-z * z / 2.) / sqrt(2. * pi);
    case Kind::kGeluTanh: {
      const double term = gelu_tanh_term(z), inner = sqrt(2. / pi) * (1. + 3. * kCubic * z * z);
      return (1. + term + z * (1. - term * term) * inner) / 2.;
    }
  }
  fail("a known activation", __FILE__, __LINE__);
}

void check_activations() {
  begin_case("the activations alone");
  for (const Kind kind : {Kind::kRelu6, Kind::kHardswish, Kind::kGelu, Kind::kGeluTanh}) {
    REQUIRE(!Activation{kind}.output_keeps_sign());
    for (uint32_t bits = 0; bits <= __float_as_uint(FLT_MAX); bits += 1 + random_below(1 << 14)) {
      for (const float sign : {1.f, -1.f}) require_accurate(kind, sign * __uint_as_float(bits));
    }
    for (const float kink : {-3.f, 0.f, 3.f, 6.f}) {
      for (const float toward : {-FLT_MAX, kink, FLT_MAX}) {
        require_accurate(kind, nextafterf(kink, toward));
      }
    }
  }
  for (const auto& [kind, z, grad, expected] : kSpecials) {
    const Result result = run(kind, z, grad);
    require(same(result.value, expected.value) && same(result.grad, expected.grad), kind, z,
            result);
  }
}
