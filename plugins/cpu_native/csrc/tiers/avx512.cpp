// AVX-512 with VNNI: Cascade Lake and Ice Lake.
#include "tiers/avx512.h"

namespace treadle {

extern constexpr Matmuls kAvx512Matmuls = integer_matmuls<Avx512Vnni>();

}  // namespace treadle
