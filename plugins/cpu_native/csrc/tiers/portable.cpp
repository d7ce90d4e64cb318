// Any CPU: the compiler's own 16-byte vectors.
#include "kernels/all.h"

namespace treadle {
namespace {

struct Portable : Generic<4> {
  using Shorts = Vector<int16_t, 8>;
  using UnsignedShorts = Vector<uint16_t, 8>;

  static TREADLE_INLINE Ints add_halves(Ints pairs) {
    return (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16);
  }

  template <bool Wide>
  static TREADLE_INLINE int32_t start(int32_t low, int32_t high) {
    return Wide ? low + high : start_in_halves(low, high);
  }

  template <bool Wide>
  static TREADLE_INLINE Ints dot(Ints sums, Ints codes, Ints x) {
    const auto even =
        (UnsignedShorts(codes) & 0xff) * UnsignedShorts(Shorts(UnsignedShorts(x) << 8) >> 8);
    const auto odd = (UnsignedShorts(codes) >> 8) * UnsignedShorts(Shorts(x) >> 8);
    if constexpr (!Wide) return Ints(UnsignedShorts(sums) + even + odd);
    return sums + add_halves(Ints(even)) + add_halves(Ints(odd));
  }

  template <bool Wide>
  static TREADLE_INLINE Ints finish(Ints sums) {
    return Wide ? sums : add_halves(sums);
  }
};

}  // namespace

extern constexpr KernelTable kPortableKernels = kernel_table<Portable>();

}  // namespace treadle
