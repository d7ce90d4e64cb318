// Vector maths that several kernels share.
#pragma once

#include "kernels/simd.h"

namespace treadle {
namespace {

// Adding this leaves a small float's nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

template <class S>
TREADLE_INLINE typename S::Ints round_to_ints(typename S::Floats x) {
  using Words = typename S::Words;
  return typename S::Ints(Words(x + kRounder) - Words(S::splat(kRounder)));
}

// As integers, magnitudes keep their order and NaN beats them all, so a maximum cannot hide it.
template <class S>
TREADLE_INLINE typename S::Ints magnitude_bits(typename S::Floats x) {
  return typename S::Ints(x) & 0x7fffffff;
}

// The magnitudes to keep within 127. With `ForPairs`, neighbours must sum to no more, so that no
// pair of products passes 255 * 128. That costs a fraction of a bit, and saves the sign trick's
// multiply in the inner loop.
template <class S, bool ForPairs>
TREADLE_INLINE typename S::Ints int8_bounds(typename S::Floats x) {
  if constexpr (!ForPairs) return magnitude_bits<S>(x);
  const auto neighbours = typename S::Floats(Vector<uint64_t, S::kLanes / 2>(x) >> 32);
  return greater(magnitude_bits<S>(x), magnitude_bits<S>(x + neighbours));
}

// What to multiply by so that `largest` becomes 127.
TREADLE_INLINE float int8_factor(float largest) { return largest > 1e-30f ? 127 / largest : 0; }

// The coefficients start at the constant term.
template <class S, class... Rest>
TREADLE_INLINE typename S::Floats polynomial(typename S::Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return S::splat(first);
  } else {
    return S::fma(polynomial<S>(x, rest...), x, S::splat(first));
  }
}

// exp(x) for x <= 0. It drops to 0 early, which keeps slow denormals out of later products.
template <class S>
TREADLE_INLINE typename S::Floats exp_negative(typename S::Floats x) {
  using Floats = typename S::Floats;
  using Words = typename S::Words;
  const Floats shifted = S::fma(x, S::splat(1.44269504f), S::splat(kRounder));
  const Floats twos = shifted - kRounder;
  const Floats rest =
      S::fma(twos, S::splat(2.12194440e-4f), S::fma(twos, S::splat(-0.693359375f), x));
  const Floats series =
      polynomial<S>(rest, 1.f, 1.f, 0.5f, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720);
  const Floats result = series * Floats((Words(shifted) + 127) << 23);
  return x < -60.f ? Floats{} : result;
}

template <class S>
TREADLE_INLINE void store_bfloat16(void* to, typename S::Floats value) {
  using Words = typename S::Words;
  const Words bits = Words(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store(to,
        __builtin_convertvector(value == value ? rounded : Words{} + 0x7fc0, typename S::Halves));
}

// Calls body(read, write) for each vector of a row. In a short last one, read() pads with zeros.
template <class S, class Body>
TREADLE_INLINE void for_each_vector(int count, Body body) {
  using Floats = typename S::Floats;
  int at = 0;
  for (; at + S::kLanes <= count; at += S::kLanes) {
    body([&](const float* row) TREADLE_LAMBDA { return load<Floats>(row + at); },
         [&](float* row, Floats value) TREADLE_LAMBDA { store(row + at, value); });
  }
  if (at == count) return;
  const size_t bytes = (count - at) * sizeof(float);
  body(
      [&](const float* row) {
        Floats value{};
        __builtin_memcpy(&value, row + at, bytes);
        return value;
      },
      [&](float* row, Floats value) { __builtin_memcpy(row + at, &value, bytes); });
}

// Calls body(r, v, left(r), right(v)) for a whole tile: the inner step of every matmul. Whichever
// side is shorter waits in registers while the other passes.
template <int Rows, int Vectors, class Left, class Right, class Body>
TREADLE_INLINE void for_outer_product(Left left, Right right, Body body) {
  if constexpr (Rows < Vectors) {
    for_outer_product<Vectors, Rows>(
        right, left, [&](int v, int r, auto b, auto a) TREADLE_LAMBDA { body(r, v, a, b); });
  } else {
    decltype(right(0)) held[Vectors];
    TREADLE_UNROLL
    for (int v = 0; v < Vectors; v++) held[v] = right(v);
    TREADLE_UNROLL
    for (int r = 0; r < Rows; r++) {
      const auto passing = left(r);
      TREADLE_UNROLL
      for (int v = 0; v < Vectors; v++) body(r, v, passing, held[v]);
    }
  }
}

// sums[r][v] += scalar(r) * vector(v)
template <class S, int Rows, int Vectors, class Scalar, class Load>
TREADLE_INLINE void add_outer_product(typename S::Floats (&sums)[Rows][Vectors], Scalar scalar,
                                      Load vector) {
  for_outer_product<Rows, Vectors>(
      [&](int r) TREADLE_LAMBDA { return S::splat(scalar(r)); }, vector,
      [&](int r, int v, auto a, auto b) TREADLE_LAMBDA { sums[r][v] = S::fma(a, b, sums[r][v]); });
}

// Calls body(r, v) for each vector of a tile, unrolled so that the tile can stay in registers.
template <int Rows, int Vectors, class Body>
TREADLE_INLINE void for_tile(Body body) {
  TREADLE_UNROLL
  for (int r = 0; r < Rows; r++) {
    TREADLE_UNROLL
    for (int v = 0; v < Vectors; v++) body(r, v);
  }
}

}  // namespace
}  // namespace treadle
