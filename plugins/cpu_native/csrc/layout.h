// How the cache lies in memory, and how weights are drawn from it. Every tier shares these.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treadle {

constexpr int kCacheLine = 64;

// How a CPU draws the most from memory when that is the limit: by prefetch instructions in two
// streams or in one, or by its own prefetcher, which those instructions would only hold back.
enum class Streaming { kTwoStreams, kOneStream, kHardware };

// What differs between CPUs that run the same tier. None of it changes a result.
struct Tuning {
  Streaming streaming = Streaming::kTwoStreams;
  // Up to this many tokens read sym_int4's codes in place, if that is more than the tier's own
  // limit.
  int packed_tokens = 0;
  // Whether 512-bit tiles look up rot_int4's codes in place for any number of tokens.
  bool packed_rotated = false;
};

// A panel's part of the output and of the residual, which are touched as soon as its sums are
// whole. Rows of a matrix lie too far apart for a CPU to fetch them ahead by itself.
struct ResultRows {
  const float* firsts[2] = {};  // either may be null
  size_t strides[2] = {};
};

// One head of one cache block holds keys as [head_size][32 tokens], then values as
// [padded_size / 32][32 tokens][32]. Integers are multiplied in pairs, so their keys are
// [head_size / 2][32 tokens][2] and their values [padded_size / 32][16 pairs of tokens][32][2].
// A scale for each key and each value follows them. rot_int8 has fours in place of pairs, and then
// the keys' second bytes.
constexpr int kBlockTokens = 32;
constexpr int kMaxHeadSize = 512;

enum class CacheType { kFloat16, kBfloat16, kFloat32, kInt8, kInt16, kRotInt8 };
constexpr int kCacheTypes = 6;

struct HeadLayout {
  int head_size;
  int padded_size;
  size_t values_offset;
  size_t scales_offset;
  size_t fine_offset;
  size_t bytes;
};

// Attention is cut at fixed key positions and merged in order, so that its result does not depend
// on how the work was split. A partial result is padded_size sums, the largest score, the total.
constexpr int kSegmentKeys = 128;
constexpr int kPartialExtra = 16;

}  // namespace treadle
