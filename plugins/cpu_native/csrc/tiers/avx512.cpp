// AVX-512 with VNNI: Cascade Lake and Ice Lake.
#include "tiers/avx512.h"

namespace treadle {

extern constexpr KernelTable kAvx512Kernels = kernel_table<Avx512>();

}  // namespace treadle
