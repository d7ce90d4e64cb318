// The paged cache, as [layer][block][head].
#pragma once

#include <span>

#include "runtime.h"

namespace treadle {

HeadLayout head_layout(CacheType, int head_size);

class KvCache {
 public:
  KvCache(CacheType, int layers, int heads, int head_size, int blocks);

  const CacheType type;
  const int layers, heads, blocks;
  const HeadLayout layout;

  size_t block_stride() const { return heads * layout.bytes; }
  size_t block_bytes() const { return layers * block_stride(); }
  char* head(int layer, int block, int index) const {
    return data_.get() + (size_t(layer) * blocks + block) * block_stride() + index * layout.bytes;
  }

  const CacheKernel& kernel(const Runtime&) const;
  void write(Runtime&, int layer, const Matrix& keys, const Matrix& values, Indexes slots);
  void copy_block(int source, int target);
  // A block's layers, end to end.
  void read_block(int block, std::span<uint8_t> out) const;
  void write_block(int block, std::span<const uint8_t> data);

 private:
  Bytes data_;
};

}  // namespace treadle
