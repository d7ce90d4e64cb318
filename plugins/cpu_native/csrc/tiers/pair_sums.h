// The dot product on x86 without VNNI, whose byte multiply leaves two int16 sums in each lane.
#pragma once

#include "kernels/simd.h"
#include "tiers/intrinsics.h"

namespace treadle {
namespace {

// `Base` supplies multiply_pairs and add_halves.
template <class Base>
struct PairSums : Base {
  using Ints = typename Base::Ints;
  using Shorts = Vector<uint16_t, 2 * Base::kLanes>;
  static constexpr bool kPairsSaturate = true;

  static TREADLE_INLINE Ints in_register(Ints value) {
    TREADLE_KEEP_IN_REGISTER(value);
    return value;
  }

  template <int Bias>
  static TREADLE_INLINE int32_t start(int32_t sum) {
    return Bias == Int4Block::kBias ? start_in_halves(sum) : Base::template start<Bias>(sum);
  }

  // A group of 4-bit products fits in int16, so it is widened once, by finish().
  template <int Bias>
  static TREADLE_INLINE Ints dot(Ints sums, Ints codes, Ints x) {
    const Ints pairs = Base::multiply_pairs(codes, x);
    return in_register(Bias == Int4Block::kBias ? Ints(Shorts(sums) + Shorts(pairs))
                                                : sums + Base::add_halves(pairs));
  }

  template <int Bias>
  static TREADLE_INLINE Ints finish(Ints sums) {
    return Bias == Int4Block::kBias ? Base::add_halves(sums) : sums;
  }
};

}  // namespace
}  // namespace treadle
