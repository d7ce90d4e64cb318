// Instantiates every kernel for one tier.
#pragma once

#include "kernels/attention.h"
#include "kernels/dense_matmul.h"
#include "kernels/outliers.h"
#include "kernels/quantized_matmul.h"
#include "kernels/rowwise.h"

namespace treadle {
namespace {

template <class S, CacheType Type>
constexpr CacheKernel cache_kernel() {
  return {write_head<S, Type>, attend_segment<S, Type>};
}

template <class S>
constexpr Matmuls integer_matmuls() {
  return {{quantized_matmul<S, Int4Block>(), quantized_matmul<S, Int8Block>()}};
}

constexpr Matmuls with_matmul(Matmuls matmuls, Format format, MatmulKernel kernel) {
  matmuls.of[int(format)] = kernel;
  return matmuls;
}

template <class S>
constexpr KernelTable kernel_table() {
  return {
      .matmul = with_matmul(
          with_matmul(integer_matmuls<S>(), Format::kBf16, dense_matmul<S, Bf16Block>()),
          Format::kFp32, dense_matmul<S, Fp32Block>()),
      .take_outliers = take_outliers<S>,
      .add_outliers = add_outliers<S>,
      .cache = {cache_kernel<S, CacheType::kFloat16>(), cache_kernel<S, CacheType::kBfloat16>(),
                cache_kernel<S, CacheType::kFloat32>(), cache_kernel<S, CacheType::kInt8>()},
      .merge_partials = merge_partials<S>,
      .rms_norm = rms_norm<S>,
      .layer_norm = layer_norm<S>,
      .rotate = rotate<S>,
      .activate = activate<S>,
      .soft_cap = soft_cap<S>,
      .run_maxima = run_maxima<S>,
      .weigh_logits = weigh_logits<S>,
  };
}

}  // namespace
}  // namespace treadle
