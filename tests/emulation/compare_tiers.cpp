// For a cross-compiled build, where there is no Python: checks that the tier named on the command
// line is the one detected, and that its kernels agree with the portable tier's.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "linear.h"
#include "paged_attention.h"
#include "recurrent.h"
#include "small_ops.h"

using namespace treadle;

namespace {

Floats random_floats(size_t count, unsigned seed) {
  std::mt19937 random(seed);
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

Matrix matrix(Floats& values, int columns) {
  return {values.data(), int(values.size()) / columns, columns, size_t(columns)};
}

// Bytes that are finite, and of moderate size, as any of the formats' codes and factors.
std::vector<char> random_bytes(size_t count, bool integers) {
  std::mt19937 random(1);
  std::vector<char> bytes(count);
  for (char& byte : bytes) byte = integers ? random() : 0x30 | (random() & 0x8f);
  return bytes;
}

template <class Block>
PackedWeight random_weight(Runtime& runtime, const char* format) {
  constexpr int kRows = 64, kColumns = 768;
  auto integers = random_bytes(kRows * kColumns, true);
  if (HasPatterns<Block>) {
    for (char& byte : integers) byte |= 1;  // four sizes in four columns are 256 patterns
  }
  const auto floats = random_bytes(kRows * kColumns * sizeof(float), false);
  const Floats column_scales = random_floats(kColumns, 10);
  // Of like size, or one row would be all of the norm, and its rounding would not average out.
  const ByteRows row_scales{reinterpret_cast<const char*>(column_scales.data()), kRows, 4};
  CanonicalWeight source{format, {integers.data(), kRows, kColumns}};
  if constexpr (IntegerBlock<Block>) {
    constexpr int kGroups = kColumns / Block::kGroupColumns;
    for (int which = 0; which <= Block::kHasOffsets; which++) {
      if (HasUnits<Block>) {
        source.factors[which] = {integers.data() + which, kRows, kGroups};
        source.units[which] = {floats.data() + which, kRows, 2 * kColumns / kUnitSize};
      } else if (HasExponents<Block>) {
        source.factors[which] = {floats.data(), kRows, kGroups};
      } else {
        source.factors[which] = {floats.data() + which, kRows, 2 * kGroups};
      }
    }
    if (HasRowScales<Block>) source.row_scales = row_scales;
  } else if constexpr (IsRotated<Block>) {
    source.factors[0] = row_scales;
    source.column_scales = {reinterpret_cast<const char*>(column_scales.data()), 1,
                            kColumns * sizeof(float)};
  } else {
    source.codes = {floats.data(), kRows, kColumns * sizeof(typename Block::Code)};
    if (HasRowScales<Block>) source.factors[0] = {floats.data(), kRows, sizeof(float)};
  }
  return {runtime, source};
}

Floats multiply(Runtime& runtime, const PackedWeight& weight, int tokens) {
  Floats x = random_floats(tokens * weight.columns, 2), out(tokens * weight.rows);
  linear(runtime, matrix(x, weight.columns), weight, {}, matrix(out, weight.rows));
  return out;
}

// The same product from the embedding lookup, which shares no code with the tiers.
Floats multiply_plainly(Runtime& runtime, const PackedWeight& weight, int tokens) {
  Floats x = random_floats(tokens * weight.columns, 2), out(tokens * weight.rows);
  Floats values(weight.columns);
  for (int32_t row = 0; row < weight.rows; row++) {
    weight.read_rows(runtime, {&row, 1}, matrix(values, weight.columns));
    for (int t = 0; t < tokens; t++) {
      out[t * weight.rows + row] =
          std::inner_product(values.begin(), values.end(), &x[t * weight.columns], 0.);
    }
  }
  return out;
}

// The result of each small op that has a kernel in the tiers.
std::vector<Floats> small_ops(Runtime& runtime) {
  constexpr int kColumns = 70;
  Floats inputs = random_floats(3 * kColumns, 6), angles = random_floats(3 * 22, 7);
  const Floats gain = random_floats(kColumns, 8), bias = random_floats(kColumns, 9);
  const Matrix x = matrix(inputs, kColumns);
  std::vector<Floats> results;
  const auto out = [&](int columns) { return matrix(results.emplace_back(3 * columns), columns); };
  rms_norm(runtime, x, std::span(gain).first(35), 1e-5f, out(kColumns));
  layer_norm(runtime, x, gain, bias, 1e-5f, out(kColumns));
  rotary(runtime, x, matrix(angles, 22), 35, out(kColumns));
  soft_cap(runtime, x, 1.5f, out(kColumns));
  for (const auto function : {Function::kSilu, Function::kGelu, Function::kGeluTanh,
                              Function::kRelu, Function::kSigmoid}) {
    activate(runtime, function, false, x, out(kColumns));
    activate(runtime, function, true, x, out(kColumns / 2));
  }
  Floats kept(kColumns * 15);
  const int32_t starts[] = {0, 3}, sources[] = {-1}, targets[] = {-1, -1, 0};
  const States states{matrix(kept, kept.size()), starts, sources, targets};
  const Convolution convolution{random_floats(3 * kColumns, 10), 3, bias, Function::kSilu, 0};
  causal_conv(runtime, convolution, states, x, out(kColumns));
  const Matrix gates{angles.data(), 3, 1, 1};
  delta_rule(runtime, {1, 15, 40, {0.5f}, {0.1f}, 0}, states, x, gates, gates, out(40));
  results.push_back(kept);
  return results;
}

Floats attend(Runtime& runtime, CacheType type, int tokens) {
  constexpr int kSize = 48, kLength = 160;
  KvCache cache(type, 1, 1, kSize, kLength / kBlockTokens);
  Floats keys = random_floats(kLength * kSize, 3), values = random_floats(kLength * kSize, 4);
  std::vector<int32_t> counting(kLength);
  for (int i = 0; i < kLength; i++) counting[i] = i;
  cache.write(runtime, 0, matrix(keys, kSize), matrix(values, kSize), counting);
  Floats queries = random_floats(tokens * kSize, 5), out(queries.size());
  const int32_t starts[] = {0, tokens};
  const Sequences sequences{Indexes(counting).last(tokens), starts,
                            Indexes(counting).first(cache.blocks), cache.blocks};
  paged_attention(runtime, cache, {0, 0.2f, 0, tokens % 2 * 2.f}, sequences, matrix(queries, kSize),
                  matrix(out, kSize));
  return out;
}

// An adapter's products alone, on every other one of 29 rows.
Floats adapt(Runtime& runtime, bool is_half) {
  constexpr int kTokens = 29, kColumns = 70, kRank = 8;
  const int size = is_half ? 2 : 4, tile = size * kRankTile * round_up(kColumns, kRankColumns);
  const auto values = random_bytes(kRank / kRankTile * tile, false);
  Adapter adapter;
  adapter.add(0, 0, kColumns, is_half, 1e3f, {values.data(), kRank / kRankTile, tile},
              {values.data(), 1, size * kRank * kPanelRows});
  AdapterRows taken{&adapter, {}};
  for (int row = 0; row < kTokens; row += 2) taken.rows.push_back(row);
  Floats x = random_floats(kTokens * kColumns, 11), sums(kTokens * kPanelRows);
  const LowRankProducts products(runtime, {&taken, 1}, 0, matrix(x, kColumns));
  for (int task = 0; task < products.tasks(); task++) products.shrink(task);
  products.expand(0, 0, kTokens, sums.data());
  return sums;
}

bool agree(const Floats& got, const Floats& wanted, double tolerance = 1e-5) {
  double error = 0, size = 0;
  for (size_t i = 0; i < got.size(); i++) {
    error += std::pow(got[i] - wanted[i], 2);
    size += std::pow(wanted[i], 2);
  }
  return std::sqrt(error / size) < tolerance;
}

}  // namespace

int main(int count, char** arguments) {
  const auto tiers = built_tiers();
  const Tier& best = *std::ranges::find_if(
      tiers, [](const Tier& tier) { return std::ranges::includes(detect_features(), tier.needs); });
  int failures = count != 2 || best.name != arguments[1];
  Runtime tested(best.name, 3), portable("portable", 1);
  const int batches[] = {1, 2, 3, 4, 5, 6, 9, 40};
  for_each_format([&]<class Block>(int, const char* format) {
    const PackedWeight weight = random_weight<Block>(tested, format);
    for (const int tokens : batches) {
      const Floats got = multiply(tested, weight, tokens);
      failures += !agree(got, multiply(portable, weight, tokens));
      const double rounding = IsRotated<Block> ? 0.012 : IntegerBlock<Block> ? 0.01 : 1e-5;
      failures += !agree(got, multiply_plainly(portable, weight, tokens), rounding);
    }
  });
  for (const bool is_half : {false, true}) {
    failures += !agree(adapt(tested, is_half), adapt(portable, is_half));
  }
  const auto got = small_ops(tested), wanted = small_ops(portable);
  for (size_t i = 0; i < got.size(); i++) failures += !agree(got[i], wanted[i]);
  for (const int tokens : batches) {
    for (int i = 0; i < kCacheTypes; i++) {
      if (CacheType(i) == CacheType::kRotInt8) continue;  // it needs VNNI
      failures +=
          !agree(attend(tested, CacheType(i), tokens), attend(portable, CacheType(i), tokens));
    }
  }
  std::printf("detected %s, with %d failures\n", best.name.c_str(), failures);
  return failures != 0;
}
