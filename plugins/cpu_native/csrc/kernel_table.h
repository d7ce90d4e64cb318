// What a tier supplies: single-threaded kernels, which the rest of the module spreads over threads.
#pragma once

#include "layout.h"
#include "weight_blocks.h"

namespace treadle {

struct Panel {
  const void* data;
  int blocks;
  Tuning tuning;
  const uint16_t* patterns = nullptr;  // for a PatternBlock
  const ResultRows* results = nullptr;
};

// Activations are prepared once, as [tile of tokens][group][token in tile].
struct MatmulKernel {
  int tile_tokens;
  int group_bytes;  // for kGroupSize columns of one token
  // Converts consecutive groups of one token. `tile` is where the first of them starts.
  void (*prepare)(const float* x, int groups, void* tile, int token);
  // Sets out[tokens][kPanelRows], which is aligned and has room for whole tiles.
  void (*multiply)(const Panel&, const void* prepared, int tokens, float* out);
  // For the rotated formats, in place of `prepare`: one whole token, after a line that describes
  // it.
  void (*prepare_rotated)(const float* x, const float* column_scales, int columns, void* tile,
                          int token) = nullptr;
  // They also have `multiply` in two steps, so that threads can share a panel. The first leaves in
  // `out` the int32 sums of some of its blocks, and the second turns their totals into floats.
  void (*sum_blocks)(const Panel&, int first, int count, const void* prepared, int tokens,
                     float* out) = nullptr;
  void (*scale_sums)(const Panel&, const void* prepared, int tokens, float* sums) = nullptr;
};

// By format. A tier that builds on another leaves empty the ones that it does no better.
struct Matmuls {
  MatmulKernel of[kFormats];
};

// Activations that pass this many times the root mean square of their run of columns.
constexpr float kOutlierRatio = 6;
constexpr int kRunGroups = 64;

struct alignas(kCacheLine) Outliers {
  static constexpr int kMost = kRunGroups * kGroupSize / (kOutlierRatio * kOutlierRatio);
  int count;
  struct {
    int column;
    float value;
  } items[kMost];
};

// A constant, so that one register addresses all of a tile's queries.
constexpr int kQueryStride = kMaxHeadSize + kCacheLine / sizeof(float);

// Queries of one sequence that share a key head.
struct QueryRows {
  const float* queries;  // [count][kQueryStride], already scaled and rounded
  const int* positions;  // ascending
  int count;
  int window;
  float soft_cap;  // 0 for none
  HeadLayout layout;
  const char* head;  // this head in block 0
  size_t block_stride;
  const int32_t* block_table;
  const int* lasts;  // the position of the last key that each row sees; ascending
};

struct CacheKernel {
  void (*write)(const HeadLayout&, char* head, int offset, const float* key, const float* value);
  void (*attend)(const QueryRows&, int segment, float* partials);
  // Where it is not null, this first converts each query in place.
  void (*round_query)(const HeadLayout&, float* query);
  // Where it is not null, this converts each result of padded_size floats in place.
  void (*restore)(const HeadLayout&, float* result) = nullptr;
};

// The keys and values of one head of one sequence, for attention that has no cache.
struct PackedHead {
  static constexpr int kKeyPadding = 8, kColumnPadding = 16;
  int count, padded_keys, size, padded_size;
  float *keys, *values;              // each has room for [padded_keys][padded_size]
  float *key_scales, *value_scales;  // for each key, and for each column
};

struct BidirectionalKernel {
  void (*pack)(const float* keys, size_t key_stride, const float* values, size_t value_stride,
               const PackedHead&);
  void (*attend)(const PackedHead&, const float* queries, size_t stride, int count, float scale,
                 float* out, size_t out_stride);
};

// For a tier that does these better than the one that it builds on.
struct IntegerCaches {
  CacheKernel int8, int16, rot_int8;
  BidirectionalKernel bidirectional;
};

enum class Function { kSilu, kGelu, kGeluTanh, kRelu, kSigmoid, kIdentity };

// What the delta rule needs of one token in one head, beside its vectors.
struct DeltaGates {
  float decay, strength;
  float query_factor, key_factor;  // which normalize them
};

// The columns of a head's state never meet. It is kept as strips of [key_size][this many], of which
// the last may be narrower, and each strip takes all of a sequence's tokens while it is in cache.
constexpr int kStripColumns = 32;

struct DeltaStrip {
  int tokens, key_size, width;
  const float *queries, *keys, *values;  // of the first token
  size_t stride;
  const DeltaGates* gates;  // [tokens]
  float* out;
  size_t out_stride;
  const float* source;  // null for zeros
  float* states;        // this strip in row 0
  size_t state_stride;
  const int32_t* targets;  // [tokens]: a row, or -1
};

// An adapter's A lies as [tile of ranks][run of columns][kRankTile][kRankColumns], and its B as
// [panel][rank][kPanelRows]. Both are padded with zeros.
constexpr int kRankTile = 4, kRankColumns = 16;

// low[i * rank + r] = scale * the product of x's row rows[i] and A's row r, for one tile of ranks.
struct Shrink {
  const void* a;
  const float* x;
  size_t stride;
  int columns;
  const int32_t* rows;
  int count;
  float scale;
  int rank;
  float* low;
};

// Adds low[i] times one panel of B to sums[rows[i] - first_row][kPanelRows].
struct Expand {
  const void* b;
  int rank;
  const float* low;
  const int32_t* rows;
  int count, first_row;
  float* sums;
};

struct LowRankKernel {
  void (*shrink)(const Shrink&);
  void (*expand)(const Expand&);
};

constexpr int kLogitRun = 64;

struct KernelTable {
  Matmuls matmul;
  // sums[tokens][kPanelRows] * scales + bias. Each has kPanelRows values, or is null.
  void (*scale_panel)(const float* scales, const float* bias, int tokens, float* sums);
  // Zeroes a run's outliers. The run is padded with zeros to whole groups.
  void (*take_outliers)(float* x, int count, Outliers&);
  // Adds their products with that run of a panel to out[kPanelRows].
  void (*add_outliers)(const Int8Block* blocks, const Outliers&, float* out);
  // As treadle.backend.weights.hadamard, in place.
  void (*hadamard)(float* x, int columns);
  CacheKernel cache[kCacheTypes];
  void (*merge_partials)(float* totals, const float* partials, int rows, int padded_size);
  BidirectionalKernel bidirectional[2];  // in floats, and rounded to int16
  void (*rms_norm)(const float* x, const float* weight, float epsilon, int count, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float epsilon,
                     int count, float* out);
  void (*rotate)(const float* x, const float* cos, const float* sin, int half, float* out);
  // function(x) * up, or function(x) if `up` is null.
  void (*activate)(Function, const float* x, const float* up, int count, float* out);
  void (*soft_cap)(const float* x, float limit, int count, float* out);
  // Adds x * factor to `out`.
  void (*add_scaled)(const float* x, float factor, int count, float* out);
  // bias + the sum of rows[i] * taps[i * stride], for each column. The bias may be null.
  void (*convolve)(const float* const* rows, int size, const float* taps, size_t stride,
                   const float* bias, int count, float* out);
  float (*sum_squares)(const float* x, int count);
  void (*delta_rule)(const DeltaStrip&);
  LowRankKernel low_rank[2];  // for float32, and for float16
  // The largest of each kLogitRun logits. False if any logit is NaN.
  bool (*run_maxima)(const float* logits, int count, float* maxima);
  void (*weigh_logits)(const float* logits, int count, float top, float temperature, float* out);
};

}  // namespace treadle
