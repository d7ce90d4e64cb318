#include "packed_weight.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace treadle {
namespace {

float from_float16(uint16_t half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? std::ldexp(float(fraction), -24)
                                     : std::ldexp(float(fraction + 1024), exponent - 25);
  return half & 0x8000 ? -size : size;
}

// Each format's canonical type, and how one row of a block is put and one value is read.
template <class Block>
struct Packing;

template <>
struct Packing<Int4Block> {
  using Code = int8_t;
  static void put(Int4Block& block, int row, const Code* codes) {
    for (int pair = 0; pair < kQuads / 2; pair++) {
      uint32_t quads[2];
      std::memcpy(quads, codes + 8 * pair, sizeof quads);
      const uint32_t nibbles = (quads[0] & 0x0f0f0f0f) | (quads[1] & 0x0f0f0f0f) << 4;
      const uint32_t biased = nibbles ^ 0x88888888;
      std::memcpy(block.codes[pair][row], &biased, sizeof biased);
    }
  }
  static float get(const Int4Block& block, int row, int column) {
    return (block.codes[column / 8][row][column % 4] >> (column & 4) & 15) - Int4Block::kBias;
  }
};

template <>
struct Packing<Int8Block> {
  using Code = int8_t;
  static void put(Int8Block& block, int row, const Code* codes) {
    for (int quad = 0; quad < kQuads; quad++) {
      uint32_t four;
      std::memcpy(&four, codes + 4 * quad, sizeof four);
      four ^= 0x80808080;
      std::memcpy(block.codes[quad][row], &four, sizeof four);
    }
  }
  static float get(const Int8Block& block, int row, int column) {
    return block.codes[column / 4][row][column % 4] - Int8Block::kBias;
  }
};

template <>
struct Packing<Bf16Block> {
  using Code = uint16_t;
  static void put(Bf16Block& block, int row, const Code* codes) {
    for (int i = 0; i < kGroupSize; i++) block.values[i / 2][row][i % 2] = codes[i];
  }
  static float get(const Bf16Block& block, int row, int column) {
    return std::bit_cast<float>(uint32_t{block.values[column / 2][row][column % 2]} << 16);
  }
};

template <>
struct Packing<Fp32Block> {
  using Code = float;
  static void put(Fp32Block& block, int row, const Code* codes) {
    for (int i = 0; i < kGroupSize; i++) block.values[i][row] = codes[i];
  }
  static float get(const Fp32Block& block, int row, int column) {
    return block.values[column][row];
  }
};

template <class Block>
constexpr bool kScaled = requires(Block block) { block.scales; };

template <class Body>
void with_block_type(Format format, const Body& body) {
  switch (format) {
    case Format::kInt4:
      return body.template operator()<Int4Block>();
    case Format::kInt8:
      return body.template operator()<Int8Block>();
    case Format::kBf16:
      return body.template operator()<Bf16Block>();
    case Format::kFp32:
      return body.template operator()<Fp32Block>();
  }
}

}  // namespace

PackedWeight::PackedWeight(Runtime& runtime, Format format, int rows, int columns,
                           const void* codes, const uint16_t* scales)
    : format(format), rows(rows), columns(columns) {
  require(rows > 0 && columns > 0, "a weight cannot be empty");
  with_block_type(format, [&]<class Block>() {
    using Code = typename Packing<Block>::Code;
    require(kScaled<Block> == (scales != nullptr), "only quantized weights have scales, and must");
    panel_bytes_ = groups() * sizeof(Block);
    data_ = runtime.weights.allocate(panels() * panel_bytes_);
    runtime.pool.run(panels(), [&](int index) {
      auto* blocks = reinterpret_cast<Block*>(panel(index));
      for (int row = index * kPanelRows; row < std::min(rows, (index + 1) * kPanelRows); row++) {
        const Code* source = static_cast<const Code*>(codes) + size_t(row) * columns;
        for (int g = 0; g < groups(); g++) {
          Code group[kGroupSize] = {};
          std::copy_n(source + g * kGroupSize, std::min(kGroupSize, columns - g * kGroupSize),
                      group);
          Packing<Block>::put(blocks[g], row % kPanelRows, group);
          if constexpr (kScaled<Block>) {
            blocks[g].scales[row % kPanelRows] = scales[size_t(row) * groups() + g];
          }
        }
      }
    });
  });
}

void PackedWeight::read_rows(Runtime& runtime, Indexes indexes, const Matrix& out, const char* what,
                             int offset) const {
  require_below(indexes, rows, what, offset);
  require_equal(out.rows, indexes.size(), "the number of embedding rows");
  require_equal(out.columns, columns, "the embedding's width");
  with_block_type(format, [&]<class Block>() {
    for_each_row(runtime, out.rows, columns, [&](int token) {
      const auto* blocks =
          reinterpret_cast<const Block*>(panel((indexes[token] + offset) / kPanelRows));
      const int row = (indexes[token] + offset) % kPanelRows;
      for (int g = 0; g < groups(); g++) {
        float scale = 1;
        if constexpr (kScaled<Block>) scale = from_float16(blocks[g].scales[row]);
        for (int i = 0; i < std::min(kGroupSize, columns - g * kGroupSize); i++) {
          out.row(token)[g * kGroupSize + i] = Packing<Block>::get(blocks[g], row, i) * scale;
        }
      }
    });
  });
}

}  // namespace treadle
