#include "tier_list.h"

#include <algorithm>
#include <stdexcept>

namespace treadle {

extern const KernelTable kAmxKernels, kAvx512Bf16Kernels, kAvx512Kernels, kAvxVnniKernels,
    kAvx2Kernels, kNeonKernels, kPortableKernels;

std::vector<Tier> built_tiers() {
  [[maybe_unused]] const auto with = [](Features base, Features more) {
    base.merge(more);
    return base;
  };
  const Features avx2{"avx2", "fma", "f16c", "os_avx"};
  const Features avx512 =
      with(avx2, {"avx512f", "avx512dq", "avx512bw", "avx512vl", "avx512_vnni", "os_avx512"});
  std::vector<Tier> tiers{
#ifdef TREADLE_TIER_amx
      {"amx", &kAmxKernels, with(avx512, {"amx_tile", "amx_int8", "amx_bf16", "os_amx"})},
#endif
#ifdef TREADLE_TIER_avx512_bf16
      {"avx512_bf16", &kAvx512Bf16Kernels, with(avx512, {"avx512_bf16"})},
#endif
#ifdef TREADLE_TIER_avx512
      {"avx512", &kAvx512Kernels, avx512},
#endif
#ifdef TREADLE_TIER_avx_vnni
      {"avx_vnni", &kAvxVnniKernels, with(avx2, {"avx_vnni"})},
#endif
#ifdef TREADLE_TIER_avx2
      {"avx2", &kAvx2Kernels, avx2},
#endif
#ifdef TREADLE_TIER_neon
      {"neon", &kNeonKernels, {"asimddp"}},
#endif
      {"portable", &kPortableKernels, {}},
  };
#ifdef TREADLE_EMULATION
  for (Tier& tier : tiers) tier.needs.clear();
#endif
  return tiers;
}

const KernelTable& usable_kernels(const std::string& name) {
  for (const Tier& tier : built_tiers()) {
    if (tier.name == name && std::ranges::includes(detect_features(), tier.needs)) {
      return *tier.kernels;
    }
  }
  throw std::invalid_argument("the tier " + name + " cannot run on this CPU");
}

}  // namespace treadle
