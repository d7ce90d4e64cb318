// Reads the codes and factors of any integer format as vectors, with a lane for each row.
#pragma once

#include "kernels/math.h"

namespace treadle {
namespace {

// One group with a byte for each code and final factors, for when many tokens will use it. All the
// formats that unpack alike share one set of tiles.
template <bool HasOffsets, int Columns, class Shape = IntegerShape<8, HasOffsets, Columns>>
struct alignas(kCacheLine) UnpackedBlock : Shape {
  static constexpr bool kWide = false;
  typename Shape::Codes codes;
  typename Shape::template Factors<float> factors;
};

template <class Block>
using Unpacked = std::conditional_t<Block::kWide, Int8Block,
                                    UnpackedBlock<Block::kHasOffsets, Block::kGroupColumns>>;

template <class S, class Block>
TREADLE_INLINE typename S::Ints load_codes(const Block& block, int group, int quad, int row) {
  using Words = typename S::Words;
  const auto& planes = block.codes[group];
  if constexpr (Block::kBits == 8) {
    return load<typename S::Ints>(planes[quad][row]);
  } else {
    const auto both = load<Words>(planes[quad / 2][row]);
    Words codes = (quad % 2 ? both >> 4 : both) & 0x0f0f0f0f;
    if constexpr (constexpr int kExtra = Block::kBits - 4; kExtra > 0) {
      const auto rest = load<Words>(planes[Block::kQuads / 2][row]);
      const int bit = kExtra * quad;
      codes |= (bit < 4 ? rest << (4 - bit) : rest >> (bit - 4)) & ((1 << kExtra) - 1) * 0x10101010;
    }
    if constexpr (HasTable<Block>) codes = S::look_up(Block::kTable, codes);
    return typename S::Ints(codes);
  }
}

// value = (code - kBias) * scale + offset
template <class S>
struct RowFactors {
  typename S::Floats scales, offsets;
};

template <class S, class Block>
TREADLE_INLINE RowFactors<S> load_factors(const Block& block, int group, int row) {
  using Floats = typename S::Floats;
  constexpr bool kFinal = sizeof(block.factors[0][0][0]) == sizeof(float);
  const auto read = [&](int which) TREADLE_LAMBDA {
    const auto* from = block.factors[group][which] + row;
    if constexpr (kFinal) {
      return load<Floats>(from);
    } else if constexpr (HasUnits<Block>) {
      return __builtin_convertvector(S::load_bytes(from), Floats) *
             S::load_float16(block.units[which] + row);
    } else if constexpr (HasExponents<Block>) {
      const auto exponents = S::load_bytes(from) & 255;
      return Floats(greater((exponents - 1) * (1 << 23), (exponents + 1) << 21));  // or a denormal
    } else {
      return S::load_float16(from);
    }
  };
  const Floats scales = read(0);
  if constexpr (!Block::kHasOffsets) {
    return {scales, Floats{}};
  } else {
    return {scales, kFinal ? read(1) : S::fma(scales, S::splat(Block::kBias), read(1))};
  }
}

template <class S, class Block>
TREADLE_INLINE void unpack(const Block& block, int group, Unpacked<Block>& out) {
  // A vector at a time, since a store of bytes makes the compiler load its planes again.
  for (int row = 0; row < kPanelRows; row += S::kLanes) {
    typename S::Ints codes[Block::kQuads];
    TREADLE_UNROLL
    for (int q = 0; q < Block::kQuads; q++) codes[q] = load_codes<S>(block, group, q, row);
    TREADLE_UNROLL
    for (int q = 0; q < Block::kQuads; q++) store(out.codes[0][q][row], codes[q]);
    if constexpr (!Block::kWide) {
      const auto factors = load_factors<S>(block, group, row);
      store(out.factors[0][0] + row, factors.scales);
      if constexpr (Block::kHasOffsets) store(out.factors[0][1] + row, factors.offsets);
    }
  }
  if constexpr (Block::kWide) __builtin_memcpy(out.factors, block.factors, sizeof out.factors);
}

}  // namespace
}  // namespace treadle
