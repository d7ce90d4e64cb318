// The kernels that carry state from token to token. A token's arithmetic is the same wherever its
// batch starts or ends.
#pragma once

#include "kernels/math.h"

namespace treadle {
namespace {

template <class S>
void convolve(const float* const* rows, int size, const float* taps, size_t stride,
              const float* bias, int count, float* out) {
  for_each_vector<S>(count, [&](auto read, auto write) TREADLE_LAMBDA {
    auto sums = bias ? read(bias) : typename S::Floats{};
    for (int i = 0; i < size; i++) sums = S::fma(read(rows[i]), read(taps + i * stride), sums);
    write(out, sums);
  });
}

// One pass over the strip for each token updates it, and multiplies it by this token's query and by
// the next token's key. A lone token goes straight from its source to its target.
template <class S>
class DeltaWalk {
 public:
  explicit DeltaWalk(const DeltaStrip& strip) : strip_(strip), size_(strip.key_size) {}

  void run() {
    const bool is_whole = strip_.width == kStripColumns;
    const float* from = strip_.source;
    if (!from || !is_whole) {
      __builtin_memset(held_, 0, size_ * kStripColumns * sizeof(float));
      if (from) copy_rows(from, strip_.width, held_, kStripColumns);
      from = held_;
    }
    // Strips lie end to end, so past this one is the one that this thread is likely to take next.
    const uintptr_t next = uintptr_t(from + size_ * kStripColumns);
    recall(from, next);
    for (int token = 0; token < strip_.tokens; token++) {
      const int32_t row = strip_.targets[token];
      float* target = row < 0 ? nullptr : strip_.states + row * strip_.state_stride;
      prefetch_token(lesser(token + 2, strip_.tokens - 1));
      const uintptr_t ahead = token ? uintptr_t(held_) : next + size_ * kCacheLine;
      if (target && is_whole && token + 1 == strip_.tokens && uintptr_t(target) % kCacheLine == 0) {
        update<S::stream>(token, from, target, ahead);
        S::end_streaming();
      } else {
        update<store<Floats>>(token, from, held_, ahead);
        if (target) copy_rows(held_, kStripColumns, target, strip_.width);
        from = held_;
      }
    }
  }

 private:
  using Floats = typename S::Floats;
  static constexpr int kLanes = S::kLanes, kVectors = kLanes < 8 ? 4 : 2;

  void copy_rows(const float* from, int from_stride, float* to, int to_stride) const {
    for (int i = 0; i < size_; i++) {
      __builtin_memcpy(to + i * to_stride, from + i * from_stride, strip_.width * sizeof(float));
    }
  }

  void prefetch_token(int token) const {
    const size_t row = token * strip_.stride;
    for (int i = 0; i < size_; i += kCacheLine / sizeof(float)) {
      __builtin_prefetch(strip_.queries + row + i);
      __builtin_prefetch(strip_.keys + row + i);
    }
    __builtin_prefetch(strip_.values + row);
    __builtin_prefetch(strip_.values + row + strip_.width - 1);
  }

  // `ahead` is where to prefetch a cache line for each row of the strip.
  void recall(const float* from, uintptr_t ahead) {
    for (int column = 0; column < kStripColumns; column += kVectors * kLanes) {
      Floats sums[1][kVectors] = {};
      for (int i = 0; i < size_; i++) {
        __builtin_prefetch(reinterpret_cast<char*>(ahead + i * kCacheLine), 0, 2);
        const float* row = from + i * kStripColumns + column;
        add_outer_product<S>(
            sums, [&](int) TREADLE_LAMBDA { return strip_.keys[i]; },
            [&](int v) TREADLE_LAMBDA { return load<Floats>(row + v * kLanes); });
      }
      __builtin_memcpy(recalled_ + column, sums, sizeof sums);
    }
  }

  template <auto Store>
  void update(int token, const float* from, float* to, uintptr_t ahead) {
    const DeltaGates gates = strip_.gates[token];
    const size_t row = token * strip_.stride;
    const float *query = strip_.queries + row, *key = strip_.keys + row;
    const float* next_key = token + 1 < strip_.tokens ? key + strip_.stride : key;
    const int size = size_;
    float values[kStripColumns] = {}, results[kStripColumns];
    copy_row(strip_.values + row, values);
    for (int column = 0; column < kStripColumns; column += kVectors * kLanes) {
      Floats changes[kVectors], outputs[kVectors] = {}, recalled[kVectors] = {};
      TREADLE_UNROLL
      for (int v = 0, at = column; v < kVectors; v++, at += kLanes) {
        const Floats expected = load<Floats>(recalled_ + at) * (gates.key_factor * gates.decay);
        changes[v] = (load<Floats>(values + at) - expected) * (gates.key_factor * gates.strength);
      }
      for (int i = 0; i < size; i++) {
        __builtin_prefetch(reinterpret_cast<char*>(ahead + i * kCacheLine), 0, 2);
        const Floats k = S::splat(key[i]), q = S::splat(query[i]), next = S::splat(next_key[i]);
        TREADLE_UNROLL
        for (int v = 0, at = i * kStripColumns + column; v < kVectors; v++, at += kLanes) {
          const Floats state = S::fma(k, changes[v], load<Floats>(from + at) * gates.decay);
          Store(to + at, state);
          outputs[v] = S::fma(q, state, outputs[v]);
          recalled[v] = S::fma(next, state, recalled[v]);
        }
      }
      TREADLE_UNROLL
      for (int v = 0, at = column; v < kVectors; v++, at += kLanes) {
        store(results + at, outputs[v] * gates.query_factor);
        store(recalled_ + at, recalled[v]);
      }
    }
    copy_row(results, strip_.out + token * strip_.out_stride);
  }

  TREADLE_INLINE void copy_row(const float* from, float* to) const {
    if (strip_.width == kStripColumns) {
      __builtin_memcpy(to, from, kStripColumns * sizeof(float));  // a constant size is inlined
    } else {
      __builtin_memcpy(to, from, strip_.width * sizeof(float));
    }
  }

  const DeltaStrip& strip_;
  const int size_;
  alignas(kCacheLine) float recalled_[kStripColumns];  // the coming token's key times the state
  alignas(kCacheLine) float held_[kMaxHeadSize * kStripColumns];
};

template <class S>
void delta_rule(const DeltaStrip& strip) {
  DeltaWalk<S>(strip).run();
}

}  // namespace
}  // namespace treadle
