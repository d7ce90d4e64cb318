// Attention in byte dot products, at four times float32's rate. Every head is rotated first, so
// that no channel stands out and one scale suits them all. It needs a dot() that cannot saturate.
#pragma once

#include "kernels/attention.h"
#include "kernels/rotated_activations.h"

namespace treadle {
namespace {

// A key or a query has a second byte, which counts in this fraction of the first one's unit.
constexpr float kFineSteps = 254;
// The second bytes count in a score only if its error would otherwise have this standard deviation.
constexpr float kMostScoreError = 0.06f;
// That deviation, for each unit of both scales and of the head size's root. A rotated head's codes
// are about 48 in size, and each side's rounding has a variance of 1 / 12.
constexpr float kErrorForScales = 20;

// Beside one heavy key, many light ones would all round the same way. So each place in a segment
// adds its own offset first. A stride near the golden ratio spreads them evenly over any run of
// keys.
struct alignas(kCacheLine) Dither {
  float offsets[kSegmentKeys];
  constexpr Dither() {
    for (int key = 0; key < kSegmentKeys; key++) {
      offsets[key] = (key * 79 % kSegmentKeys + 0.5f) / kSegmentKeys - 0.5f;
    }
  }
};
constexpr Dither kDither;

// It takes the place of the query's floats.
struct __attribute__((may_alias)) RotatedQuery {
  float scale;
  int32_t start, fine_start;  // which undo the bias of the keys' codes
  int8_t codes[kMaxHeadSize], fine_codes[kMaxHeadSize];
};
static_assert(sizeof(RotatedQuery) <= kQueryStride * sizeof(float));

// This keeps products between heads as they are, and is its own inverse.
template <class S>
void rotate_head(const HeadLayout& layout, float* x) {
  for (int size = kMaxHeadSize, left = layout.padded_size; left > 0; size /= 2) {
    if (left < size) continue;
    hadamard<S>(x, size);
    const float factor = 1 / __builtin_sqrtf(size);
    for (int i = 0; i < size; i += S::kLanes)
      store(x + i, load<typename S::Floats>(x + i) * factor);
    x += size, left -= size;
  }
}

// Rotates and rounds one head, and returns its scale.
template <class S>
float encode_rotated(const HeadLayout& layout, const float* x, int8_t* codes, int8_t* fine_codes) {
  using Floats = typename S::Floats;
  constexpr int kVectors = kGroupSize / S::kLanes;
  alignas(kCacheLine) float head[kMaxHeadSize];
  pad_head(layout, x, head);
  rotate_head<S>(layout, head);
  typename S::Ints largest{};
  for (int i = 0; i < layout.padded_size; i += S::kLanes) {
    largest = greater(largest, magnitude_bits<S>(load<Floats>(head + i)));
  }
  const float bound = __builtin_bit_cast(float, reduce(largest, greater));
  for (int i = 0; i < layout.padded_size; i += kGroupSize) {
    typename S::Ints whole[kVectors], fine[kVectors];
    for (int v = 0; v < kVectors; v++) {
      const Floats exact = load<Floats>(head + i + v * S::kLanes) * int8_factor(bound);
      whole[v] = round_to_ints<S>(exact);
      fine[v] = round_to_ints<S>((exact - __builtin_convertvector(whole[v], Floats)) * kFineSteps);
    }
    S::store_bytes(codes + i, whole);
    S::store_bytes(fine_codes + i, fine);
  }
  return bound * (1.f / 127) + (bound - bound);  // NaN for an infinite head
}

template <class S>
void rotate_query(const HeadLayout& layout, float* floats) {
  auto& query = *reinterpret_cast<RotatedQuery*>(floats);
  query.scale = encode_rotated<S>(layout, floats, query.codes, query.fine_codes);
  int sum = 0, fine_sum = 0;
  for (int i = 0; i < layout.padded_size; i++)
    sum += query.codes[i], fine_sum += query.fine_codes[i];
  query.start = -128 * sum;
  query.fine_start = -128 * (sum + fine_sum);
}

template <class S>
void write_rotated(const HeadLayout& shared_layout, char* head, int offset, const float* key,
                   const float* value) {
  const HeadLayout layout = shared_layout;
  auto* scales = reinterpret_cast<float*>(head + layout.scales_offset) + offset;
  int8_t codes[kMaxHeadSize], fine_codes[kMaxHeadSize];
  scales[0] = encode_rotated<S>(layout, key, codes, fine_codes);
  for (int i = 0; i < layout.padded_size; i += 4) {
    char* quad = head + i * kBlockTokens + 4 * offset;
    store(quad, load<uint32_t>(codes + i) ^ 0x80808080);
    store(quad + layout.fine_offset, load<uint32_t>(fine_codes + i) ^ 0x80808080);
  }
  scales[kBlockTokens] = encode_rotated<S>(layout, value, codes, fine_codes);
  interleave_value<4>(layout, head, offset, codes);
}

// exp(x) for -60 <= x <= 0, to one part in 10,000. A weight is then rounded to a byte.
template <class S>
TREADLE_INLINE typename S::Floats rough_exp(typename S::Floats x) {
  using Words = typename S::Words;
  const auto log2e = S::splat(1.44269504f), shifted = S::fma(x, log2e, S::splat(kRounder));
  const auto power = polynomial<S>(S::fma(x, log2e, kRounder - shifted), 0.999929f, 0.693276f,
                                   0.242604f, 0.055089f);
  return power * typename S::Floats((Words(shifted) + 127) << 23);
}

template <class S, class, int Rows>
struct RotatedAttentionTile {
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kVectors = tile_vectors<S>(Rows, S::kFloatSums);
  static constexpr int kWidth = kVectors * kLanes;
  using Sums = Ints[Rows][kVectors];

  const SegmentRows segment;
  alignas(kCacheLine) float scores[Rows][kSegmentKeys];
  alignas(kCacheLine) uint8_t weights[Rows][kSegmentKeys];
  alignas(kCacheLine) float value_scales[kSegmentKeys] = {};
  float heaviest[Rows];

  explicit RotatedAttentionTile(const SegmentRows& segment) : segment(segment) {}

  void run(float* partials) {
    const int size = segment.rows.layout.padded_size, stride = size + kPartialExtra;
    score();
    // Stage by stage, so that one row's latency is hidden behind the others' work.
    for (int r = 0; r < Rows; r++) {
      partials[r * stride + size] = segment.mask<S, true>(r, scores[r]);
    }
    for (int r = 0; r < Rows; r++) soften(r, partials + r * stride + size);
    for (int r = 0; r < Rows; r++) round_weights(r);
    weigh_values(partials, stride);
  }

  const RotatedQuery& query(int r) const {
    return *reinterpret_cast<const RotatedQuery*>(segment.queries() + r * kQueryStride);
  }

  // sums[r][v] += left(r) . the quads from `right` on. Meanwhile as much is fetched from `ahead`.
  template <bool LeftIsSigned, class Left>
  static TREADLE_INLINE void add_quads(Sums& sums, Left left, const char* right,
                                       const char* ahead) {
    TREADLE_UNROLL
    for (int at = 0; at < 4 * kWidth; at += kCacheLine) __builtin_prefetch(ahead + at, 0, 2);
    for_outer_product<Rows, kVectors>(
        [&](int r) TREADLE_LAMBDA { return S::splat_word(left(r)); },
        [&](int v) TREADLE_LAMBDA { return load<Ints>(right + 4 * v * kLanes); },
        [&](int r, int v, Ints a, Ints b) TREADLE_LAMBDA {
          sums[r][v] = S::in_register(
              S::template dot<true>(sums[r][v], LeftIsSigned ? b : a, LeftIsSigned ? a : b));
        });
  }

  template <auto Codes>
  TREADLE_INLINE void add_scores(Sums& sums, const char* keys, const char* ahead) const {
    for (int i = 0, size = segment.rows.layout.padded_size; i < size; i += 4) {
      add_quads<true>(
          sums, [&](int r) TREADLE_LAMBDA { return query(r).*Codes + i; }, keys + i * kBlockTokens,
          ahead + i * kWidth);
    }
  }

  void score() {
    const HeadLayout& layout = segment.rows.layout;
    const float limit = kMostScoreError / kErrorForScales / __builtin_sqrtf(layout.padded_size);
    float largest_query = 0;
    for (int r = 0; r < Rows; r++) largest_query = greater(query(r).scale, largest_query);
    for (int key = segment.begin; key < segment.end; key += kWidth) {
      const int within = key % kBlockTokens;
      const char *head = segment.head_at(key), *keys = head + 4 * within;
      const float* scales = reinterpret_cast<const float*>(head + layout.scales_offset) + within;
      Sums sums;
      for_tile<Rows, kVectors>([&](int r, int v)
                                   TREADLE_LAMBDA { sums[r][v] = S::splat_word(&query(r).start); });
      // While these keys are scored, their values come in from memory.
      add_scores<&RotatedQuery::codes>(sums, keys,
                                       head + layout.values_offset + within * layout.padded_size);
      for_tile<Rows, kVectors>([&](int r, int v) TREADLE_LAMBDA {
        const Floats both = load<Floats>(scales + v * kLanes) * query(r).scale;
        store(&scores[r][key + v * kLanes], __builtin_convertvector(sums[r][v], Floats) * both);
      });
      Ints coarse{};
      for (int at = 0; at < kWidth; at += kLanes) {
        coarse |= load<Floats>(scales + at) * largest_query > limit;
        store(value_scales + key + at, load<Floats>(scales + kBlockTokens + at));
      }
      if (reduce(coarse, plus)) refine(key, keys, scales, limit);
    }
  }

  // Each score is judged by its own query and key, so that it does not depend on the tile.
  __attribute__((noinline)) void refine(int key, const char* keys, const float* scales,
                                        float limit) {
    const char* fine_keys = keys + segment.rows.layout.fine_offset;
    Sums sums;
    for_tile<Rows, kVectors>(
        [&](int r, int v) TREADLE_LAMBDA { sums[r][v] = S::splat_word(&query(r).fine_start); });
    add_scores<&RotatedQuery::fine_codes>(sums, keys, fine_keys);
    add_scores<&RotatedQuery::codes>(sums, fine_keys, fine_keys);
    for_tile<Rows, kVectors>([&](int r, int v) TREADLE_LAMBDA {
      float* at = &scores[r][key + v * kLanes];
      const Floats both = load<Floats>(scales + v * kLanes) * query(r).scale;
      const Floats rest = __builtin_convertvector(sums[r][v], Floats) * (1 / kFineSteps);
      store(at, both > limit ? S::fma(rest, both, load<Floats>(at)) : load<Floats>(at));
    });
  }

  // Turns a row's scores into weights, times their values' scales.
  TREADLE_INLINE void soften(int r, float* summary) {
    const float top = summary[0];
    Floats totals{};
    Ints largest{};
    TREADLE_UNROLL
    for (int key = 0; key < kSegmentKeys; key += kLanes) {
      const Floats below = load<Floats>(scores[r] + key) - top, plain = rough_exp<S>(below);
      // Not a product with zero: the scale of a slot that the row cannot see may be NaN.
      const Floats scaled = below < -60.f ? Floats{} : plain * load<Floats>(value_scales + key);
      totals = below < -60.f ? totals : totals + plain;
      largest = greater(largest, magnitude_bits<S>(scaled));
      store(scores[r] + key, scaled);
    }
    summary[1] = reduce(totals, plus);
    heaviest[r] = __builtin_bit_cast(float, reduce(largest, greater));
  }

  TREADLE_INLINE void round_weights(int r) {
    const float factor = heaviest[r] > 1e-30f ? 255 / heaviest[r] : 0;
    TREADLE_UNROLL
    for (int key = 0; key < kSegmentKeys; key += 4 * kLanes) {
      Ints codes[4];
      TREADLE_UNROLL
      for (int v = 0; v < 4; v++) {
        const int at = key + v * kLanes;
        const Floats weight = load<Floats>(scores[r] + at),
                     offset = load<Floats>(kDither.offsets + at);
        codes[v] = Ints(S::fma(weight, S::splat(factor), offset) + kRounder) & 255;
      }
      S::store_unsigned_bytes(weights[r] + key, codes);
    }
  }

  void weigh_values(float* partials, int stride) const {
    const HeadLayout& layout = segment.rows.layout;
    for (int column = 0; column < layout.padded_size; column += kWidth) {
      Sums sums = {};
      for (int key = segment.begin; key < segment.end; key += kBlockTokens) {
        const char* values = segment.head_at(key) + layout.values_offset +
                             column / 32 * 32 * kBlockTokens + 4 * (column % 32);
        // While these values are weighed, the next segment's keys come in from memory.
        const char* ahead = segment.head_after(key) + column * kBlockTokens;
        const int count = lesser(kBlockTokens, segment.end - key);
        for (int i = 0; i < count; i += 4) {
          add_quads<false>(
              sums, [&](int r) TREADLE_LAMBDA { return &weights[r][key + i]; }, values + i * 32,
              ahead + i * kWidth);
        }
      }
      for_tile<Rows, kVectors>([&](int r, int v) TREADLE_LAMBDA {
        store(partials + r * stride + column + v * kLanes,
              __builtin_convertvector(sums[r][v], Floats) * (heaviest[r] * (1.f / 255)));
      });
    }
  }
};

template <class S>
constexpr CacheKernel rotated_cache() {
  return {write_rotated<S>, attend_segment<S, int8_t, RotatedAttentionTile>, rotate_query<S>,
          rotate_head<S>};
}

}  // namespace
}  // namespace treadle
