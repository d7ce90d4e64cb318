// Where keys and values lie. Both are [block][head][...], with heads padded to eights.
//
// Keys go on as [eight dimensions][token][dimension], and values as [eight tokens][dimension]
// [token]. So with a lane for each key, or for each dimension of the values, a load takes eight
// elements in each lane and is contiguous across the sub-group.
#pragma once

#include <type_traits>

#include "queue.h"

namespace treadle {

constexpr int kBlock = 16;  // tokens

inline int padded_head(const CacheLayer& layer) { return round_up(layer.head_size, 8); }

inline size_t head_start(const CacheLayer& layer, int block, int head) {
  return (size_t(block) * layer.heads + head) * kBlock * padded_head(layer);
}

inline int key_offset(int token, int dimension) {
  return (dimension / 8 * kBlock + token) * 8 + dimension % 8;
}

inline int value_offset(const CacheLayer& layer, int token, int dimension) {
  return (token / 8 * padded_head(layer) + dimension) * 8 + token % 8;
}

inline void store_element(void* array, Element element, size_t index, float value) {
  if (element == Element::kFloat32) {
    static_cast<float*>(array)[index] = value;
  } else if (element == Element::kFloat16) {
    static_cast<sycl::half*>(array)[index] = value;
  } else {
    const auto bits = sycl::bit_cast<uint32_t>(value);
    const uint16_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    static_cast<uint16_t*>(array)[index] = sycl::isnan(value) ? 0x7fc0 : nearest_even;
  }
}

template <Element E>
inline void load_eight(const void* array, size_t index, float (&values)[8]) {
  using Stored = std::conditional_t<E == Element::kFloat32, sycl::vec<uint32_t, 8>, sycl::uint4>;
  const Stored words = static_cast<const Stored*>(array)[index / 8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if constexpr (E == Element::kFloat32) {
      values[i] = sycl::bit_cast<float>(words[i]);
    } else {
      const uint16_t bits = words[i / 2] >> (i % 2 * 16);
      values[i] = E == Element::kFloat16 ? float(sycl::bit_cast<sycl::half>(bits))
                                         : sycl::bit_cast<float>(uint32_t(bits) << 16);
    }
  }
}

}  // namespace treadle
