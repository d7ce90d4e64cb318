// For a cross-compiled build, where there is no Python: checks that the tier named on the command
// line is the one detected, and that its matmul and attention agree with the portable tier's.
#include <cmath>
#include <cstdio>
#include <random>

#include "linear.h"
#include "paged_attention.h"

using namespace treadle;
using Floats = std::vector<float>;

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

Floats multiply(Runtime& runtime, Format format, int tokens) {
  constexpr int kRows = 64, kColumns = 576;
  const Floats values = random_floats(kRows * kColumns, 1);
  std::vector<int8_t> codes;
  std::vector<uint16_t> halves;
  for (const float value : values) {
    codes.push_back(std::tanh(value) * (format == Format::kInt4 ? 7.9 : 127));
    halves.push_back(__builtin_bit_cast(uint32_t, value) >> 16);
  }
  const std::vector<uint16_t> scales(values.size() / kGroupSize, 0x2e66);
  const void* sources[] = {codes.data(), codes.data(), halves.data(), values.data()};
  const PackedWeight weight(runtime, format, kRows, kColumns, sources[int(format)],
                            format <= Format::kInt8 ? scales.data() : nullptr);
  Floats x = random_floats(tokens * kColumns, 2), out(tokens * kRows / 2);
  linear(runtime, matrix(x, kColumns), weight, {{}, Function::kSilu, {}}, matrix(out, kRows / 2));
  return out;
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
  paged_attention(runtime, cache, {0, 0.2f, 0, 0}, sequences, matrix(queries, kSize),
                  matrix(out, kSize));
  return out;
}

bool agree(const Floats& got, const Floats& wanted) {
  double error = 0, size = 0;
  for (size_t i = 0; i < got.size(); i++) {
    error += std::pow(got[i] - wanted[i], 2);
    size += std::pow(wanted[i], 2);
  }
  return std::sqrt(error / size) < 1e-5;
}

}  // namespace

int main(int count, char** arguments) {
  const auto tiers = built_tiers();
  const Tier& best = *std::ranges::find_if(
      tiers, [](const Tier& tier) { return std::ranges::includes(detect_features(), tier.needs); });
  int failures = count != 2 || best.name != arguments[1];
  Runtime tested(best.name, 3), portable("portable", 1);
  for (const int tokens : {1, 2, 3, 4, 5, 6, 9, 40}) {
    for (int i = 0; i < kFormats; i++) {
      failures +=
          !agree(multiply(tested, Format(i), tokens), multiply(portable, Format(i), tokens));
    }
    for (int i = 0; i < kCacheTypes; i++) {
      failures +=
          !agree(attend(tested, CacheType(i), tokens), attend(portable, CacheType(i), tokens));
    }
  }
  std::printf("detected %s, with %d failures\n", best.name.c_str(), failures);
  return failures != 0;
}
