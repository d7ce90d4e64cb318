// Every tier's intrinsics in software: SIMDe, the few that it lacks, and the AMX tiles.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // inlined into unrolled tiles, it takes many minutes to compile
#include <simde/arm/neon/combine.h>
#include <simde/arm/neon/create.h>
#include <simde/arm/neon/cvt.h>
#include <simde/arm/neon/dot.h>
#include <simde/arm/neon/fma.h>
#include <simde/arm/neon/get_low.h>
#include <simde/arm/neon/movl.h>
#include <simde/arm/neon/qtbl.h>
#include <simde/x86/avx2.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/cvts.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/extract.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/insert.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/packs.h>
#include <simde/x86/avx512/packus.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/store.h>
#include <simde/x86/f16c.h>

#include "amx_model.h"

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm512_stream_ps simde_mm512_store_ps

static inline __m512i _mm512_cvtepi8_epi32(__m128i bytes) {
  const __m512i low = _mm512_castsi256_si512(_mm256_cvtepi8_epi32(bytes));
  return _mm512_inserti64x4(low, _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8)), 1);
}

static inline __m256i _mm512_cvtps_ph(__m512 values, int) {
  return _mm256_set_m128i(_mm256_cvtps_ph(_mm512_extractf32x8_ps(values, 1), 0),
                          _mm256_cvtps_ph(_mm512_extractf32x8_ps(values, 0), 0));
}
