#include "peaks.h"

#include <cstring>

#include "panels.h"

namespace treadle {
namespace {

// The best counts, since whatever else the machine does can only slow a round.
constexpr int kRounds = 4;

void read_lines(const char* data, size_t bytes, int streams) {
  const size_t stride = bytes / streams;
  for (size_t at = 0; at < stride; at += kCacheLine) {
    for (int stream = 0; stream < streams; stream++) {
      [[maybe_unused]] const char byte =
          static_cast<const volatile char*>(data)[stream * stride + at];
    }
  }
}

// Twelve sums that do not wait for each other. In assembly, so that nothing is optimized away.
#define TREADLE_TWELVE_SUMS(step, lanes)                                                         \
  {                                                                                              \
    for (int loop = 0; loop < loops; loop++) {                                                   \
      asm volatile(".irp sum,0,1,2,3,4,5,6,7,8,9,10,11\n" step "\n.endr" ::                      \
                       : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", \
                         "xmm9", "xmm10", "xmm11", "xmm12");                                     \
    }                                                                                            \
    asm volatile("vzeroupper");                                                                  \
    return 12. * lanes * loops;                                                                  \
  }

// Returns how many multiply-adds it did.
double multiply_bytes([[maybe_unused]] const std::string& tier, [[maybe_unused]] int loops) {
#ifndef TREADLE_EMULATION
#ifdef TREADLE_TIER_avx512
  if (tier == "avx512" || tier == "avx512_bf16" || tier == "amx")
    TREADLE_TWELVE_SUMS("vpdpbusd %%zmm14, %%zmm15, %%zmm\\sum", 64)
#endif
#ifdef TREADLE_TIER_avx512_bw
  if (tier == "avx512_bw")
    TREADLE_TWELVE_SUMS(
        "vpmaddubsw %%zmm14, %%zmm15, %%zmm12; vpaddw %%zmm12, %%zmm\\sum, %%zmm\\sum", 64)
#endif
#ifdef TREADLE_TIER_avx_vnni
  if (tier == "avx_vnni") TREADLE_TWELVE_SUMS("%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm\\sum", 32)
#endif
#ifdef TREADLE_TIER_avx2
  if (tier == "avx2")
    TREADLE_TWELVE_SUMS(
        "vpmaddubsw %%ymm14, %%ymm15, %%ymm12; vpaddw %%ymm12, %%ymm\\sum, %%ymm\\sum", 32)
#endif
#endif
  return 0;
}

}  // namespace

double peak_bandwidth(Runtime& runtime, size_t bytes) {
  constexpr size_t kPanelBytes = 1 << 20;
  require(kPanelBytes <= bytes && bytes / kPanelBytes <= kLongestSide,
          "the bandwidth is measured on at least a mebibyte");
  std::vector<Arena> arenas;
  for (const Arena& own : runtime.arenas) arenas.emplace_back(own.node());
  const Panels memory(runtime.pool, arenas, bytes / kPanelBytes, kPanelBytes);
  const auto for_each = [&](auto body) {
    memory.for_each(runtime.pool, 1, false, [&](int, int panel) { body(memory[panel]); });
  };
  for_each([](char* panel) { std::memset(panel, 1, kPanelBytes); });
  double best = 0;
  for (int round = 0; round < 4 * kRounds; round++) {
    const auto read = [&](char* panel) { read_lines(panel, kPanelBytes, 1 << round % 4); };
    best = std::max(best, memory.bytes() / seconds_for([&] { for_each(read); }));
  }
  return best;
}

double peak_integer_rate(Runtime& runtime, const std::string& tier) {
  usable_kernels(tier);  // throws if this CPU lacks its instructions
  constexpr int kLoops = 100'000;
  const int tasks = 32 * runtime.pool.threads();
  const double products = tasks * multiply_bytes(tier, kLoops);
  double best = 0;
  for (int round = 0; products > 0 && round < 2 * kRounds; round++) {
    const auto multiply = [&](int) { multiply_bytes(tier, kLoops); };
    best = std::max(best, products / seconds_for([&] { runtime.pool.run(tasks, multiply); }));
  }
  return best;
}

}  // namespace treadle
