// AVX-512 without VNNI: Skylake's servers.
#include "tiers/avx512.h"
#include "tiers/pair_sums.h"

namespace treadle {
namespace {

struct Avx512Bw : Avx512 {
  static TREADLE_INLINE Ints multiply_pairs(Ints codes, Ints x) {
    return Ints(_mm512_maddubs_epi16(__m512i(codes), __m512i(x)));
  }

  static TREADLE_INLINE Ints add_halves(Ints pairs) {
    return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
  }
};

}  // namespace

extern constexpr KernelTable kAvx512BwKernels = kernel_table<PairSums<Avx512Bw>>();

}  // namespace treadle
