// AVX2 with FMA and F16C: Haswell and Zen onwards.
#include "tiers/avx2.h"

#include "tiers/pair_sums.h"

namespace treadle {
namespace {

struct Avx2 : Avx256 {
  static constexpr int kByteTokens = 2;

  static TREADLE_INLINE Ints multiply_pairs(Ints codes, Ints x) {
    return Ints(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)));
  }

  static TREADLE_INLINE Ints add_halves(Ints pairs) {
    return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
  }
};

}  // namespace

extern constexpr KernelTable kAvx2Kernels = kernel_table<PairSums<Avx2>>();

}  // namespace treadle
