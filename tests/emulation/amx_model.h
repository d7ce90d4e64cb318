// The AMX tile instructions in software. Where the processor would fault, this aborts.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace amx_model {

constexpr int kTiles = 8, kMostRows = 16, kMostRowBytes = 64;

struct Tile {
  int rows, row_bytes;
  unsigned char data[kMostRows][kMostRowBytes];

  template <class T>
  T get(int row, int index) const {
    T value;
    std::memcpy(&value, data[row] + index * sizeof(T), sizeof(T));
    return value;
  }
};

// Each thread has its own tiles, and starts with none configured.
inline thread_local Tile tiles[kTiles];

inline void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "AMX fault: %s\n", rule);
  std::abort();
}

inline void release() { std::memset(tiles, 0, sizeof tiles); }

inline void load_config(const void* address) {
  const auto* bytes = static_cast<const unsigned char*>(address);
  require(bytes[0] <= 1, "the palette must be 0 or 1");
  release();
  if (bytes[0] == 0) return;
  require(bytes[1] == 0, "start_row is only for resuming after an interrupt");
  for (int i = 2; i < 16; i++) require(bytes[i] == 0, "reserved bytes must be zero");
  for (int i = 0; i < 16; i++) {
    const int row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, rows = bytes[48 + i];
    require(i < kTiles || (rows == 0 && row_bytes == 0), "there are only 8 tiles");
    require(rows <= kMostRows && row_bytes <= kMostRowBytes, "a tile is at most 16 by 64 bytes");
    require((rows == 0) == (row_bytes == 0), "a tile needs both rows and columns, or neither");
    if (i < kTiles) tiles[i] = {rows, row_bytes, {}};
  }
}

inline Tile& configured(int index) {
  require(0 <= index && index < kTiles && tiles[index].rows > 0, "the tile is not configured");
  require(tiles[index].row_bytes % 4 == 0, "a row must be whole 32-bit words");
  return tiles[index];
}

inline void zero(int index) { std::memset(configured(index).data, 0, sizeof(Tile::data)); }

inline void load(int index, const void* base, long stride) {
  Tile& tile = configured(index);
  for (int row = 0; row < tile.rows; row++) {
    std::memcpy(tile.data[row], static_cast<const char*>(base) + row * stride, tile.row_bytes);
  }
}

inline void store(int index, void* base, long stride) {
  const Tile& tile = configured(index);
  for (int row = 0; row < tile.rows; row++) {
    std::memcpy(static_cast<char*>(base) + row * stride, tile.data[row], tile.row_bytes);
  }
}

// sums[m][n] += dot(left, m, right, n)
template <class Sum, class Dot>
void multiply(int sums_index, int left_index, int right_index, Dot dot) {
  require(sums_index != left_index && sums_index != right_index && left_index != right_index,
          "a product needs three different tiles");
  Tile& sums = configured(sums_index);
  const Tile &left = configured(left_index), &right = configured(right_index);
  require(sums.rows == left.rows && sums.row_bytes == right.row_bytes &&
              left.row_bytes == 4 * right.rows,
          "the tiles' shapes do not fit together");
  for (int m = 0; m < sums.rows; m++) {
    for (int n = 0; n < sums.row_bytes / 4; n++) {
      const Sum sum = sums.get<Sum>(m, n) + dot(left, m, right, n);
      std::memcpy(sums.data[m] + 4 * n, &sum, 4);
    }
  }
}

inline int32_t signed_by_unsigned(const Tile& left, int m, const Tile& right, int n) {
  int32_t sum = 0;
  for (int k = 0; k < left.row_bytes; k++) {
    sum += int8_t(left.data[m][k]) * right.data[k / 4][4 * n + k % 4];
  }
  return sum;
}

// Even and odd products are summed apart, so the result differs from AVX-512's, as it may on chips.
inline float bfloat16_by_bfloat16(const Tile& left, int m, const Tile& right, int n) {
  const auto widen = [](uint32_t half) { return __builtin_bit_cast(float, half << 16); };
  float sums[2] = {};
  for (int k = 0; k < left.row_bytes / 2; k++) {
    sums[k % 2] +=
        widen(left.get<uint16_t>(m, k)) * widen(right.get<uint16_t>(k / 2, 2 * n + k % 2));
  }
  return sums[0] + sums[1];
}

}  // namespace amx_model

#define _tile_loadconfig amx_model::load_config
#define _tile_release amx_model::release
#define _tile_zero amx_model::zero
#define _tile_loadd amx_model::load
#define _tile_stored amx_model::store
#define _tile_dpbsud(c, a, b) amx_model::multiply<int32_t>(c, a, b, amx_model::signed_by_unsigned)
#define _tile_dpbf16ps(c, a, b) amx_model::multiply<float>(c, a, b, amx_model::bfloat16_by_bfloat16)
