// Reading and writing the cache in each of its floating-point types.
#pragma once

#include "kernels/math.h"

namespace treadle {
namespace {

enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};

template <class S, class Element>
TREADLE_INLINE typename S::Floats load_cached(const Element* from) {
  using Floats = typename S::Floats;
  if constexpr (std::is_same_v<Element, Float16>) return S::load_float16(from);
  if constexpr (std::is_same_v<Element, Bfloat16>) return Floats(S::load_halves(from) << 16);
  if constexpr (std::is_same_v<Element, float>) return load<Floats>(from);
}

TREADLE_INLINE void pad_head(const HeadLayout& layout, const float* x, float* padded) {
  __builtin_memset(padded + layout.padded_size - 32, 0, 32 * sizeof(float));
  __builtin_memcpy(padded, x, layout.head_size * sizeof(float));
}

// Stores one token's value among those of the `Together` tokens that are multiplied at once.
template <int Together, class Code>
TREADLE_INLINE void interleave_value(const HeadLayout& layout, char* head, int offset,
                                     const Code* codes) {
  auto* values = reinterpret_cast<Code*>(head + layout.values_offset) +
                 offset / Together * Together * 32 + offset % Together;
  for (int i = 0; i < layout.padded_size; i += 32, values += 32 * kBlockTokens) {
    for (int column = 0; column < 32; column++) values[Together * column] = codes[i + column];
  }
}

// Converts one head, padded with zeros.
template <class S, class Element>
void encode_head(const HeadLayout& layout, const float* x, Element* out) {
  float padded[kMaxHeadSize];
  pad_head(layout, x, padded);
  for (int i = 0; i < layout.padded_size; i += S::kLanes) {
    const auto values = load<typename S::Floats>(padded + i);
    if constexpr (std::is_same_v<Element, Float16>) S::store_float16(out + i, values);
    if constexpr (std::is_same_v<Element, Bfloat16>) store_bfloat16<S>(out + i, values);
    if constexpr (std::is_same_v<Element, float>) store(out + i, values);
  }
}

template <class S, class Element>
void write_head(const HeadLayout& shared_layout, char* head, int offset, const float* key,
                const float* value) {
  const HeadLayout layout = shared_layout;
  Element encoded[kMaxHeadSize];
  encode_head<S>(layout, key, encoded);
  auto* keys = reinterpret_cast<Element*>(head) + offset;
  for (int i = 0; i < layout.head_size; i++) keys[i * kBlockTokens] = encoded[i];

  encode_head<S>(layout, value, encoded);
  auto* values = reinterpret_cast<Element*>(head + layout.values_offset) + offset * 32;
  for (int i = 0; i < layout.padded_size; i += 32) {
    __builtin_memcpy(values + i * kBlockTokens, encoded + i, 32 * sizeof(Element));
  }
}

}  // namespace
}  // namespace treadle
