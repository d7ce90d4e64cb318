#include "kv_cache.h"

#include <cstring>

namespace treadle {

HeadLayout head_layout(CacheType type, int head_size) {
  require(0 < head_size && head_size <= kMaxHeadSize, "the head size must be from 1 to 512");
  const bool is_rotated = type == CacheType::kRotInt8;
  const bool has_bytes = type == CacheType::kInt8 || is_rotated;
  const size_t element = type == CacheType::kFloat32 ? 4 : has_bytes ? 1 : 2;
  const int padded_size = divide_up(head_size, 32) * 32;
  const size_t half = padded_size * kBlockTokens * element;
  const bool has_scales = has_bytes || type == CacheType::kInt16;
  const size_t scales = has_scales ? 2 * kBlockTokens * sizeof(float) : 0;
  const size_t end = 2 * half + scales;
  return {head_size, padded_size, half, 2 * half, end, end + (is_rotated ? half : 0)};
}

KvCache::KvCache(CacheType type, int layers, int heads, int head_size, int blocks)
    : type(type),
      layers(layers),
      heads(heads),
      blocks(blocks),
      layout(head_layout(type, head_size)) {
  require(layers > 0 && heads > 0 && blocks > 0, "a cache cannot be empty");
  require(blocks <= INT32_MAX / kBlockTokens, "the cache has more slots than int32 can number");
  require(heads <= kLongestSide / head_size, "the cache has too many heads");
  require(double(layers) * blocks * block_stride() < 0x1p62, "the cache is too large to address");
  data_ = allocate_pages(size_t(layers) * blocks * block_stride());
}

const CacheKernel& KvCache::kernel(const Runtime& runtime) const {
  const CacheKernel& found = runtime.kernels.cache[int(type)];
  require(found.write != nullptr, "this tier has no kernel for the cache's type");
  return found;
}

void KvCache::write(Runtime& runtime, int layer, const Matrix& keys, const Matrix& values,
                    Indexes slots) {
  require_below({&layer, 1}, layers, "cache write: the layer");
  require_below(slots, blocks * kBlockTokens, "cache write: slots");
  for (const Matrix* matrix : {&keys, &values}) {
    require_equal(matrix->rows, slots.size(), "cache write: the number of tokens");
    require_equal(matrix->columns, heads * layout.head_size, "cache write: the width");
  }
  // The keys of a block share cache lines, so a task takes a whole run of tokens in one block.
  std::vector<int> starts;
  for (int token = 0; token < keys.rows; token++) {
    if (token == 0 || slots[token] / kBlockTokens != slots[token - 1] / kBlockTokens) {
      starts.push_back(token);
    }
  }
  const int runs = starts.size();
  starts.push_back(keys.rows);
  const auto write_head = kernel(runtime).write;
  // A key counts for more than its floats, as they are scattered over lines that are not in cache.
  runtime.pool.run_light(runs * heads, 8 * int64_t{keys.rows} * keys.columns, [&](int task) {
    const int run = task / heads, index = task % heads, column = index * layout.head_size;
    for (int token = starts[run]; token < starts[run + 1]; token++) {
      write_head(layout, head(layer, slots[token] / kBlockTokens, index),
                 slots[token] % kBlockTokens, keys.row(token) + column, values.row(token) + column);
    }
  });
}

void KvCache::copy_block(int source, int target) {
  require_below({&source, 1}, blocks, "cache copy: the source");
  require_below({&target, 1}, blocks, "cache copy: the target");
  for (int layer = 0; layer < layers; layer++) {
    std::memmove(head(layer, target, 0), head(layer, source, 0), block_stride());
  }
}

void KvCache::read_block(int block, std::span<uint8_t> out) const {
  require_below({&block, 1}, blocks, "cache read: the block");
  require_equal(out.size(), block_bytes(), "cache read: the number of bytes");
  for (int layer = 0; layer < layers; layer++) {
    std::memcpy(&out[layer * block_stride()], head(layer, block, 0), block_stride());
  }
}

void KvCache::write_block(int block, std::span<const uint8_t> data) {
  require_below({&block, 1}, blocks, "cache write: the block");
  require_equal(data.size(), block_bytes(), "cache write: the number of bytes");
  for (int layer = 0; layer < layers; layer++) {
    std::memcpy(head(layer, block, 0), &data[layer * block_stride()], block_stride());
  }
}

}  // namespace treadle
