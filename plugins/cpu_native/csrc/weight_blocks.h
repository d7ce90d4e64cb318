// How each weight format lies in memory. Every tier reads the same layouts.
//
// A weight is cut into panels of 32 rows, and a panel into blocks of columns. Within a block each
// lane belongs to one row, so no kernel needs a horizontal sum.
#pragma once

#include <cstdint>
#include <type_traits>

namespace treadle {

constexpr int kPanelRows = 32;
constexpr int kGroupSize = 32;
constexpr int kUnitSize = 256;

// A group's columns share their factors: a scale, and perhaps an offset. Its codes are unsigned, as
// x86's byte multiplies need, and kernels count them from kBias. A quad is four columns.
template <int Bits, bool HasOffsets, int GroupColumns = kGroupSize, int Columns = GroupColumns>
struct IntegerShape {
  static constexpr int kBits = Bits, kBias = 1 << (Bits - 1);
  static constexpr int kColumns = Columns, kGroupColumns = GroupColumns;
  static constexpr int kGroups = Columns / GroupColumns, kQuads = GroupColumns / 4;
  static constexpr bool kHasOffsets = HasOffsets;
  // Unless codes are wide, half of a group's products sum to at most 32,512, which int16 holds.
  static constexpr bool kWide = Bits == 8;

  // Bytes have a plane for each quad. Shorter codes put the low nibbles of an even and an odd quad
  // in each plane, and the remaining bits of all the quads in one more.
  using Codes = uint8_t[kGroups][GroupColumns * Bits / 32][kPanelRows][4];
  template <class Factor>
  using Factors = Factor[kGroups][1 + HasOffsets][kPanelRows];
};

// Factors are float16.
template <int Bits, bool HasOffsets, class Shape = IntegerShape<Bits, HasOffsets>>
struct ScaledBlock : Shape {
  typename Shape::Codes codes;
  typename Shape::template Factors<uint16_t> factors;
};

// Factors are multiples of float16 units.
template <int Bits, bool HasOffsets, int GroupColumns,
          class Shape = IntegerShape<Bits, HasOffsets, GroupColumns, kUnitSize>>
struct UnitBlock : Shape {
  uint16_t units[1 + HasOffsets][kPanelRows];
  typename Shape::template Factors<int8_t> factors;
  typename Shape::Codes codes;
};

using Int4Block = ScaledBlock<4, false>;
using Int8Block = ScaledBlock<8, false>;

// A nibble picks an entry of the table, which is multiplied as Int8Block's codes are.
struct Nf4Block : Int4Block {
  static constexpr int kBias = Int8Block::kBias;
  static constexpr bool kWide = true;
  static constexpr uint8_t kTable[16] = {1,   40,  61,  78,  92,  105, 116, 128,
                                         138, 148, 159, 171, 184, 199, 220, 255};
};

// A factor e stands for 2 ** (e - 128). It takes two groups to fill whole cache lines.
struct Mxfp4Block : IntegerShape<4, false, kGroupSize, 2 * kGroupSize> {
  static constexpr int kBias = 12;
  static constexpr uint8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  Factors<uint8_t> factors;
  Codes codes;
};

// One scale serves a whole row, so the groups here only lay out the codes. To a tile of AMX, the
// 8-bit block is 16 lines of one quad each.
constexpr int kRotatedColumns = 64;
constexpr int kHadamardSize = 512;
// No wider row could be sure to sum within an int32.
constexpr int kMostRotatedColumns = 65536;
static_assert(kMostRotatedColumns * 255LL * 127 <= INT32_MAX);

template <int Bits, class Shape = IntegerShape<Bits, false, 16, kRotatedColumns>>
struct RotatedBlock : Shape {
  static constexpr bool kRotated = true;
  static constexpr float kRowFactor = 1;
  typename Shape::Codes codes;
};

struct RotatedTableBlock : RotatedBlock<4> {
  static constexpr int kBias = Int8Block::kBias;
  static constexpr uint8_t kTable[16] = {1,   32,  53,  70,  84,  97,  110, 122,
                                         134, 146, 159, 172, 186, 203, 224, 255};
};

// A lane holds this many neighbouring columns.
template <class Value, int Together>
struct DenseBlock {
  using Code = Value;
  static constexpr int kColumns = kGroupSize, kGroups = 1, kTogether = Together;
  Value values[kColumns / Together][kPanelRows][Together];
};

using Fp32Block = DenseBlock<float, 1>;
using Fp16Block = DenseBlock<uint16_t, 1>;
using Bf16Block = DenseBlock<uint16_t, 2>;

// A code is read as the float16 with the same fields. The weight's row scales, which are kept
// apart, make up for the two exponents' biases.
template <int ExponentBits>
struct Fp8Block : DenseBlock<uint8_t, 2> {
  static constexpr int kExponentBits = ExponentBits;
  static constexpr float kRowFactor = ExponentBits == 4 ? 256 : 1;
};

template <class Block>
concept HasCodes = requires { Block::kBits; };
template <class Block>
concept IsRotated = requires { Block::kRotated; };
template <class Block>
concept IntegerBlock = HasCodes<Block> && !IsRotated<Block>;  // with a scale for each group
template <class Block>
concept HasUnits = requires(Block block) { block.units; };
template <class Block>
concept HasTable = requires { Block::kTable; };
template <class Block>
concept HasExponents = std::is_same_v<Block, Mxfp4Block>;
template <class Block>
concept HasRowScales = requires { Block::kRowFactor; };

constexpr int kFormats = 18;

// Calls body.operator()<Block>(number, name) for each format.
template <class Body>
constexpr void for_each_format(Body body) {
  body.template operator()<Int4Block>(0, "sym_int4");
  body.template operator()<ScaledBlock<4, true>>(1, "asym_int4");
  body.template operator()<Nf4Block>(2, "nf4");
  body.template operator()<ScaledBlock<5, false>>(3, "sym_int5");
  body.template operator()<ScaledBlock<5, true>>(4, "asym_int5");
  body.template operator()<Int8Block>(5, "sym_int8");
  body.template operator()<UnitBlock<4, true, 32>>(6, "q4_k");
  body.template operator()<UnitBlock<5, true, 32>>(7, "q5_k");
  body.template operator()<UnitBlock<6, false, 16>>(8, "q6_k");
  body.template operator()<Fp8Block<5>>(9, "fp8_e5m2");
  body.template operator()<Fp8Block<4>>(10, "fp8_e4m3");
  body.template operator()<Fp16Block>(11, "fp16");
  body.template operator()<Bf16Block>(12, "bf16");
  body.template operator()<Fp32Block>(13, "fp32");
  body.template operator()<Mxfp4Block>(14, "mxfp4");
  body.template operator()<RotatedTableBlock>(15, "rot_int4");
  body.template operator()<RotatedBlock<6>>(16, "rot_int6");
  body.template operator()<RotatedBlock<8>>(kFormats - 1, "rot_int8");
}

template <class Wanted>
constexpr int kFormatOf = [] {
  int found = -1;
  for_each_format([&]<class Block>(int format, const char*) {
    if (std::is_same_v<Block, Wanted>) found = format;
  });
  return found;
}();

}  // namespace treadle
