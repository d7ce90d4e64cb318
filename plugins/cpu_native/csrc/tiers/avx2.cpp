// AVX2 with FMA and F16C: Haswell and Zen onwards.
#include "tiers/avx2.h"

namespace treadle {
namespace {

struct Avx2 : Avx256 {
  static constexpr bool kPairsSaturate = true;
  static constexpr int kByteTokens = 2;

  static TREADLE_INLINE Ints in_register(Ints value) {
    TREADLE_KEEP_IN_REGISTER(value);
    return value;
  }

  static TREADLE_INLINE __m256i add_halves(__m256i pairs) {
    return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  }

  template <int Bias>
  static TREADLE_INLINE int32_t start(int32_t sum) {
    return Bias == Int4Block::kBias ? start_in_halves(sum) : Generic::start<Bias>(sum);
  }

  // A group of 4-bit products fits in int16, so it is widened once, by finish().
  template <int Bias>
  static TREADLE_INLINE Ints dot(Ints sums, Ints codes, Ints x) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(codes), __m256i(x));
    __m256i result = Bias == Int4Block::kBias ? _mm256_add_epi16(__m256i(sums), pairs)
                                              : _mm256_add_epi32(__m256i(sums), add_halves(pairs));
    TREADLE_KEEP_IN_REGISTER(result);
    return Ints(result);
  }

  template <int Bias>
  static TREADLE_INLINE Ints finish(Ints sums) {
    return Bias == Int4Block::kBias ? Ints(add_halves(__m256i(sums))) : sums;
  }
};

}  // namespace

extern constexpr KernelTable kAvx2Kernels = kernel_table<Avx2>();

}  // namespace treadle
