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

  template <bool Wide>
  static TREADLE_INLINE int32_t start(int32_t low, int32_t high) {
    return Wide ? low + high : start_in_halves(low, high);
  }

  // Narrow codes' sums are widened only once, by finish().
  template <bool Wide>
  static TREADLE_INLINE Ints dot(Ints sums, Ints codes, Ints x) {
    const Ints pairs = Base::multiply_pairs(codes, x);
    return in_register(Wide ? sums + Base::add_halves(pairs) : Ints(Shorts(sums) + Shorts(pairs)));
  }

  template <bool Wide>
  static TREADLE_INLINE Ints finish(Ints sums) {
    return Wide ? sums : Base::add_halves(sums);
  }
};

}  // namespace
}  // namespace treadle
