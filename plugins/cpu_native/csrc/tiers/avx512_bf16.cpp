// AVX-512 with VNNI and BF16: Cooper Lake and Zen 4 onwards.
#include "tiers/avx512.h"

namespace treadle {
namespace {

struct Bf16Products : Bf16Activations {
  template <int Tokens, int Vectors>
  static TREADLE_INLINE void add_pair(Avx512::Floats (&sums)[Tokens][Vectors],
                                      const Bf16Block& block, int pair, int row, const Group* x) {
    for_tile<Tokens, Vectors>([&](int t, int v) TREADLE_LAMBDA {
      const Avx512::Ints activations = Avx512::splat_word(x[t].values + 2 * pair);
      sums[t][v] = _mm512_dpbf16_ps(sums[t][v], load<__m512bh>(block.values[pair][row + 16 * v]),
                                    load<__m512bh>(&activations));
    });
  }
};

}  // namespace

extern constexpr Matmuls kAvx512Bf16Matmuls = matmuls_by([]<class Block>() -> MatmulKernel {
  if constexpr (std::is_same_v<Block, Bf16Block>)
    return dense_matmul<Avx512, Block, Bf16Products>();
  return {};
});

}  // namespace treadle
