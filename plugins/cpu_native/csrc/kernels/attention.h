// Attention over one segment of keys. Queries that share a key head are rows of one small matmul,
// in prefill and decode alike. A key that a row cannot see adds an exact zero.
#pragma once

#include "kernels/activations.h"
#include "kernels/cache_elements.h"

namespace treadle {
namespace {

// A tile's rows, and which of a segment's keys they see.
struct SegmentRows {
  const QueryRows& rows;
  const int first_row, count;
  const int origin;  // the segment's first position; other key indexes count from it
  // From the start of the block with the first key that any row sees, to the last such key.
  const int begin = first_seen(0) / kBlockTokens * kBlockTokens, end = end_seen(count - 1);

  int end_seen(int r) const { return clamp(rows.lasts[first_row + r] + 1 - origin); }
  int first_seen(int r) const {
    return clamp(greater(rows.positions[first_row + r] + 1 - rows.window, 0) - origin);
  }
  static int clamp(int key) { return greater(0, lesser(key, kSegmentKeys)); }

  const float* queries() const { return rows.queries + first_row * kQueryStride; }

  const char* head_at(int key) const {
    return rows.head + rows.block_table[unsigned(origin + key) / kBlockTokens] * rows.block_stride;
  }

  // That of the same key in the next segment, or of the last key if there is none.
  const char* head_after(int key) const {
    return head_at(lesser(key + kSegmentKeys, rows.lasts[rows.count - 1] - origin));
  }

  // Caps a row's scores, hides those that it cannot see, and returns the largest. With `Whole`, it
  // also hides those that no row sees, so that loops over the row have a constant length.
  template <class S, bool Whole = false>
  TREADLE_INLINE float mask(int r, float* row) const {
    const int first = first_seen(r), last = end_seen(r),
              padded = (end + S::kLanes - 1) & -S::kLanes;
    if (rows.soft_cap > 0) soft_cap<S>(row + begin, rows.soft_cap, padded - begin, row + begin);
    // Overwritten, not added to: the unwritten slots of a block may hold NaN.
    const int from = Whole ? 0 : begin, to = Whole ? kSegmentKeys : padded;
    for (int key = from; key < lesser(first, to); key++) row[key] = -kInfinity;
    for (int key = greater(last, from); key < to; key++) row[key] = -kInfinity;
    auto tops = S::splat(-__FLT_MAX__);
    for (int key = from; key < to; key += S::kLanes) {
      tops = greater(tops, load<typename S::Floats>(row + key));
    }
    return reduce(tops, greater);
  }
};

template <class S, class Element, int Rows>
struct AttentionTile {
  using Floats = typename S::Floats;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kVectors = tile_vectors<S>(Rows, S::kFloatSums);
  static constexpr int kWidth = kVectors * kLanes;

  const SegmentRows segment;
  alignas(kCacheLine) float scores[Rows][kSegmentKeys];

  explicit AttentionTile(const SegmentRows& segment) : segment(segment) {}

  void run(float* partials) {
    const int size = segment.rows.layout.padded_size, stride = size + kPartialExtra;
    score();
    for (int r = 0; r < Rows; r++) partials[r * stride + size] = segment.mask<S>(r, scores[r]);
    for (int r = 0; r < Rows; r++) soften(scores[r], partials + r * stride + size);
    weigh_values(partials, stride);
  }

  void score() {
    const HeadLayout& layout = segment.rows.layout;
    const float* queries = segment.queries();
    const int size = layout.head_size;
    for (int key = segment.begin; key < segment.end; key += kWidth) {
      const char* head = segment.head_at(key);
      const auto* keys = reinterpret_cast<const Element*>(head) + key % kBlockTokens;
      // While these keys are scored, their values come in from memory.
      const char* ahead = head + layout.values_offset + key % kBlockTokens * size * sizeof(Element);
      Floats sums[Rows][kVectors] = {};
      for (int i = 0; i < size; i++) {
        __builtin_prefetch(ahead + i * kWidth * sizeof(Element), 0, 2);
        add_outer_product<S>(
            sums, [&](int r) TREADLE_LAMBDA { return queries[r * kQueryStride + i]; },
            [&](int v)
                TREADLE_LAMBDA { return load_cached<S>(keys + i * kBlockTokens + v * kLanes); });
      }
      for_tile<Rows, kVectors>(
          [&](int r, int v) TREADLE_LAMBDA { store(&scores[r][key + v * kLanes], sums[r][v]); });
    }
  }

  // Turns a row's scores into weights, and stores their total after their largest score.
  void soften(float* row, float* summary) const {
    const float top = summary[0];
    Floats totals{};
    for (int key = segment.begin; key < segment.end; key += kLanes) {
      const Floats weights = exp_negative<S>(load<Floats>(row + key) - top);
      totals += weights;
      store(row + key, weights);
    }
    summary[1] = reduce(totals, plus);
  }

  void weigh_values(float* partials, int stride) const {
    const HeadLayout& layout = segment.rows.layout;
    for (int column = 0; column < layout.padded_size; column += kWidth) {
      Floats sums[Rows][kVectors] = {};
      for (int key = segment.begin; key < segment.end; key += kBlockTokens) {
        const auto* values =
            reinterpret_cast<const Element*>(segment.head_at(key) + layout.values_offset) +
            column / 32 * 32 * kBlockTokens + column % 32;
        // While these values are weighed, the next segment's keys come in from memory.
        const char* ahead = segment.head_after(key) + column * kBlockTokens * sizeof(Element);
        const int count = lesser(kBlockTokens, segment.end - key);
        for (int i = 0; i < count; i++) {
          __builtin_prefetch(ahead + i * kWidth * sizeof(Element), 0, 2);
          add_outer_product<S>(
              sums, [&](int r) TREADLE_LAMBDA { return scores[r][key + i]; },
              [&](int v) TREADLE_LAMBDA { return load_cached<S>(values + i * 32 + v * kLanes); });
        }
      }
      for_tile<Rows, kVectors>([&](int r, int v) TREADLE_LAMBDA {
        store(partials + r * stride + column + v * kLanes, sums[r][v]);
      });
    }
  }
};

template <class S, class Element, template <class, class, int> class Tile>
void attend_segment(const QueryRows& rows, int segment, float* partials) {
  const int stride = rows.layout.padded_size + kPartialExtra;
  for (int row = 0; row < rows.count; row += S::kFloatRows) {
    with_constant<S::kFloatRows>(rows.count - row, [&]<int Rows>() {
      Tile<S, Element, Rows>({rows, row, Rows, segment * kSegmentKeys})
          .run(partials + row * stride);
    });
  }
}

template <class S, class Element>
constexpr CacheKernel float_cache() {
  return {write_head<S, Element>, attend_segment<S, Element, AttentionTile>, nullptr};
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
