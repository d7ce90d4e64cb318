// How weights and the cache lie in memory. Every tier reads the same layouts.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treadle {

constexpr int kCacheLine = 64;

// A weight is cut into panels of 32 rows, and a panel into blocks of 32 columns. Within a block
// each 32-bit lane belongs to one row, so no kernel needs a horizontal sum.
constexpr int kPanelRows = 32;
constexpr int kGroupSize = 32;
constexpr int kQuads = kGroupSize / 4;

enum class Format { kInt4, kInt8, kBf16, kFp32 };
constexpr int kFormats = 4;

// Codes are stored unsigned, plus kBias, as x86's byte multiplies need. Scales are float16.
struct Int4Block {
  static constexpr int kBias = 8;
  uint8_t codes[kQuads / 2][kPanelRows][4];  // even quads of columns low, odd quads high
  uint16_t scales[kPanelRows];
};

struct Int8Block {
  static constexpr int kBias = 128;
  uint8_t codes[kQuads][kPanelRows][4];
  uint16_t scales[kPanelRows];
};

struct Bf16Block {
  uint16_t values[kGroupSize / 2][kPanelRows][2];
};

struct Fp32Block {
  float values[kGroupSize][kPanelRows];
};

// One head of one cache block holds keys as [head_size][32 tokens], then values as
// [padded_size / 32][32 tokens][32], then, for int8, a float for each key and each value.
constexpr int kBlockTokens = 32;
constexpr int kMaxHeadSize = 512;

enum class CacheType { kFloat16, kBfloat16, kFloat32, kInt8 };
constexpr int kCacheTypes = 4;

struct HeadLayout {
  int head_size;
  int padded_size;
  size_t values_offset;
  size_t scales_offset;
  size_t bytes;
};

// Attention is cut at fixed key positions and merged in order, so that its result does not depend
// on how the work was split. A partial result is padded_size sums, the largest score, the total.
constexpr int kSegmentKeys = 128;
constexpr int kPartialExtra = 16;

}  // namespace treadle
