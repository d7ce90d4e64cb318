// Instantiates every kernel for one tier.
#pragma once

#include "kernels/bidirectional_attention.h"
#include "kernels/dense_matmul.h"
#include "kernels/integer_attention.h"
#include "kernels/low_rank.h"
#include "kernels/outliers.h"
#include "kernels/quantized_matmul.h"
#include "kernels/recurrent.h"
#include "kernels/rotated_attention.h"
#include "kernels/rotated_matmul.h"
#include "kernels/rowwise.h"
#include "kernels/unit_matmul.h"

namespace treadle {
namespace {

template <class S>
consteval IntegerCaches integer_caches() {
  return {integer_cache<S, int8_t>(), integer_cache<S, int16_t>(), rotated_cache<S>(),
          bidirectional_kernel<S, true>()};
}

// Asks choose.operator()<Block>() for each format's matmul.
template <class Choose>
consteval Matmuls matmuls_by(Choose choose) {
  Matmuls matmuls{};
  for_each_format([&]<class Block>(int format, const char*) {
    matmuls.of[format] = choose.template operator()<Block>();
  });
  return matmuls;
}

// `Rows` may give other tile sizes for the rotated formats. With `InUnits`, the formats with units
// get a kernel that needs a tile's floats and integers to fit in registers together.
template <class S, class Rows = S, bool InUnits = false>
consteval Matmuls integer_matmuls() {
  return matmuls_by([]<class Block>() -> MatmulKernel {
    if constexpr (InUnits && HasUnits<Block>) {
      return unit_matmul<S, Block>();
    } else if constexpr (IntegerBlock<Block>) {
      return quantized_matmul<S, Block>();
    } else if constexpr (IsRotated<Block>) {
      return rotated_matmul<Rows, Block>();
    }
    return {};
  });
}

template <class S>
consteval KernelTable kernel_table() {
  return {
      .matmul = matmuls_by([]<class Block>() {
        if constexpr (IntegerBlock<Block>) {
          return quantized_matmul<S, Block>();
        } else if constexpr (IsRotated<Block>) {
          return rotated_matmul<S, Block>();
        } else {
          return dense_matmul<S, Block>();
        }
      }),
      .scale_panel = scale_panel<S>,
      .take_outliers = take_outliers<S>,
      .add_outliers = add_outliers<S>,
      .hadamard = hadamard<S>,
      .cache = {float_cache<S, Float16>(), float_cache<S, Bfloat16>(), float_cache<S, float>(),
                integer_cache<S, int8_t>(), integer_cache<S, int16_t>()},
      .merge_partials = merge_partials<S>,
      .bidirectional = {bidirectional_kernel<S, false>(), bidirectional_kernel<S, true>()},
      .rms_norm = rms_norm<S>,
      .layer_norm = layer_norm<S>,
      .rotate = rotate<S>,
      .activate = activate<S>,
      .soft_cap = soft_cap<S>,
      .add_scaled = add_scaled<S>,
      .convolve = convolve<S>,
      .sum_squares = sum_squares<S>,
      .delta_rule = delta_rule<S>,
      .low_rank = {low_rank<S, float>(), low_rank<S, uint16_t>()},
      .run_maxima = run_maxima<S>,
      .weigh_logits = weigh_logits<S>,
  };
}

}  // namespace
}  // namespace treadle
