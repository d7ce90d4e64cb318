// What the tiers with 32 registers of 512 bits share. Two of them span a panel.
#pragma once

#include "kernels/all.h"
#include "tiers/intrinsics.h"

namespace treadle {
namespace {

struct Avx512 : Generic<16> {
  static constexpr int kIntTokens = 8, kIntSums = 16;
  static constexpr int kFloatRows = 12, kFloatSums = 24;

  static TREADLE_INLINE Floats fma(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
  }

  static TREADLE_INLINE void stream(float* to, Floats value) { _mm512_stream_ps(to, value); }
  static TREADLE_INLINE void end_streaming() { _mm_sfence(); }

  static TREADLE_INLINE Words load_halves(const void* from) {
    return Words(_mm512_cvtepu16_epi32(load<__m256i>(from)));
  }

  static TREADLE_INLINE Ints load_bytes(const void* from) {
    return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)));
  }

  static TREADLE_INLINE Ints load_byte_pairs(const void* from) {
    return Ints(_mm512_cvtepi8_epi16(load<__m256i>(from)));
  }

  static TREADLE_INLINE Ints in_register(Ints value) {
    TREADLE_KEEP_IN_REGISTER(value);
    return value;
  }

  using PairTotals = Ints;
  static TREADLE_INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
    sums = Ints(Words(sums) + Words(_mm512_madd_epi16(__m512i(a), __m512i(b))));
    TREADLE_KEEP_IN_REGISTER(sums);
    return sums;
  }

  static TREADLE_INLINE void store_bytes(int8_t* to, const Ints (&values)[2]) {
    store(to, _mm512_cvtsepi32_epi8(__m512i(values[0])));
    store(to + 16, _mm512_cvtsepi32_epi8(__m512i(values[1])));
  }

  static TREADLE_INLINE void store_unsigned_bytes(uint8_t* to, const Ints (&values)[4]) {
    const auto packed =
        Ints(_mm512_packus_epi16(_mm512_packs_epi32(__m512i(values[0]), __m512i(values[1])),
                                 _mm512_packs_epi32(__m512i(values[2]), __m512i(values[3]))));
    store(to, __builtin_shufflevector(packed, packed, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7,
                                      11, 15));
  }

  static TREADLE_INLINE Words look_up(const uint8_t (&table)[16], Words indexes) {
    const __m512i entries = _mm512_broadcast_i32x4(load<__m128i>(table));
    return Words(_mm512_shuffle_epi8(entries, __m512i(indexes)));
  }

  static TREADLE_INLINE Words look_up_halves(const uint16_t* table, const uint8_t* indexes) {
    using Shorts = Vector<int16_t, 32>;
    const Shorts at = Shorts(load_byte_pairs(indexes));  // negative from 128 up
    const auto quarter = [&](int first) TREADLE_LAMBDA {
      return Shorts(_mm512_permutex2var_epi16(load<__m512i>(table + first), __m512i(at),
                                              load<__m512i>(table + first + 32)));
    };
    const Shorts odd = at & 64;
    return Words(at < 0 ? (odd ? quarter(192) : quarter(128)) : (odd ? quarter(64) : quarter(0)));
  }

  static TREADLE_INLINE Floats load_float16(const void* from) {
    return _mm512_cvtph_ps(load<__m256i>(from));
  }

  static TREADLE_INLINE void store_float16(void* to, Floats value) {
    store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

struct Avx512Vnni : Avx512 {
  // Small enough that a tile's float totals stay in registers beside its integer sums.
  static constexpr int kIntTokens = 6, kIntSums = 12;

  template <bool Wide>
  static TREADLE_INLINE Ints dot(Ints sums, Ints codes, Ints x) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(x)));
  }

  static TREADLE_INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
    sums = Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
    TREADLE_KEEP_IN_REGISTER(sums);
    return sums;
  }
};

// Activations for the instructions that multiply pairs of bfloat16.
struct Bf16Activations {
  struct Group {
    uint16_t values[kGroupSize];
  };

  static TREADLE_INLINE void convert(const float* x, Group* out) {
    store_bfloat16<Avx512>(out->values, load<Avx512::Floats>(x));
    store_bfloat16<Avx512>(out->values + 16, load<Avx512::Floats>(x + 16));
  }
};

}  // namespace
}  // namespace treadle
