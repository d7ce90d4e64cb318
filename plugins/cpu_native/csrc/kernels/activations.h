// The functions that apply to each value by itself. All of them keep NaN.
#pragma once

#include "kernels/math.h"

namespace treadle {
namespace {

// x * sigmoid(gate)
template <class S, class Floats>
TREADLE_INLINE Floats times_sigmoid(Floats x, Floats gate) {
  const Floats small = exp_negative<S>(-Floats(magnitude_bits<S>(gate)));
  return (gate < 0 ? x * small : x) / (small + 1);
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
template <class S, class Floats>
TREADLE_INLINE Floats gelu(Floats x) {
  const Floats z = Floats(magnitude_bits<S>(x)) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  const Floats series =
      polynomial<S>(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const Floats tail = 0.5f * t * series * exp_negative<S>(-z * z);
  return x * (x < 0 ? tail : 1 - tail);
}

template <class S, class Floats>
TREADLE_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats size = Floats(magnitude_bits<S>(x)), small = exp_negative<S>(-2 * size);
  const Floats far = (1 - small) / (1 + small);  // which cancels near zero
  const Floats near = x * polynomial<S>(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
  return size < 0.3f ? near : x < 0 ? -far : far;
}

template <class S>
void activate(Function function, const float* x, const float* up, int count, float* out) {
  using Floats = typename S::Floats;
  const auto apply = [&](auto of) TREADLE_LAMBDA {
    for_each_vector<S>(count, [&](auto read, auto write) TREADLE_LAMBDA {
      const Floats result = of(read(x));
      write(out, up ? result * read(up) : result);
    });
  };
  switch (function) {
    case Function::kSilu:
      return apply([](Floats v) TREADLE_LAMBDA { return times_sigmoid<S>(v, v); });
    case Function::kGelu:
      return apply([](Floats v) TREADLE_LAMBDA { return gelu<S>(v); });
    case Function::kGeluTanh:  // (1 + tanh(y)) / 2 is sigmoid(2y)
      return apply([](Floats v) TREADLE_LAMBDA {
        return times_sigmoid<S>(v, 1.59576912f * (v + 0.044715f * v * v * v));
      });
    case Function::kRelu:
      return apply([](Floats v) TREADLE_LAMBDA { return v < 0 ? Floats{} : v; });
    case Function::kSigmoid:
      return apply([](Floats v) TREADLE_LAMBDA { return times_sigmoid<S>(S::splat(1), v); });
    case Function::kIdentity:
      return apply([](Floats v) TREADLE_LAMBDA { return v; });
  }
}

template <class S>
__attribute__((noinline)) void soft_cap(const float* x, float limit, int count, float* out) {
  for_each_vector<S>(count, [&](auto read, auto write) TREADLE_LAMBDA {
    write(out, limit * hyperbolic_tangent<S>(read(x) / limit));
  });
}

}  // namespace
}  // namespace treadle
