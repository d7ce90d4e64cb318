// Attention over one segment of keys. Queries that share a key head are rows of one small matmul,
// in prefill and decode alike. A key that a row cannot see adds an exact zero.
#pragma once

#include "kernels/activations.h"
#include "kernels/cache_elements.h"

namespace treadle {
namespace {

template <class S, CacheType Type, int Rows>
struct AttentionTile {
  using Floats = typename S::Floats;
  using Element = CacheElement<Type>;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kVectors = tile_vectors<S>(Rows, S::kFloatSums);
  static constexpr int kWidth = kVectors * kLanes;

  const QueryRows& rows;
  const int first_row;
  const int origin;  // the segment's first position; other key indexes count from it
  // From the start of the block with the first key that any row sees, to the last such key.
  const int begin = first_seen(0) / kBlockTokens * kBlockTokens, end = end_seen(Rows - 1);
  alignas(kCacheLine) float scores[Rows][kSegmentKeys];

  AttentionTile(const QueryRows& rows, int first_row, int segment)
      : rows(rows), first_row(first_row), origin(segment * kSegmentKeys) {}

  int end_seen(int r) const { return clamp(rows.positions[first_row + r] + 1 - origin); }
  int first_seen(int r) const {
    return clamp(greater(rows.positions[first_row + r] + 1 - rows.window, 0) - origin);
  }
  static int clamp(int key) { return greater(0, lesser(key, kSegmentKeys)); }

  const char* head_at(int key) const {
    return rows.head + rows.block_table[(origin + key) / kBlockTokens] * rows.block_stride;
  }

  const float* scales_at(int key) const {
    return reinterpret_cast<const float*>(head_at(key) + rows.layout.scales_offset) +
           key % kBlockTokens;
  }

  void run(float* partials) {
    const int stride = rows.layout.padded_size + kPartialExtra;
    partials += first_row * stride;
    score();
    for (int r = 0; r < Rows; r++) soften(r, partials + r * stride + rows.layout.padded_size);
    weigh_values(partials, stride);
  }

  void score() {
    const int size = rows.layout.head_size;
    const float* queries = rows.queries + first_row * size;
    for (int key = begin; key < end; key += kWidth) {
      const auto* keys = reinterpret_cast<const Element*>(head_at(key)) + key % kBlockTokens;
      // While these keys are scored, their values come in from memory.
      const char* ahead =
          head_at(key) + rows.layout.values_offset + key % kBlockTokens * size * sizeof(Element);
      Floats sums[Rows][kVectors] = {};
      for (int i = 0; i < size; i++) {
        __builtin_prefetch(ahead + i * kWidth * sizeof(Element), 0, 2);
        add_outer_product<S>(
            sums, [&](int r) TREADLE_LAMBDA { return queries[r * size + i]; },
            [&](int v) TREADLE_LAMBDA {
              return load_cached<S, Type>(keys + i * kBlockTokens + v * kLanes);
            });
      }
      for_tile<Rows, kVectors>([&](int r, int v) TREADLE_LAMBDA {
        if constexpr (Type == CacheType::kInt8) {
          sums[r][v] *= load<Floats>(scales_at(key) + v * kLanes);
        }
        store(&scores[r][key + v * kLanes], sums[r][v]);
      });
    }
  }

  // Turns a row's scores into weights, and stores their largest score and their total.
  void soften(int r, float* summary) {
    float* row = scores[r];
    const int first = first_seen(r), last = end_seen(r), padded = (end + kLanes - 1) & -kLanes;
    if (rows.soft_cap > 0) soft_cap<S>(row + begin, rows.soft_cap, padded - begin, row + begin);
    // Overwritten, not added to: the unwritten slots of a block may hold NaN.
    for (int key = begin; key < lesser(first, padded); key++) row[key] = -kInfinity;
    for (int key = greater(last, begin); key < padded; key++) row[key] = -kInfinity;

    Floats tops = S::splat(-__FLT_MAX__), totals{};
    for (int key = begin; key < end; key += kLanes) tops = greater(tops, load<Floats>(row + key));
    const float top = reduce(tops, greater);
    for (int key = begin; key < end; key += kLanes) {
      Floats weights = exp_negative<S>(load<Floats>(row + key) - top);
      totals += weights;
      if constexpr (Type == CacheType::kInt8) {
        weights *= load<Floats>(scales_at(key) + kBlockTokens);
      }
      store(row + key, weights);
    }
    summary[0] = top;
    summary[1] = reduce(totals, plus);
  }

  void weigh_values(float* partials, int stride) const {
    const int last_key = rows.positions[rows.count - 1] - origin;
    for (int column = 0; column < rows.layout.padded_size; column += kWidth) {
      Floats sums[Rows][kVectors] = {};
      for (int key = begin; key < end; key += kBlockTokens) {
        const auto* values =
            reinterpret_cast<const Element*>(head_at(key) + rows.layout.values_offset) +
            column / 32 * 32 * kBlockTokens + column % 32;
        // While these values are weighed, the next segment's keys come in from memory.
        const char* ahead =
            head_at(lesser(key + kSegmentKeys, last_key)) + column * kBlockTokens * sizeof(Element);
        const int count = lesser(kBlockTokens, end - key);
        for (int i = 0; i < count; i++) {
          __builtin_prefetch(ahead + i * kWidth * sizeof(Element), 0, 2);
          add_outer_product<S>(
              sums, [&](int r) TREADLE_LAMBDA { return scores[r][key + i]; },
              [&](int v)
                  TREADLE_LAMBDA { return load_cached<S, Type>(values + i * 32 + v * kLanes); });
        }
      }
      for_tile<Rows, kVectors>([&](int r, int v) TREADLE_LAMBDA {
        store(partials + r * stride + column + v * kLanes, sums[r][v]);
      });
    }
  }
};

template <class S, CacheType Type>
void attend_segment(const QueryRows& rows, int segment, float* partials) {
  for (int row = 0; row < rows.count; row += S::kFloatRows) {
    with_constant<S::kFloatRows>(rows.count - row, [&]<int Rows>() {
      AttentionTile<S, Type, Rows>(rows, row, segment).run(partials);
    });
  }
}

template <class S>
void merge_partials(float* totals, const float* partials, int rows, int size) {
  using Floats = typename S::Floats;
  const int stride = size + kPartialExtra;
  for (int r = 0; r < rows; r++, totals += stride, partials += stride) {
    if (partials[size + 1] == 0) continue;  // the row sees none of these keys
    const float top = greater(totals[size], partials[size]);
    const Floats factors = exp_negative<S>(Floats{totals[size] - top, partials[size] - top});
    const float old_factor = factors[0], new_factor = factors[1];
    for (int i = 0; i < size; i += S::kLanes) {
      store(totals + i,
            load<Floats>(totals + i) * old_factor + load<Floats>(partials + i) * new_factor);
    }
    totals[size] = top;
    totals[size + 1] = totals[size + 1] * old_factor + partials[size + 1] * new_factor;
  }
}

}  // namespace
}  // namespace treadle
