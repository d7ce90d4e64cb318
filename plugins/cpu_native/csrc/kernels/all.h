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

// A tier with matrix instructions passes its own matmuls.
template <class S>
constexpr KernelTable kernel_table(MatmulKernel bf16 = dense_matmul<S, Bf16Block>(),
                                   MatmulKernel int4 = quantized_matmul<S, Int4Block>(),
                                   MatmulKernel int8 = quantized_matmul<S, Int8Block>()) {
  return {
      .matmul = {int4, int8, bf16, dense_matmul<S, Fp32Block>()},
      .take_outliers = take_outliers<S>,
      .add_outliers = add_outliers<S>,
      .cache = {cache_kernel<S, CacheType::kFloat16>(), cache_kernel<S, CacheType::kBfloat16>(),
                cache_kernel<S, CacheType::kFloat32>(), cache_kernel<S, CacheType::kInt8>()},
      .merge_partials = merge_partials<S>,
      .rms_norm = rms_norm<S>,
      .rotate = rotate<S>,
      .gated_silu = gated_silu<S>,
      .run_maxima = run_maxima<S>,
      .weigh_logits = weigh_logits<S>,
  };
}

}  // namespace
}  // namespace treadle
