// AVX2 with 256-bit byte dot products: Alder Lake and Sierra Forest onwards.
#include "tiers/avx2.h"

namespace treadle {
namespace {

struct AvxVnni : Avx256 {
  // Twelve sums hide the dot product's latency, and leave two registers for codes, one for x.
  static constexpr int kIntTokens = 6, kIntSums = 12;

  template <bool Wide>
  static TREADLE_INLINE Ints dot(Ints sums, Ints codes, Ints x) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(x)));
  }

  static TREADLE_INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
    sums = Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
    TREADLE_KEEP_IN_REGISTER(sums);
    return sums;
  }
};

}  // namespace

extern constexpr Matmuls kAvxVnniMatmuls = integer_matmuls<AvxVnni>();
extern constexpr IntegerCaches kAvxVnniCaches = integer_caches<AvxVnni>();

}  // namespace treadle
