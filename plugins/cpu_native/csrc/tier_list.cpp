#include "tier_list.h"

#include <algorithm>
#include <stdexcept>

namespace treadle {

extern const KernelTable kAvx512BwKernels, kAvx2Kernels, kNeonKernels, kPortableKernels;
extern const Matmuls kAmxMatmuls, kAvx512Bf16Matmuls, kAvx512Matmuls, kAvxVnniMatmuls;
extern const IntegerCaches kAvx512Caches, kAvxVnniCaches;

namespace {

// A tier that differs from `base` only in some matmuls, and shares the rest of its code.
[[maybe_unused]] Tier extended(Tier base, const char* name, const Matmuls& better, Features needs) {
  base.name = name;
  base.needs.merge(needs);
  for (int format = 0; format < kFormats; format++) {
    if (better.of[format].multiply) base.kernels.matmul.of[format] = better.of[format];
  }
  return base;
}

[[maybe_unused]] Tier with_caches(Tier tier, const IntegerCaches& better) {
  tier.kernels.cache[int(CacheType::kInt8)] = better.int8;
  tier.kernels.cache[int(CacheType::kInt16)] = better.int16;
  tier.kernels.cache[int(CacheType::kRotInt8)] = better.rot_int8;
  tier.kernels.bidirectional[true] = better.bidirectional;
  return tier;
}

}  // namespace

std::vector<Tier> built_tiers() {
  std::vector<Tier> tiers;
  const auto add = [&](const Tier& tier) { return *tiers.insert(tiers.begin(), tier); };
  add({"portable", kPortableKernels, {}});
#ifdef TREADLE_TIER_neon
  add({"neon", kNeonKernels, {"asimddp"}});
#endif
#ifdef TREADLE_TIER_avx2
  [[maybe_unused]] const Tier avx2 = add({"avx2", kAvx2Kernels, {"avx2", "fma", "f16c", "os_avx"}});
#endif
#ifdef TREADLE_TIER_avx_vnni
  add(extended(with_caches(avx2, kAvxVnniCaches), "avx_vnni", kAvxVnniMatmuls, {"avx_vnni"}));
#endif
#ifdef TREADLE_TIER_avx512_bw
  Features wide{"avx512f", "avx512dq", "avx512bw", "avx512vl", "os_avx512"};
  wide.insert(avx2.needs.begin(), avx2.needs.end());
  [[maybe_unused]] const Tier avx512_bw = add({"avx512_bw", kAvx512BwKernels, wide});
#endif
#ifdef TREADLE_TIER_avx512
  [[maybe_unused]] const Tier avx512 = add(
      extended(with_caches(avx512_bw, kAvx512Caches), "avx512", kAvx512Matmuls, {"avx512_vnni"}));
#endif
#ifdef TREADLE_TIER_avx512_bf16
  add(extended(avx512, "avx512_bf16", kAvx512Bf16Matmuls, {"avx512_bf16"}));
#endif
#ifdef TREADLE_TIER_amx
  add(extended(avx512, "amx", kAmxMatmuls, {"amx_tile", "amx_int8", "amx_bf16", "os_amx"}));
#endif
#ifdef TREADLE_EMULATION
  for (Tier& tier : tiers) tier.needs.clear();
#endif
  return tiers;
}

KernelTable usable_kernels(const std::string& name) {
  for (const Tier& tier : built_tiers()) {
    if (tier.name == name && std::ranges::includes(detect_features(), tier.needs)) {
      return tier.kernels;
    }
  }
  throw std::invalid_argument("the tier " + name + " cannot run on this CPU");
}

}  // namespace treadle
