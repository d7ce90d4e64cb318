// Attention over a cache of integers. Queries and weights are rounded to int16, whose products in
// pairs run at twice float32's rate. They are scaled so that no sum can overflow int32.
#pragma once

#include "kernels/attention.h"

namespace treadle {
namespace {

// Stores whole vectors of values as multiples of `scale`.
template <class S, class Code>
TREADLE_INLINE void store_codes(const float* x, int count, float scale, Code* out) {
  const float factor = scale > 1e-30f ? 1 / scale : 0;
  for (int i = 0; i < count; i += S::kLanes) {
    const auto codes = round_to_ints<S>(load<typename S::Floats>(x + i) * factor);
    store(out + i, __builtin_convertvector(codes, Vector<Code, S::kLanes>));
  }
}

// Converts one head, padded with zeros, and returns its scale. The product of two heads that are
// `bounded` fits in int32, since neither is longer than the square root of 2 ** 31.
template <class S, class Code>
float encode_integers(const HeadLayout& layout, const float* x, bool bounded, Code* out) {
  using Floats = typename S::Floats;
  float padded[kMaxHeadSize];
  pad_head(layout, x, padded);
  typename S::Ints largest{};
  Floats squares{};
  for (int i = 0; i < layout.padded_size; i += S::kLanes) {
    const Floats values = load<Floats>(padded + i);
    largest = greater(largest, magnitude_bits<S>(values));
    squares = S::fma(values, values, squares);
  }
  constexpr float kMost = sizeof(Code) == 1 ? INT8_MAX : INT16_MAX;
  float scale = __builtin_bit_cast(float, reduce(largest, greater)) / kMost;
  if (bounded) scale = greater(__builtin_sqrtf(reduce(squares, plus)) / 46000, scale);
  store_codes<S>(padded, layout.padded_size, scale, out);
  return scale;
}

template <class S>
void round_query(const HeadLayout& layout, float* query) {
  query[kMaxHeadSize] = encode_integers<S>(layout, query, true, reinterpret_cast<int16_t*>(query));
}

template <class S, class Code>
void write_integers(const HeadLayout& shared_layout, char* head, int offset, const float* key,
                    const float* value) {
  const HeadLayout layout = shared_layout;
  auto* scales = reinterpret_cast<float*>(head + layout.scales_offset) + offset;
  Code codes[kMaxHeadSize];
  scales[0] = encode_integers<S>(layout, key, true, codes);
  auto* keys = reinterpret_cast<Code*>(head) + 2 * offset;
  for (int i = 0; i < layout.head_size; i += 2) {
    __builtin_memcpy(keys + i * kBlockTokens, codes + i, 2 * sizeof(Code));
  }
  scales[kBlockTokens] = encode_integers<S>(layout, value, false, codes);
  interleave_value<2>(layout, head, offset, codes);
}

template <class S, class Code, int Rows>
struct IntegerAttentionTile {
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  using Sums = typename S::PairTotals;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kVectors = tile_vectors<S>(Rows, S::kFloatSums);
  static constexpr int kWidth = kVectors * kLanes;

  const SegmentRows segment;
  alignas(kCacheLine) float scores[Rows][kSegmentKeys];
  alignas(kCacheLine) int16_t weights[Rows][kSegmentKeys];
  float weight_scales[Rows];

  explicit IntegerAttentionTile(const SegmentRows& segment) : segment(segment) {}

  void run(float* partials) {
    const int size = segment.rows.layout.padded_size, stride = size + kPartialExtra;
    score();
    // Stage by stage, so that one row's latency is hidden behind the others' work.
    for (int r = 0; r < Rows; r++) partials[r * stride + size] = segment.mask<S>(r, scores[r]);
    for (int r = 0; r < Rows; r++) soften(r, partials + r * stride + size);
    const int begin = segment.begin,
              count = greater(0, (segment.end - begin + kLanes - 1) & -kLanes);
    for (int r = 0; r < Rows; r++) {
      store_codes<S>(scores[r] + begin, count, weight_scales[r], weights[r] + begin);
    }
    weigh_values(partials, stride);
  }

  const float* scales_at(int key) const {
    return reinterpret_cast<const float*>(segment.head_at(key) +
                                          segment.rows.layout.scales_offset) +
           key % kBlockTokens;
  }

  // sums[r][v] += left(r) . the pairs from `right` on. Meanwhile as much is fetched from `ahead`.
  template <class Left>
  static TREADLE_INLINE void add_pairs(Sums (&sums)[Rows][kVectors], Left left, const Code* right,
                                       const char* ahead) {
    TREADLE_UNROLL
    for (size_t at = 0; at < 2 * kWidth * sizeof(Code); at += kCacheLine) {
      __builtin_prefetch(ahead + at, 0, 2);
    }
    for_outer_product<Rows, kVectors>(
        [&](int r) TREADLE_LAMBDA { return S::splat_word(left(r)); },
        [&](int v) TREADLE_LAMBDA {
          const Code* pairs = right + 2 * v * kLanes;
          return sizeof(Code) == 1 ? S::load_byte_pairs(pairs) : load<Ints>(pairs);
        },
        [&](int r, int v, Ints a, Ints b)
            TREADLE_LAMBDA { sums[r][v] = S::dot_pairs(sums[r][v], a, b); });
  }

  void score() {
    const HeadLayout& layout = segment.rows.layout;
    const float* queries = segment.queries();
    const int size = layout.head_size;
    for (int key = segment.begin; key < segment.end; key += kWidth) {
      const char* head = segment.head_at(key);
      const auto* keys = reinterpret_cast<const Code*>(head) + 2 * (key % kBlockTokens);
      // While these keys are scored, their values come in from memory.
      const char* ahead = head + layout.values_offset + key % kBlockTokens * size * sizeof(Code);
      Sums sums[Rows][kVectors] = {};
      for (int pair = 0; 2 * pair < size; pair++) {
        add_pairs(
            sums, [&](int r) TREADLE_LAMBDA { return queries + r * kQueryStride + pair; },
            keys + pair * 2 * kBlockTokens, ahead + pair * 2 * kWidth * sizeof(Code));
      }
      const float* scales = scales_at(key);
      for_tile<Rows, kVectors>([&](int r, int v) TREADLE_LAMBDA {
        const Floats both =
            load<Floats>(scales + v * kLanes) * queries[r * kQueryStride + kMaxHeadSize];
        store(&scores[r][key + v * kLanes], __builtin_convertvector(sums[r][v], Floats) * both);
      });
    }
  }

  // Turns a row's scores into weights, times their values' scales. As codes, those sum to 32,767.
  void soften(int r, float* summary) {
    const float top = summary[0];
    Floats totals{}, scaled_totals{};
    for (int key = segment.begin; key < segment.end; key += kLanes) {
      const Floats plain = exp_negative<S>(load<Floats>(scores[r] + key) - top);
      // The scale of a slot that the row cannot see may be NaN.
      const Floats scaled =
          plain == 0 ? plain : plain * load<Floats>(scales_at(key) + kBlockTokens);
      totals += plain;
      scaled_totals += scaled;
      store(scores[r] + key, scaled);
    }
    summary[1] = reduce(totals, plus);
    weight_scales[r] = reduce(scaled_totals, plus) / INT16_MAX;
  }

  void weigh_values(float* partials, int stride) const {
    const HeadLayout& layout = segment.rows.layout;
    for (int column = 0; column < layout.padded_size; column += kWidth) {
      Sums sums[Rows][kVectors] = {};
      for (int key = segment.begin; key < segment.end; key += kBlockTokens) {
        const auto* values =
            reinterpret_cast<const Code*>(segment.head_at(key) + layout.values_offset) +
            column / 32 * 32 * kBlockTokens + 2 * (column % 32);
        // While these values are weighed, the next segment's keys come in from memory.
        const char* ahead = segment.head_after(key) + column * kBlockTokens * sizeof(Code);
        const int count = lesser(kBlockTokens, segment.end - key);
        for (int i = 0; i < count; i += 2) {
          add_pairs(
              sums, [&](int r) TREADLE_LAMBDA { return &weights[r][key + i]; }, values + i * 32,
              ahead + i * kWidth * sizeof(Code));
        }
      }
      for_tile<Rows, kVectors>([&](int r, int v) TREADLE_LAMBDA {
        store(partials + r * stride + column + v * kLanes,
              __builtin_convertvector(sums[r][v], Floats) * weight_scales[r]);
      });
    }
  }
};

template <class S, class Code>
constexpr CacheKernel integer_cache() {
  return {write_integers<S, Code>, attend_segment<S, Code, IntegerAttentionTile>, round_query<S>};
}

}  // namespace
}  // namespace treadle
