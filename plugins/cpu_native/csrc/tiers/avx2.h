// What the tiers with 16 registers of 256 bits share.
#pragma once

#include "kernels/all.h"
#include "tiers/intrinsics.h"

namespace treadle {
namespace {

struct Avx256 : Generic<8> {
  static TREADLE_INLINE Floats fma(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
  }

  static TREADLE_INLINE void stream(float* to, Floats value) { _mm256_stream_ps(to, value); }
  static TREADLE_INLINE void end_streaming() { _mm_sfence(); }

  static TREADLE_INLINE Words load_halves(const void* from) {
    return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  }

  static TREADLE_INLINE Ints load_bytes(const void* from) {
    return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
  }

  static TREADLE_INLINE Ints load_byte_pairs(const void* from) {
    return Ints(_mm256_cvtepi8_epi16(load<__m128i>(from)));
  }

  using PairTotals = Ints;
  static TREADLE_INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
    sums = Ints(Words(sums) + Words(_mm256_madd_epi16(__m256i(a), __m256i(b))));
    TREADLE_KEEP_IN_REGISTER(sums);
    return sums;
  }

  static TREADLE_INLINE void store_bytes(int8_t* to, const Ints (&values)[4]) {
    const __m256i packed =
        _mm256_packs_epi16(_mm256_packs_epi32(__m256i(values[0]), __m256i(values[1])),
                           _mm256_packs_epi32(__m256i(values[2]), __m256i(values[3])));
    store(to, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }

  static TREADLE_INLINE void store_unsigned_bytes(uint8_t* to, const Ints (&values)[4]) {
    const auto packed =
        Ints(_mm256_packus_epi16(_mm256_packs_epi32(__m256i(values[0]), __m256i(values[1])),
                                 _mm256_packs_epi32(__m256i(values[2]), __m256i(values[3]))));
    store(to, __builtin_shufflevector(packed, packed, 0, 4, 1, 5, 2, 6, 3, 7));
  }

  static TREADLE_INLINE Words look_up(const uint8_t (&table)[16], Words indexes) {
    const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
    return Words(_mm256_shuffle_epi8(entries, __m256i(indexes)));
  }

  static TREADLE_INLINE Floats load_float16(const void* from) {
    return _mm256_cvtph_ps(load<__m128i>(from));
  }

  static TREADLE_INLINE void store_float16(void* to, Floats value) {
    store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace
}  // namespace treadle
