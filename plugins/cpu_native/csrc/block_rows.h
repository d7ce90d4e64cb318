// Puts one row of a canonical weight into a block, and reads it back as floats.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

#include "weight_blocks.h"

namespace treadle {

inline float from_float16(uint16_t half) {
  const uint32_t exponent = half >> 10 & 31, fraction = half & 1023;
  const uint32_t normal = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  const float size = exponent == 0 ? fraction * 0x1p-24f : std::bit_cast<float>(normal);
  return half & 0x8000 ? -size : size;
}

template <HasCodes Block>
void put_codes(Block& block, int row, const char* codes) {
  constexpr uint32_t kEach = 0x01010101;
  constexpr bool kSigned = !Block::kHasOffsets && !HasTable<Block>;
  constexpr int kExtra = Block::kBits - 4;
  for (auto& planes : block.codes) {
    uint32_t quads[Block::kQuads];
    std::memcpy(quads, codes, sizeof quads);
    codes += sizeof quads;
    uint32_t words[std::extent_v<typename Block::Codes, 1>] = {};
    for (int quad = 0; quad < Block::kQuads; quad++) {
      const uint32_t four = kSigned ? quads[quad] ^ Block::kBias * kEach : quads[quad];
      if constexpr (Block::kBits == 8) {
        words[quad] = four;
      } else {
        words[quad / 2] |= (four & 15 * kEach) << quad % 2 * 4;
        if constexpr (kExtra > 0) {
          words[Block::kQuads / 2] |= (four >> 4 & ((1 << kExtra) - 1) * kEach) << kExtra * quad;
        }
      }
    }
    for (size_t plane = 0; plane < std::size(words); plane++) {
      std::memcpy(planes[plane][row], &words[plane], sizeof(uint32_t));
    }
  }
}

template <class Block>
void put_codes(Block& block, int row, const char* codes) {
  for (auto& columns : block.values) {
    std::memcpy(columns[row], codes, sizeof columns[row]);
    codes += sizeof columns[row];
  }
}

// The canonical code, or its entry in the table.
template <HasCodes Block>
int code_at(const Block& block, int group, int row, int column) {
  constexpr int kExtra = Block::kBits - 4;
  const int quad = column / 4;
  const auto byte = [&](int plane) { return block.codes[group][plane][row][column % 4]; };
  int code = Block::kBits == 8 ? byte(quad) : byte(quad / 2) >> quad % 2 * 4 & 15;
  if constexpr (0 < kExtra && kExtra < 4) {
    code |= (byte(Block::kQuads / 2) >> kExtra * quad & ((1 << kExtra) - 1)) << 4;
  }
  if constexpr (HasTable<Block>) code = Block::kTable[code];
  return Block::kHasOffsets ? code : code - Block::kBias;
}

template <IntegerBlock Block>
float factor_at(const Block& block, int group, int which, int row) {
  if constexpr (HasUnits<Block>) {
    return block.factors[group][which][row] * from_float16(block.units[which][row]);
  } else if constexpr (HasExponents<Block>) {
    return std::ldexp(1.f, block.factors[group][which][row] - 128);
  } else {
    return from_float16(block.factors[group][which][row]);
  }
}

// Rounds as Weight.dequantize does. Row scales are the caller's to apply.
template <IntegerBlock Block>
void read_values(const Block& block, int row, float* out) {
  for (int group = 0; group < Block::kGroups; group++) {
    const float scale = factor_at(block, group, 0, row);
    const float offset = Block::kHasOffsets ? factor_at(block, group, 1, row) : 0;
    for (int column = 0; column < Block::kGroupColumns; column++) {
      *out++ = code_at(block, group, row, column) * scale + offset;
    }
  }
}

// Still rotated.
template <IsRotated Block>
void read_values(const Block& block, int row, float* out) {
  for (int at = 0; at < Block::kColumns; at++) {
    out[at] = code_at(block, at / Block::kGroupColumns, row, at % Block::kGroupColumns);
  }
}

template <class Block>
void read_values(const Block& block, int row, float* out) {
  for (int column = 0; column < Block::kColumns; column++) {
    const auto code = block.values[column / Block::kTogether][row][column % Block::kTogether];
    if constexpr (HasRowScales<Block>) {
      out[column] = from_float16((code & 0x80) << 8 | (code & 0x7f) << (3 + Block::kExponentBits));
    } else if constexpr (std::is_same_v<Block, Fp16Block>) {
      out[column] = from_float16(code);
    } else if constexpr (std::is_same_v<Block, Bf16Block>) {
      out[column] = std::bit_cast<float>(uint32_t{code} << 16);
    } else {
      out[column] = code;
    }
  }
}

}  // namespace treadle
