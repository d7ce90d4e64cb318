// AMX tiles beside AVX-512: Sapphire Rapids onwards.
#include "tiers/avx512.h"

namespace treadle {
namespace {

constexpr int kTileRows = 16;
// Fewer tokens than this go to AVX-512, whose integer sums are the same.
constexpr int kTilesFrom = 5;
constexpr int kPanelStride = kPanelRows * 4;

struct alignas(kCacheLine) TileConfig {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

// Tiles 0 to 3 hold sums, 4 and 5 activations, 6 and 7 the halves of a panel.
constexpr TileConfig tile_config(uint16_t group_bytes) {
  const uint8_t depth = group_bytes / 4;
  return {1,
          0,
          {},
          {64, 64, 64, 64, group_bytes, group_bytes, 64, 64},
          {16, 16, 16, 16, 16, 16, depth, depth}};
}
template <int GroupBytes>
constexpr TileConfig kTiles = tile_config(GroupBytes);

// GCC's tile loads do not tell the optimizer that they read memory.
TREADLE_INLINE void flush_stores() { asm volatile("" ::: "memory"); }

struct FewTokens : Avx512Vnni {
  static constexpr int kIntTokens = kTilesFrom - 1;
};

struct Int8Tile {
  static constexpr int kTokens = kTileRows;
  using Sums = int32_t[kTileRows][kPanelRows];

  template <class Block>
  static void run(const Block* blocks, int groups, const GroupFor<Block>* x, int tokens, float* out,
                  Prefetcher& prefetcher) {
    if constexpr (Block::kBits == 8) {
      if (tokens >= kTilesFrom) return run_tiles(blocks, groups, x, tokens, out, prefetcher);
    }
    QuantizedTile<FewTokens, kTokens>::run(blocks, groups, x, tokens, out, prefetcher);
  }

  // Every group has its own scales, so the tiles multiply one while the vectors scale the last.
  template <class Block>
  static void run_tiles(const Block* blocks, int groups, const GroupFor<Block>* x, int tokens,
                        float* out, Prefetcher& prefetcher) {
    alignas(kCacheLine) Sums sums[2];
    flush_stores();
    for (int g = 0; g <= groups; g++) {
      if (g < groups) multiply(blocks[g], x + g * kTokens, g % 2, sums[g % 2]);
      prefetcher.step();
      prefetcher.step();  // one tile of tokens stands for two of AVX-512's
      if (g > 0) scale(blocks[g - 1], x + (g - 1) * kTokens, tokens, sums[(g - 1) % 2], out);
    }
  }

  // Tile numbers must be literals. Groups alternate between two sets, as tiles are not renamed.
#define TREADLE_MULTIPLY_GROUP(left, right, activations) \
  _tile_zero(left);                                      \
  _tile_zero(right);                                     \
  _tile_loadd(activations, x, sizeof *x);                \
  _tile_dpbsud(left, activations, 6);                    \
  _tile_dpbsud(right, activations, 7);                   \
  _tile_stored(left, &sums[0][0], kPanelStride);         \
  _tile_stored(right, &sums[0][16], kPanelStride)

  template <class Block>
  static TREADLE_INLINE void multiply(const Block& block, const GroupFor<Block>* x, bool odd,
                                      Sums& sums) {
    _tile_loadd(6, block.codes[0][0][0], kPanelStride);
    _tile_loadd(7, block.codes[0][0][16], kPanelStride);
    if (odd) {
      TREADLE_MULTIPLY_GROUP(2, 3, 5);
    } else {
      TREADLE_MULTIPLY_GROUP(0, 1, 4);
    }
  }

  template <class Block>
  static TREADLE_INLINE void scale(const Block& block, const GroupFor<Block>* x, int tokens,
                                   const Sums& sums, float* out) {
    const RowFactors<Avx512> factors[] = {load_factors<Avx512>(block, 0, 0),
                                          load_factors<Avx512>(block, 0, 16)};
    for (int t = 0; t < tokens; t++) {
      auto* totals = reinterpret_cast<Avx512::Floats*>(out + t * kPanelRows);
      for (int v = 0; v < 2; v++) {
        const auto unbiased = load<Avx512::Ints>(&sums[t][16 * v]) + x[t].start;
        totals[v] = add_group<Avx512>(totals[v], unbiased, factors[v], x[t]);
      }
    }
  }
};

// bfloat16 uses the tiles even for one token: AVX-512 rounds its sums differently, and a request's
// logits must not depend on its batch. Rows past `tokens` are computed and never read.
struct Bf16Tile {
  static constexpr int kTokens = 2 * kTileRows;
  using Group = Bf16Activations::Group;

  static void run(const Bf16Block* blocks, int groups, const Group* x, int tokens, float* out,
                  Prefetcher& prefetcher) {
    const bool both = tokens > kTileRows;
    float* lower = out + kTileRows * kPanelRows;
    flush_stores();
    _tile_loadd(0, out, kPanelStride);
    _tile_loadd(1, out + 16, kPanelStride);
    if (both) {
      _tile_loadd(2, lower, kPanelStride);
      _tile_loadd(3, lower + 16, kPanelStride);
    }
    for (int g = 0; g < groups; g++, x += kTokens) {
      prefetcher.step();
      _tile_loadd(6, blocks[g].values[0][0], kPanelStride);
      _tile_loadd(7, blocks[g].values[0][16], kPanelStride);
      _tile_loadd(4, x, sizeof(Group));
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
      if (!both) continue;
      _tile_loadd(5, x + kTileRows, sizeof(Group));
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, out, kPanelStride);
    _tile_stored(1, out + 16, kPanelStride);
    if (both) {
      _tile_stored(2, lower, kPanelStride);
      _tile_stored(3, lower + 16, kPanelStride);
    }
  }
};

// A rotated weight's sums stay in the tiles for a whole row: 32 tokens by the panel's 32 rows.
template <class Block>
void multiply_rows_in_tiles(const Panel& panel, const void* prepared, int tokens, float* out) {
  if (tokens < kTilesFrom) {
    using Tile = RotatedTile<FewTokens, kTileRows>;
    return multiply_rotated<FewTokens, Block, Tile>(panel, prepared, tokens, out);
  }
  // Short codes are unpacked a few blocks ahead of the tiles, which are slow to read a fresh store.
  // They are kept for the next 32 tokens if the second-level cache has room for them all.
  constexpr int kAhead = 2, kRing = 4, kMostKept = 320;
  constexpr bool kUnpacks = Block::kBits < 8;
  const int count = panel.blocks, passes = (tokens + 2 * kTileRows - 1) / (2 * kTileRows);
  const bool keeps = kUnpacks && passes > 1 && count <= kMostKept;
  auto* unpacked = static_cast<RotatedBytes*>(
      __builtin_alloca_with_align((keeps ? count : kRing) * sizeof(RotatedBytes), 8 * kCacheLine));
  const auto place = [&](int b) { return unpacked + (keeps ? b : b % kRing); };
  const auto* blocks = static_cast<const Block*>(panel.data);
  const auto* lines = static_cast<const RotatedLine*>(prepared);
  // One pass reads a little ahead of itself. Several fetch the next panel between them.
  const uintptr_t ahead = uintptr_t(blocks + (passes > 1 ? count : 4));
  constexpr int kLines = sizeof(Block) / kCacheLine;
  Prefetcher prefetcher{
      ahead, ahead + count * sizeof(Block), (kLines + passes - 1) / passes * kCacheLine, {}};

  for (int first = 0; first < tokens; first += 2 * kTileRows) {
    const bool both = tokens - first > kTileRows, unpacks = kUnpacks && (first == 0 || !keeps);
    const RotatedLine* x = lines + size_t(first) * (count + 1) + kTileRows;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int b = -kAhead; b < count; b++) {
      if (unpacks && b + kAhead < count)
        unpack_rotated<Avx512>(blocks[b + kAhead], *place(b + kAhead));
      if (b < 0) continue;
      prefetcher.step();
      flush_stores();
      const auto& codes =
          (kUnpacks ? *place(b) : reinterpret_cast<const RotatedBytes*>(blocks)[b]).codes;
      _tile_loadd(4, x + b * kTileRows, sizeof *x);
      _tile_loadd(6, codes[0][0][0], kPanelStride);
      _tile_dpbsud(0, 4, 6);
      _tile_loadd(7, codes[0][0][16], kPanelStride);
      _tile_dpbsud(1, 4, 7);
      if (!both) continue;
      _tile_loadd(5, x + (count + 1 + b) * kTileRows, sizeof *x);
      _tile_dpbsud(2, 5, 6);
      _tile_dpbsud(3, 5, 7);
    }
    float* sums = out + first * kPanelRows;
    _tile_stored(0, sums, kPanelStride);
    _tile_stored(1, sums + 16, kPanelStride);
    if (both) {
      _tile_stored(2, sums + kTileRows * kPanelRows, kPanelStride);
      _tile_stored(3, sums + kTileRows * kPanelRows + 16, kPanelStride);
    }
    flush_stores();
  }
  scale_sums<Avx512, Block, kTileRows>(panel, lines, tokens, out);
}

// Other libraries on this thread may set the tiles too, so each call sets and releases them.
template <auto Multiply, const TileConfig& Config, int FromTokens>
void with_tiles(const Panel& panel, const void* prepared, int tokens, float* out) {
  if (tokens >= FromTokens) _tile_loadconfig(&Config);
  Multiply(panel, prepared, tokens, out);
  if (tokens >= FromTokens) _tile_release();
}

template <class Block>
constexpr MatmulKernel integer_matmul() {
  constexpr MatmulKernel kBare = quantized_matmul<Avx512, Block, Int8Tile, kTilesFrom - 1>();
  MatmulKernel kernel = kBare;
  kernel.multiply = with_tiles<kBare.multiply, kTiles<Block::kGroupColumns>, kTilesFrom>;
  return kernel;
}

template <class Block>
constexpr MatmulKernel whole_row_matmul() {
  MatmulKernel kernel = rotated_matmul<FewTokens, Block, RotatedTile<FewTokens, kTileRows>>();
  kernel.multiply = with_tiles<multiply_rows_in_tiles<Block>, kTiles<kRotatedColumns>, kTilesFrom>;
  return kernel;
}

constexpr MatmulKernel kBf16{Bf16Tile::kTokens, sizeof(Bf16Tile::Group),
                             convert_activations<Bf16Activations, Bf16Tile::kTokens>,
                             with_tiles<multiply_dense<Bf16Block, Bf16Tile::Group, Bf16Tile>,
                                        kTiles<sizeof(Bf16Tile::Group)>, 1>};

}  // namespace

extern constexpr Matmuls kAmxMatmuls = matmuls_by([]<class Block>() {
  if constexpr (IntegerBlock<Block>) return integer_matmul<Block>();
  if constexpr (IsRotated<Block>) return whole_row_matmul<Block>();
  return std::is_same_v<Block, Bf16Block> ? kBf16 : MatmulKernel{};
});

}  // namespace treadle
