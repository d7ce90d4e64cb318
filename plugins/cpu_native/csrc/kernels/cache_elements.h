// Reading and writing the cache in each of its element types.
#pragma once

#include "kernels/math.h"

namespace treadle {
namespace {

template <CacheType Type>
using CacheElement =
    std::conditional_t<Type == CacheType::kFloat32, float,
                       std::conditional_t<Type == CacheType::kInt8, int8_t, uint16_t>>;

template <class S, CacheType Type>
TREADLE_INLINE typename S::Floats load_cached(const CacheElement<Type>* from) {
  using Floats = typename S::Floats;
  if constexpr (Type == CacheType::kFloat16) return S::load_float16(from);
  if constexpr (Type == CacheType::kBfloat16) return Floats(S::load_halves(from) << 16);
  if constexpr (Type == CacheType::kFloat32) return load<Floats>(from);
  if constexpr (Type == CacheType::kInt8)
    return __builtin_convertvector(S::load_bytes(from), Floats);
}

// Converts one head, padded with zeros, and returns its scale.
template <class S, CacheType Type>
float encode_head(const HeadLayout& layout, const float* x, CacheElement<Type>* out) {
  using Floats = typename S::Floats;
  float padded[kMaxHeadSize];
  __builtin_memset(padded + layout.padded_size - 32, 0, 32 * sizeof(float));
  __builtin_memcpy(padded, x, layout.head_size * sizeof(float));
  if constexpr (Type == CacheType::kInt8) {
    typename S::Ints largest{};
    for (int i = 0; i < layout.padded_size; i += S::kLanes) {
      largest = greater(largest, magnitude_bits<S>(load<Floats>(padded + i)));
    }
    const float bound = __builtin_bit_cast(float, reduce(largest, greater));
    for (int i = 0; i < layout.padded_size; i += 32) {
      typename S::Ints codes[32 / S::kLanes];
      for (int v = 0; v < 32 / S::kLanes; v++) {
        codes[v] = round_to_ints<S>(load<Floats>(padded + i + v * S::kLanes) * int8_factor(bound));
      }
      S::store_bytes(out + i, codes);
    }
    return bound * (1.f / 127);
  } else {
    for (int i = 0; i < layout.padded_size; i += S::kLanes) {
      const auto values = load<Floats>(padded + i);
      if constexpr (Type == CacheType::kFloat16) S::store_float16(out + i, values);
      if constexpr (Type == CacheType::kBfloat16) store_bfloat16<S>(out + i, values);
      if constexpr (Type == CacheType::kFloat32) store(out + i, values);
    }
    return 1;
  }
}

template <class S, CacheType Type>
void write_head(const HeadLayout& shared_layout, char* head, int offset, const float* key,
                const float* value) {
  using Element = CacheElement<Type>;
  const HeadLayout layout = shared_layout;
  Element encoded[kMaxHeadSize];
  const float key_scale = encode_head<S, Type>(layout, key, encoded);
  auto* keys = reinterpret_cast<Element*>(head) + offset;
  for (int i = 0; i < layout.head_size; i++) keys[i * kBlockTokens] = encoded[i];

  const float value_scale = encode_head<S, Type>(layout, value, encoded);
  auto* values = reinterpret_cast<Element*>(head + layout.values_offset) + offset * 32;
  for (int i = 0; i < layout.padded_size; i += 32) {
    __builtin_memcpy(values + i * kBlockTokens, encoded + i, 32 * sizeof(Element));
  }
  if constexpr (Type == CacheType::kInt8) {
    auto* scales = reinterpret_cast<float*>(head + layout.scales_offset);
    scales[offset] = key_scale;
    scales[kBlockTokens + offset] = value_scale;
  }
}

}  // namespace
}  // namespace treadle
